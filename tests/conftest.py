import os

import pytest
import shared_jobs
from jobs import require_mpi

import tntcomm
from tntcomm._launch import launcher


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """A file's tests go to one of pytest's processes, as they may share fixtures and ranks."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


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


@pytest.fixture(scope="session", autouse=True)
def _shared_jobs():
    yield
    shared_jobs.end_all()


@pytest.fixture(autouse=True)
def _room_for_large_tests(request):
    if request.node.get_closest_marker("exhaustive"):
        shared_jobs.make_room()


@pytest.fixture
def mpi_library():
    require_mpi()


@pytest.fixture
def mpi_vendor():
    return launcher.find_library().vendor if launcher.has_library() else None
