import contextlib
import subprocess
import sys
import tempfile

import pytest
from faults import run_script
from jobs import ROOT, examples_in
from tf_jobs import suite

from tntcomm import testing

test_model = suite("model_checks", 3)
test_exactness = suite("exactness_checks", 3)
test_against_plain_keras = suite("differential_checks", 3)
test_copies = suite("copy_checks", 3)
test_other_releases = pytest.mark.slow(suite("release_checks", 3))
test_stored_files = suite("stored_checks", 3)
test_model_properties = pytest.mark.exhaustive(suite("model_property_checks", 4))
test_model_variety = pytest.mark.exhaustive(suite("model_variety_checks", 3))
test_pipelines = pytest.mark.slow(suite("pipeline_checks", 4))
test_pipeline_variety = pytest.mark.exhaustive(suite("pipeline_variety_checks", 4))


@pytest.mark.exhaustive
def test_the_tutorial_gives_the_serial_result(tmp_path):
    def job():
        from serial import assert_close, assert_same_model

        scripts = examples_in(ROOT / "docs" / "model.md")
        serial, distributed = {}, {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(scripts[0], serial)
        with contextlib.chdir(tmp_path):
            exec(scripts[1], distributed)
        assert_close(distributed["history"].history, serial["history"].history)
        assert_same_model(serial["model"], distributed["model"])
        return [line for line in scripts[1].splitlines() if not line.endswith("# new")], scripts[0]

    unchanged, serial = testing.run(job, 3, timeout=200)[0]
    assert (unchanged, [*tmp_path.iterdir()]) == (serial.splitlines(), [tmp_path / "model.keras"])


KILLED = """
    import os, signal, sys
    sys.path.insert(0, os.environ["CHECKS"])
    import keras, serial, tntcomm as tnt
    from tntcomm.keras import _saving

    backups, replace = [], _saving._replace

    def replace_or_die(new, target):
        backups.extend([target] * (target.parent.name == "backup"))
        if len(backups) == int(os.environ["FATAL_FILE"]):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(new, target)

    _saving._replace = replace_or_die
    plain, model = serial.pair(serial.dense, optimizer=lambda: keras.optimizers.Adam(0.01))
    options = dict(batch_size=4, epochs=4, shuffle=False, verbose=0)
    backup = keras.callbacks.BackupAndRestore(os.environ["FOLDER"])
    history = model.fit(*serial.samples(11), callbacks=[backup], **options)
    plain.fit(*serial.samples(11), **options)
    serial.assert_same_model(plain, model)
    print("epochs", history.epoch)
"""


@pytest.mark.exhaustive
def test_a_job_killed_between_a_backups_two_files_resumes_on_more_ranks(tmp_path):
    variables = {"CHECKS": ROOT / "tests/tf", "FOLDER": tmp_path / "backup"}
    killed = run_script(tmp_path, KILLED, deadline=200, FATAL_FILE=4, **variables)
    resumed = run_script(tmp_path, KILLED, ranks=3, deadline=200, FATAL_FILE=-1, **variables)
    assert (killed.status != 0, resumed.status) == (True, 0)
    assert resumed.out.count("epochs [2, 3]") == 3
    assert not variables["FOLDER"].exists()


@pytest.mark.exhaustive
def test_one_rank_saves_and_evaluates_after_losing_the_other(tmp_path):
    source = """
        import os, sys
        sys.path.insert(0, os.environ["CHECKS"])
        import keras, serial, tntcomm as tnt

        plain, model = serial.pair(lambda: serial.dense(tnt.keras.layers.SyncBatchNormalization()))
        leave = keras.callbacks.LambdaCallback(None, lambda *_: tnt.get_rank() and sys.exit())
        try:
            model.fit(*serial.samples(11), epochs=2, callbacks=[leave], verbose=0)
        except tnt.PeerLostError:
            model.local.fit(*serial.samples(11), verbose=0)
            model.local.save(os.environ["FILE"])
            print("loss", model.local.evaluate(*serial.samples(11), verbose=0))
    """
    path = tmp_path / "rescued.keras"
    ended = run_script(tmp_path, source, deadline=200, CHECKS=ROOT / "tests/tf", FILE=path)
    reading = (
        "import sys; sys.modules['tntcomm'] = None; import keras\n"
        f"print(keras.saving.load_model({str(path)!r}).layers[1].synchronized)"
    )
    reader = subprocess.run([sys.executable, "-c", reading], capture_output=True, timeout=200)
    assert (ended.status, reader.stdout) == (0, b"True\n")
    assert 0 < ended.number("loss") < 10
