import os
import subprocess
import sys

import pytest
from jobs import ROOT, command_line
from tf_jobs import suite

from tntcomm import testing

test_eager_leaves = suite("leaf_checks", 2)
test_optimizer = suite("optimizer_checks", 2)
test_fit_on_2_ranks = suite("fit_checks", 2)
test_jit = suite("jit_checks", 2)
test_ops = suite("op_checks", 2)
test_gradients = suite("gradient_checks", 2)
test_op_properties = pytest.mark.exhaustive(suite("property_checks", 3))
test_tape = suite("tape_checks", 2, TNTCOMM_FUSION_BYTES="64")
test_fit_on_3_ranks = pytest.mark.exhaustive(suite("fit_checks", 3))


def python(source, **variables):
    command = [sys.executable, "-P", "-c", source]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=200
    )


@pytest.mark.exhaustive
def test_the_core_hands_over_by_itself_and_quietly(capsys):
    def job():
        import tensorflow as tf

        import tntcomm as tnt

        @tf.function
        def step(x):
            return tnt.TensorAllreducer(x).start(x + tnt.get_rank()).wait()

        return [step(tf.constant(x)).numpy() for x in (1, 2)]

    assert testing.run(job, 2, timeout=200) == [[3, 5]] * 2
    assert "AutoGraph" not in capsys.readouterr().out


@pytest.mark.exhaustive
def test_another_keras_backend_is_refused():
    source = "import keras; keras.backend.backend = lambda: 'jax'; import tntcomm; tntcomm.keras"
    assert "not 'jax'; set KERAS_BACKEND=tensorflow" in python(source).stderr


@pytest.mark.exhaustive
def test_a_saved_model_opens_without_tntcomm(tmp_path):
    path = str(tmp_path / "model.keras")

    def save():
        import optimizer_checks

        optimizer_checks.trained(steps=1).save(path)

    testing.run(save, 1, timeout=200)
    job = python(
        "import sys; sys.modules['tntcomm'] = None; import keras\n"
        f"optimizer = keras.saving.load_model({path!r}).optimizer\n"
        "print(type(optimizer) is keras.optimizers.Adam, int(optimizer.iterations))"
    )
    assert job.stdout == "True 1\n"


@pytest.mark.exhaustive
def test_a_graph_from_another_process_is_refused(tmp_path):
    start = "import tensorflow as tf, tntcomm.tf\n"
    saving = python(
        f"{start}module = tf.Module(); module.token = tntcomm.tf._order._variable()\n"
        "module.f = tf.function(lambda: tntcomm.tf.allreduce(1.0), input_signature=[])\n"
        f"tf.saved_model.save(module, {str(tmp_path)!r})"
    )
    assert saving.returncode == 0, saving.stderr
    loading = python(f"{start}module = tf.saved_model.load({str(tmp_path)!r}); module.f()")
    assert "traced in another process" in loading.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["digits_custom_loop.py", "digits_fit.py", "digits_pipeline.py"])
def test_example_learns(name):
    job = command_line("run", "-n", 2, ROOT / "examples" / name, timeout=300)
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.rpartition("test accuracy:")[2]) > 0.9
