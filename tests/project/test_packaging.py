"""Installs tntcomm in each way that a user can, outside the checkout. It needs a package index."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from jobs import ROOT, write_script

pytestmark = pytest.mark.exhaustive
elffile = pytest.importorskip("elftools.elf.elffile", reason="needs the packaging group")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LINKED = r"(libc|libm|libdl|libpthread|librt|libgcc_s|ld-linux[\w-]*)\.so\.\d|libtntcomm\..*\.so"
USE = """
    import importlib.resources, sys
    import numpy as np
    import tntcomm as tnt

    assert tnt.__file__.startswith(sys.prefix)
    total = tnt.allreduce({"x": np.full(3, 1 + tnt.get_rank())})["x"].sum()
    assert importlib.resources.files("tntcomm._native").joinpath("codes.h").is_file()
    kernels = importlib.resources.files("tntcomm._cuda").joinpath("kernels").iterdir()
    sizes = sorted((file.name, len(file.read_bytes())) for file in kernels)
    try:
        from mpi4py import MPI
    except RuntimeError:
        if tnt.is_master_rank():
            print("without MPI:", total, sizes)
"""
USE_TENSORFLOW = """
    import tensorflow as tf
    import tntcomm as tnt, tntcomm.compat.horovod.tensorflow.keras, tntcomm.compat.tarantella.data

    most = tf.function(lambda x: tnt.tf.allreduce(x, "max"))(tf.constant(1 + tnt.get_rank()))
    print(int(most), end="")
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, committed."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ("git", "ls-files", "--cached", "--others", "--exclude-standard")
    for name in run(*listing, cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ("-c", "user.name=tntcomm", "-c", "user.email=")
    for words in (["init"], ["add", "."], [*author, "commit", "--message", "Add the sources"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(
        sys.executable, "-m", "build", "--outdir", folder, cwd=repository
    )  # the wheel from the sdist
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return {
        "sdist": sdist.as_uri(),
        "wheel": wheel.as_uri(),
        "git": f"git+{repository.as_uri()}",
    }, wheel


@pytest.fixture
def install(tmp_path):
    """Installs packages in a new environment, and returns the folder of its commands."""
    environment = tmp_path / "environment"

    def install(*packages):
        run(sys.executable, "-m", "venv", environment, cwd=tmp_path)
        run(environment / "bin/pip", "install", "--no-compile", *packages, cwd=tmp_path)
        return environment / "bin"

    yield install
    shutil.rmtree(environment, ignore_errors=True)  # it may hold gigabytes


def on_two_ranks(commands, source, folder):
    return run(commands / "tntcomm", "run", "-n", 2, write_script(folder, source), cwd=folder)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_works_without_mpi(kind, sources, install, tmp_path):
    kernels = sorted((file.name, file.stat().st_size) for file in (ROOT / "cuda").iterdir())
    assert on_two_ranks(install(sources[0][kind]), USE, tmp_path) == f"without MPI: 9 {kernels}\n"


def test_the_wheel_holds_the_tensorflow_ops(sources, install, tmp_path):
    commands = install(sources[1], "mpich", *PROJECT["dependency-groups"]["tf"])
    assert on_two_ranks(commands, USE_TENSORFLOW, tmp_path) == "22"


def test_the_wheel_links_only_the_c_library(sources):
    wheel = sources[1]
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel, cwd=ROOT).split())
    assert 'is consistent with the following platform tag: "manylinux_' in report
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        libraries = [
            elffile.ELFFile(io.BytesIO(archive.read(x))) for x in names if x.endswith(".so")
        ]
    assert len(libraries) == len([*ROOT.glob("tntcomm/**/*.pyx")]) + 2
    for library in libraries:
        needs = [
            tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        ]
        assert all(re.fullmatch(LINKED, name) for name in needs), needs
        symbols = library.get_section_by_name(".dynsym").iter_symbols()
        assert not [x.name for x in symbols if re.match(r"P?MPI_|cu[A-Z]|nccl|nvrtc|TF_", x.name)]
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"tntcomm"}
    assert "tntcomm/py.typed" in names


def test_the_wheel_passes_the_test_that_cibuildwheel_would_run(sources, install, tmp_path):
    """cibuildwheel itself needs a container engine, so here it only parses its settings."""
    parse = ("--platform", "linux", "--print-build-identifiers")
    run(sys.executable, "-m", "cibuildwheel", *parse, cwd=ROOT)
    settings = PROJECT["tool"]["cibuildwheel"]
    commands = install(f"{sources[1]}[{','.join(settings['test-extras'])}]")
    assert (commands / "mpiexec").exists()  # pip only warns of an extra that does not exist
    program, *words = shlex.split(settings["test-command"].format(project=ROOT))
    assert "the centres match" in run(commands / program, *words, cwd=tmp_path)
