"""The runner behind `make test-gpu`, on tests that need no GPU."""

import textwrap

import pytest
import stages

TESTS = {
    "fails": "def test_it(): raise KeyError('the cause')",
    "has_a_typo": "import no_such_module",
    "hangs_in_a_job": """
        import os, time, stages
        from tntcomm import testing
        # This leaves the job 4 s, however long pytest has taken to start.
        stages._SECONDS_TO_REPORT = float(os.environ[stages._DEADLINE]) - time.time() - 4
        def test_it(): testing.run(lambda: time.sleep(99), 1)
    """,
    "hangs": "import time; time.sleep(99)",
    "passes": "def test_it(): assert True",
}


def test_every_file_has_a_stage():
    staged = {path for stage in stages.STAGES.values() for path in stages.paths(stage)}
    assert {path.name for path in set(stages.HERE.glob("test_*.py")) - staged} == {"test_stages.py"}


@pytest.mark.slow
def test_a_stage_that_fails_or_hangs_is_explained_and_stops_no_other(tmp_path, monkeypatch, capfd):
    for name, source in TESTS.items():
        (tmp_path / f"test_{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(stages, "paths", lambda stage: [tmp_path / f"test_{stage.files}.py"])

    def run(**seconds):
        plan = [stages.Stage(name, each, name, True) for name, each in seconds.items()]
        return stages.run_stages(dict(enumerate(plan, 1))), capfd.readouterr().out

    has_passed, output = run(hangs=1, fails=60, has_a_typo=60, passes=60)
    assert not has_passed
    expected = ["hangs: RAN OUT OF TIME", "KeyError: 'the cause'", "fails: FAILED"]
    expected += ["No module named 'no_such_module'", "has_a_typo: FAILED", "passes: passed"]
    places = [output.index(text) for text in expected]
    assert places == sorted(places)
    assert "rank 0 did not finish within" in run(hangs_in_a_job=60)[1]
