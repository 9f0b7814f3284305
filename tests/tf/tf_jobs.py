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
    """Map each name to whether it is exhaustive, without importing TensorFlow into this process."""
    source = (Path(__file__).parent / f"{module}.py").read_text()
    found = re.findall(r"^(@pytest.mark.exhaustive\n)?def check_(\w+)", source, re.MULTILINE)
    return {name: bool(mark) for mark, name in found}


def _run_checks(checks):
    for module, name in checks:
        print(f"check_{name}")
        getattr(importlib.import_module(module), f"check_{name}")()


@functools.cache
def _all_pass(modules, ranks, exhaustive):
    checks = [
        (module, name)
        for module in modules
        for name, is_exhaustive in checks_in(module).items()
        if is_exhaustive == exhaustive
    ]
    try:
        testing.run(functools.partial(_run_checks, checks), ranks, timeout=600)
    except (RuntimeError, TimeoutError):
        return False
    return True


def suite(module, ranks, along_with=()):
    """Return a test for each check. After a failure each runs alone, so the right one fails.

    `along_with` lists all the modules that share its job.
    """
    checks = checks_in(module)
    cases = [
        pytest.param(name, marks=[pytest.mark.exhaustive] if is_exhaustive else [])
        for name, is_exhaustive in checks.items()
    ]

    @pytest.mark.parametrize("name", cases)
    def test(name, request):
        only_some = request.config.getoption("keyword")
        if only_some or not _all_pass(along_with or (module,), ranks, checks[name]):
            testing.run(functools.partial(_run_checks, [(module, name)]), ranks, timeout=300)

    return test
