import os

import pytest
from jobs import require_mpi

import tntcomm
from tntcomm._bootstrap import launcher


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TNTCOMM_")]:
        monkeypatch.delenv(name)
    # BLAS threads would spin on the cores that the ranks need.
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _own_job():
    """A test that calls tntcomm in pytest's process must leave no message or state to the next."""
    yield
    tntcomm.finalize()


@pytest.fixture
def mpi_library():
    require_mpi()


@pytest.fixture
def mpi_vendor():
    return launcher.find_library().vendor if launcher.has_library() else None
