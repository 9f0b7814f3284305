import importlib.util

import pytest
from tf_jobs import ENVIRONMENT

# Only the ranks import TensorFlow, which takes seconds; the core's tests need none.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _quiet_tensorflow(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
