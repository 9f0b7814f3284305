import re
import subprocess
import sys

import pytest
import shared_jobs
import tf_jobs
from jobs import ROOT, command_line, examples_in, needs, require_mpi, run_examples, write_script

DOCS = ROOT / "docs"
USES_TENSORFLOW = re.compile(r"import (keras|tensorflow)")
# These pages' examples need more than two ranks that run them in turn, and have tests of their own.
TESTED_APART = ("tutorial", "starting", "surviving", "gpus", "pytorch", "jax", "model")


def pages_with_examples():
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]:
        source = "".join(examples_in(page))
        if source and page.stem not in TESTED_APART:
            marks = []
            if USES_TENSORFLOW.search(source):
                marks += [needs("tensorflow"), tf_jobs.on_one_worker(2)]
            if page.stem in ("migration", "pipelining"):
                marks.append(pytest.mark.exhaustive)
            yield pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_run(page):
    source = "".join(examples_in(page))
    if "mpi4py" in source:
        require_mpi()
    runner = tf_jobs if USES_TENSORFLOW.search(source) else shared_jobs
    runner.run(lambda: run_examples(page), 2)


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = DOCS / "tutorial.md"
    script = write_script(tmp_path, "".join(examples_in(page)))
    job = command_line("run", "-n", 3, script)
    (shown,) = [text.replace(".../fit.py", str(script)) for text in examples_in(page, "text")]
    assert (job.returncode, shown.strip() in job.stdout) == (0, True), job.stdout + job.stderr


@pytest.mark.parametrize(
    "source", examples_in(DOCS / "starting.md"), ids=["spawn", "pool", "testing"]
)
def test_the_ways_to_start_a_job_work(tmp_path, source):
    calls = "".join(f"{name}()\n" for name in re.findall(r"def (test_\w+)", source))
    subprocess.run([sys.executable, write_script(tmp_path, source + calls)], check=True, timeout=60)


@pytest.mark.parametrize("page", ["architecture.md", "internals.md", "development.md"])
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([\w./]*/[\w.]*|_\w+\.py\w?)`", (DOCS / page).read_text())
    folders = ROOT, ROOT / "tntcomm", ROOT / "tntcomm/_api"
    absent = {path for path in paths if not any((each / path).exists() for each in folders)}
    assert paths
    assert absent <= {"build/docs"}


def test_the_readme_links_to_pages_that_exist():
    links = re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text())
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []
