"""Runs many checks in one job, because each job spends seconds importing TensorFlow."""

import functools
import gc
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
    gc.set_threshold(100_000)  # or a sixth of the time would go on TensorFlow's many objects
    for module, name in checks:
        print(f"check_{name}")
        getattr(importlib.import_module(module), f"check_{name}")()


@functools.cache
def _failure_of_all(modules, ranks, exhaustive):
    checks = [
        (module, name)
        for module in modules
        for name, is_exhaustive in checks_in(module).items()
        if is_exhaustive == exhaustive
    ]
    try:
        testing.run(functools.partial(_run_checks, checks), ranks, timeout=600)
    except (RuntimeError, TimeoutError) as error:
        return str(error)
    return None


def suite(module, ranks, along_with=()):
    """Return a test for each check. After one has failed, the others run alone.

    `along_with` lists all the modules that share its job.
    """
    checks = checks_in(module)
    cases = [
        pytest.param(name, marks=[pytest.mark.exhaustive] if is_exhaustive else [])
        for name, is_exhaustive in checks.items()
    ]

    @pytest.mark.parametrize("name", cases)
    def test(name, request):
        if not request.config.getoption("keyword"):
            failure = _failure_of_all(along_with or (module,), ranks, checks[name])
            if failure is None:
                return
            blamed = re.findall(r'_checks\.py", line \d+,? in check_(\w+)', failure)
            if name in blamed or not blamed:
                pytest.fail(failure, pytrace=False)
        testing.run(functools.partial(_run_checks, [(module, name)]), ranks, timeout=300)

    return test
