"""The steps in shared memory, in C and with all ranks in one process, where tools can watch them.

ThreadSanitizer goes by C11's rules and not by this processor's, so an order that only x86 gives
counts as a race.
"""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.no_mpi]

NATIVE, PROGRAMS = ROOT / "tntcomm" / "_native", ROOT / "tests" / "native"
SOURCES = (
    *("kernels_portable", "shared", "tree", "partials", "direct", "places", "allocation"),
    *("layout", "view", "convert", "kernels", "tuner", "cma", "wait"),
)
# Where the compiler knows memcpy, it leaves some copies unwatched.
WATCHED = ("-fsanitize=thread", "-Wno-tsan", "-fno-builtin", "-U_FORTIFY_SOURCE")


def cc(*words):
    subprocess.run(["cc", "-std=c11", "-O1", f"-I{NATIVE}", *words], check=True, timeout=300)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")

    def build(name):
        cc(*WATCHED, "-c", NATIVE / f"{name}.c", "-o", folder / f"{name}.o")
        return folder / f"{name}.o"

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SOURCES, pool.map(build, SOURCES), strict=True))


def link(folder, *words):
    """The portable kernels stand in for the others, which take long to compile."""
    aliases = [
        f"-Wl,--defsym=tnt_{name}_kernels=tnt_portable_kernels" for name in ("avx2", "avx512")
    ]
    cc(*words, *aliases, "-lm", "-o", folder / "program")
    return folder / "program"


def race(program, ranks, rounds):
    return subprocess.run(
        [program, str(ranks), str(rounds)],
        env={"TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_steps_have_no_race(objects, tmp_path):
    program = link(tmp_path, *WATCHED, PROGRAMS / "race_steps.c", *objects.values())
    for ranks, rounds in ((2, 40), (3, 40), (9, 20), (17, 10), (64, 3)):
        ended = race(program, ranks, rounds)
        assert (ended.returncode, ended.stderr) == (0, ""), f"on {ranks} ranks"


def test_each_of_the_trees_orderings_is_needed(objects, tmp_path):
    source = (NATIVE / "tree.c").read_text()
    others = [path for name, path in objects.items() if name != "tree"]
    orderings = list(re.finditer(r"memory_order_(acq_rel|acquire|release)", source))
    assert len(orderings) == 3
    for ordering in orderings:
        weak = source[: ordering.start()] + "memory_order_relaxed" + source[ordering.end() :]
        (tmp_path / "tree.c").write_text(weak)
        program = link(tmp_path, *WATCHED, PROGRAMS / "race_steps.c", tmp_path / "tree.c", *others)
        assert "data race" in race(program, 17, 10).stderr, f"with {ordering[0]} relaxed"


def test_a_rank_touches_few_lines_and_the_total_grows_linearly(objects, tmp_path):
    program = link(tmp_path, PROGRAMS / "count_lines.c", *objects.values(), "-Wl,--wrap=memcpy")
    counts = {
        ranks: tuple(map(int, subprocess.check_output([program, str(ranks)], timeout=60).split()))
        for ranks in (8, 16, 32, 64, 128, 256)
    }
    print(counts)
    assert counts.pop(8) == (8 + 1, 8 * (8 + 1))  # each rank's slot, and the doorbell
    assert counts[128][0] <= 32
    assert all(total <= 8 * ranks for ranks, (_, total) in counts.items())
