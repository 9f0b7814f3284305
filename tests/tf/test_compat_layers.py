import pytest
from jobs import ROOT, command_line
from tf_jobs import suite

ONE_JOB = ("horovod_checks", "horovod_keras_checks", "ml_comm_checks", "tarantella_checks")
test_horovod, test_horovod_keras, test_ml_comm, test_tarantella = (
    suite(module, 3, along_with=ONE_JOB) for module in ONE_JOB
)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ml_comm_loop.py", "tarantella_fit.py"])
def test_example_learns(name):
    job = command_line("run", "-n", 2, ROOT / "examples" / name, timeout=300)
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.rpartition("test accuracy:")[2]) > 0.9


@pytest.mark.exhaustive
def test_the_horovod_example_keeps_the_ranks_alike():
    options = ["--image-size", 64, "--batch-size", 4, "--steps", 2]
    job = command_line("run", "-n", 2, ROOT / "examples/horovod_resnet.py", *options, timeout=600)
    assert job.returncode == 0, job.stderr
    assert "the ranks' weights differ by 0\n" in job.stdout
