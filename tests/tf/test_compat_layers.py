import pytest
from jobs import ROOT, command_line
from tf_jobs import suite

pytestmark = pytest.mark.slow

test_horovod = suite("horovod_checks", 3)
test_horovod_keras = suite("horovod_keras_checks", 3)
test_ml_comm = suite("ml_comm_checks", 3)
test_tarantella = suite("tarantella_checks", 3)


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
