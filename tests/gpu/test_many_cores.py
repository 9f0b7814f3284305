"""A GPU's machine has cores to spare, so the host's calls are timed there. No figure is judged."""

import os

import many_cores
import pytest
from gpu_jobs import IS_REAL
from jobs import needs_mpi


@needs_mpi
@pytest.mark.parametrize("ranks", many_cores.RANKS if IS_REAL else [2])
def test_allreduce_beside_mpi(ranks):
    if ranks > len(os.sched_getaffinity(0)):
        pytest.skip("needs a core for each rank")
    assert min(many_cores.compare(ranks, many_cores.SIZES if IS_REAL else [8])) > 0
