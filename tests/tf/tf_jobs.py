"""Runs many checks in one job, because each job spends seconds importing TensorFlow."""

import functools
import importlib
import re
from pathlib import Path

import pytest

from tntcomm import testing

MODES = ("eager", "graph", "xla")


def compiled(function, mode, **options):
    import tensorflow as tf

    return (
        function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", **options)
    )


def checks_in(module):
    """Read the names from the source, so that this process need not import TensorFlow."""
    source = (Path(__file__).parent / f"{module}.py").read_text()
    return re.findall(r"^def check_(\w+)", source, re.MULTILINE)


def _run_checks(checks):
    for module, name in checks:
        print(f"check_{name}")
        getattr(importlib.import_module(module), f"check_{name}")()


@functools.cache
def _all_pass(modules, ranks):
    checks = [(module, name) for module in modules for name in checks_in(module)]
    try:
        testing.run(functools.partial(_run_checks, checks), ranks, timeout=600)
    except (RuntimeError, TimeoutError):
        return False
    return True


def suite(module, ranks, along_with=()):
    """Return a test for each check. After a failure each runs alone, so the right one fails.

    `along_with` lists all the modules that share its job.
    """

    @pytest.mark.parametrize("name", checks_in(module))
    def test(name, request):
        only_some = request.config.getoption("keyword")
        if only_some or not _all_pass(along_with or (module,), ranks):
            testing.run(functools.partial(_run_checks, [(module, name)]), ranks, timeout=300)

    return test
