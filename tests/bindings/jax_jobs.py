"""Helpers for the tests of JAX. Their checks share a job, as the import takes seconds."""

import jax
import numpy as np

import tntcomm as tnt
from tntcomm import testing


def assert_close(found, expected, tolerance=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def run_checks(names, ranks, timeout=300):
    """Call each `check_` function among a module's names with the rank and the size."""
    checks = [check for name, check in names.items() if name.startswith("check_")]
    assert checks

    def run():
        tnt.Group().timeout = 60
        for check in checks:
            check(tnt.get_rank(), tnt.get_size())

    testing.run(run, ranks, timeout=timeout)
