"""Installs tntcomm in each way that a user can, outside the checkout. It needs a package index."""

import io
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from jobs import ROOT, write_script

pytestmark = pytest.mark.exhaustive
elffile = pytest.importorskip("elftools.elf.elffile", reason="needs the packaging group")

LINKED = r"(libc|libm|libdl|libpthread|librt|libgcc_s|ld-linux[\w-]*)\.so\.\d|libtntcomm\..*\.so"
USE = """
    import importlib.resources, sys
    import numpy as np, tensorflow as tf
    import tntcomm as tnt, tntcomm.compat.horovod.tensorflow.keras, tntcomm.compat.tarantella.data

    assert tnt.__file__.startswith(sys.prefix)
    own = 1 + tnt.get_rank()
    total = tnt.allreduce({"x": np.full(3, own)})["x"].sum()
    op = tf.function(lambda x: tnt.tf.allreduce(x, "max"))(tf.constant(own))
    assert importlib.resources.files("tntcomm._native").joinpath("codes.h").is_file()
    kernels = importlib.resources.files("tntcomm._cuda").joinpath("kernels").iterdir()
    sizes = sorted((file.name, len(file.read_bytes())) for file in kernels)
    if tnt.is_master_rank():
        print(total, int(op), sizes)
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


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_works(kind, sources, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment, cwd=tmp_path)
    try:
        packages = (sources[0][kind], "mpich", "tensorflow-cpu")
        run(environment / "bin/pip", "install", "--no-compile", *packages, cwd=tmp_path)
        printed = run(
            environment / "bin/tntcomm", "run", "-n", 2, write_script(tmp_path, USE), cwd=tmp_path
        )
    finally:
        shutil.rmtree(environment)  # it holds gigabytes
    kernels = sorted((file.name, file.stat().st_size) for file in (ROOT / "cuda").iterdir())
    assert printed == f"9 2 {kernels}\n"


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


def test_cibuildwheel_covers_both_processors():
    options = ("--platform", "linux", "--print-build-identifiers")
    builds = run(sys.executable, "-m", "cibuildwheel", *options, cwd=ROOT).split()
    assert {"cp311-manylinux_x86_64", "cp311-manylinux_aarch64"} <= set(builds)
