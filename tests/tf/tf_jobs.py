"""Makes a test of each `check_` function of a module that only ranks import.

pytest's processes thus spare the seconds that TensorFlow takes to import.
"""

import ast
import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import shared_jobs

MODES = ("eager", "graph", "xla")
ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "CUDA_VISIBLE_DEVICES": "",
    "KERAS_BACKEND": "tensorflow",
}


def compiled(function, mode, **options):
    import tensorflow as tf

    return (
        function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", **options)
    )


def checks_in(module):
    """Yield each check's name, with its marks."""
    for node in ast.parse((Path(__file__).parent / f"{module}.py").read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("check_"):
            decorators = map(ast.unparse, node.decorator_list)
            marks = [eval(each) for each in decorators if each.startswith("pytest.mark.")]
            yield pytest.param(node.name.removeprefix("check_"), marks=marks)


def _run_check(module, name):
    checks = vars(importlib.import_module(module))
    checks.get("before_each_check", lambda: None)()
    checks[f"check_{name}"]()


def on_one_worker(ranks):
    """Tests with this mark share their ranks, which then import TensorFlow only once."""
    return pytest.mark.xdist_group(f"tensorflow-{ranks}")


def run(function, ranks, **variables):
    with mock.patch.dict(os.environ, ENVIRONMENT | variables):
        shared_jobs.run(function, ranks, timeout=600)


def suite(module, ranks, **variables):
    @on_one_worker(ranks)
    @pytest.mark.parametrize("name", list(checks_in(module)))
    def test(name):
        run(lambda: _run_check(module, name), ranks, **variables)

    return test
