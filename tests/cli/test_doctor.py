import os
import re

import pytest
from jobs import command_line, needs_mpi

pytestmark = pytest.mark.slow


def doctor(folder, *, hides=("cupy", "tensorflow"), startup="", **variables):
    """`startup` runs first in every process."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({hides}))\n"
    (folder / "sitecustomize.py").write_text(hiding + startup)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    defaults = {"PYTHONPATH": path, "PATH": os.defpath}
    job = command_line("doctor", timeout=300, env=os.environ | defaults | variables)
    print(job.stdout, job.stderr)
    rows = re.findall(r"^(ok|note|PROBLEM) +(\S+(?: [a-z]+)?)  ", job.stdout, re.MULTILINE)
    return job, {topic: state for state, topic in rows}


def fake_launcher(folder, banner):
    path = folder / "mpiexec"
    path.write_text(f"#!/bin/sh\necho '{banner}'\n")
    path.chmod(0o755)


@needs_mpi
def test_a_sound_installation(tmp_path, mpi_vendor):
    trace = tmp_path / "trace.json"
    job, states = doctor(tmp_path, PATH=f"{tmp_path}/none", TNTCOMM_TRACE=str(trace))
    assert (job.returncode, trace.exists()) == (0, False)
    states.pop("single copies", None)  # which depends on the kernel
    assert states == {
        **dict.fromkeys(["tntcomm", "settings", "SIMD", "MPI library", "thread level"], "ok"),
        **dict.fromkeys(["launcher", "shared memory", "self-test", "spawn"], "ok"),
        "torchrun": "note" if mpi_vendor == "Open MPI" else "ok",
        **dict.fromkeys(["GPU", "TensorFlow"], "note"),
    }


@pytest.mark.exhaustive
def test_tensorflow_and_nccl_are_loaded(tmp_path):
    from importlib.util import find_spec

    if not (find_spec("tensorflow") and find_spec("cupy")):
        pytest.skip("needs TensorFlow and CuPy")
    job, states = doctor(tmp_path, hides=())
    assert (states["TensorFlow"], states["NCCL"]) == ("ok", "ok")
    assert "the ops load and run" in job.stdout


def test_an_installation_without_mpi_is_sound(tmp_path):
    job, states = doctor(tmp_path, hides=("cupy", "tensorflow", "mpi4py.MPI"))
    assert (job.returncode, states["MPI library"], states["self-test"]) == (0, "note", "ok")
    assert "starts the ranks itself" in job.stdout


def test_no_mpi_and_a_wrong_setting(tmp_path):
    job, states = doctor(tmp_path, MPI4PY_LIBMPI="/nowhere/libmpi.so", TNTCOMM_TIMEOUT="soon")
    assert (job.returncode, states["self-test"]) == (1, "note")
    assert states["MPI library"] == states["settings"] == "PROBLEM"
    assert "pip install mpich" in job.stdout
    assert job.stdout.endswith("2 problems found.\n")


@needs_mpi
def test_a_strange_launcher_few_threads_and_no_shared_memory(tmp_path):
    fake_launcher(tmp_path, "another MPI 1.0")
    job, states = doctor(
        tmp_path,
        startup="import os; del os.posix_fallocate",
        PATH=f"{tmp_path}:{os.defpath}",
        MPI4PY_RC_THREAD_LEVEL="single",
    )
    assert states["launcher"] == states["shared memory"] == "PROBLEM"
    assert (job.returncode, states["thread level"], states["self-test"]) == (1, "note", "ok")
    assert f"{tmp_path}/mpiexec, the first of its name on PATH, belongs to another" in job.stdout


def test_a_library_that_crashes(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os.kill(os.getpid(), 9)")
    job, states = doctor(tmp_path, hides=("cupy",))
    assert (states["TensorFlow"], states["self-test"]) == ("PROBLEM", "ok")
    assert "was killed by SIGKILL" in job.stdout
