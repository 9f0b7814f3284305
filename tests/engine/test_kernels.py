"""Each SIMD variant against the portable one, bit for bit, and the chosen one against NumPy."""

import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from jobs import ROOT, on_ranks

import tntcomm as tnt
from tntcomm._native.codes import SIMD

pytestmark = pytest.mark.no_mpi

NATIVE = ROOT / "tntcomm" / "_native"
FLAGS_NEEDED = {"avx2": {"avx2", "f16c"}, "avx512": {"avx512f", "avx512bw", "avx512dq"}}


def digests(folder, compiler=("cc",), runner=(), portable=NATIVE / "kernels_portable.c"):
    sources = [NATIVE / f"{name}.c" for name in ("kernels", "kernels_avx2", "kernels_avx512")]
    sources += [portable, ROOT / "tests" / "native" / "digest_kernels.c"]
    flags = ["-std=c11", "-O3", "-ffp-contract=off", "-Wall", "-Werror", f"-I{NATIVE}"]
    program = folder / "digest_kernels"
    subprocess.run([*compiler, *flags, *sources, "-o", program], check=True, timeout=300)
    by_variant = {}
    for line in subprocess.check_output([*runner, program], text=True, timeout=300).splitlines():
        variant, kernel, digest = line.split()
        by_variant.setdefault(variant, {})[kernel] = digest
    return by_variant


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    return digests(tmp_path_factory.mktemp("kernels"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGS_NEEDED)
def test_variant_matches_portable(variants, name):
    if not FLAGS_NEEDED[name] <= set(Path("/proc/cpuinfo").read_text().split()):
        assert name not in variants
        pytest.skip(f"this processor lacks {name}")
    assert len(set(variants["portable"].values())) > 60
    assert variants[name] == variants["portable"]


@pytest.mark.slow
def test_the_widest_variant_is_chosen(variants):
    assert list(variants)[-1] == SIMD


@pytest.mark.exhaustive
def test_64_byte_vectors_on_any_processor(variants, tmp_path):
    source = tmp_path / "wide.c"
    source.write_text((NATIVE / "kernels_portable.c").read_text().replace("BYTES 16", "BYTES 64"))
    assert "BYTES 64" in source.read_text()
    wide = digests(tmp_path, ("cc", "-Wno-psabi"), portable=source)
    assert wide["portable"] == variants["portable"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("compiler", "runner"),
    [(("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",)), (("clang",), ())],
    ids=["arm", "clang"],
)
def test_other_targets_give_the_same_bits(variants, tmp_path, compiler, runner):
    for tool in (compiler[0], *runner):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    built = digests(tmp_path, compiler, runner)
    assert list(built.values()) == [variants["portable"]] * max(len(built), 1)


@on_ranks(2)
def test_16_bit_floats_round_as_numpy_does():
    every = np.tile(np.arange(1 << 16, dtype=np.uint16), 8)
    operands = every, np.random.default_rng(0).permutation(every)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        for op, function in (("sum", np.add), ("prod", np.multiply), ("min", np.minimum)):
            with np.errstate(all="ignore"):
                wide = [bits.view(dtype).astype(np.float32) for bits in operands]
                expected = function(*wide).astype(dtype).astype(np.float32)
                result = tnt.allreduce(operands[tnt.get_rank()].view(dtype), op).astype(np.float32)
            np.testing.assert_array_equal(result, expected)
