"""`empty`, `empty_like` and `share`: their values, their memory and their errors."""

import collections
import contextlib
import errno
import gc
import os
import re
import resource
import stat
import time
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import properties
import pytest
import shared_jobs
import values
from faults import run_script
from hypothesis import strategies as st
from jobs import PATHS, PLACEMENTS, on_all_paths, on_ranks, open_group, warnings_logged

import tntcomm as tnt
from tntcomm._bootstrap import cgroups
from tntcomm._runtime import free_memory, host_memory
from tntcomm._transport import shm_segment

Mapped = collections.namedtuple("Mapped", "inode name held_bytes")


def mappings():
    """Yield each range of addresses, with its file and this process's share of its memory."""
    pattern = r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) *(.*)\n(?:.*\n)*?Pss: +(\d+)"
    for low, high, inode, name, kib in re.findall(
        pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE
    ):
        yield range(int(low, 16), int(high, 16)), Mapped(int(inode), name, 1024 * int(kib))


def mapping_of(array):
    (found,) = [mapped for addresses, mapped in mappings() if array.ctypes.data in addresses]
    return found


def is_mapped(inode):
    return any(mapped.inode == inode for _, mapped in mappings())


def count_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def on_one_rank(rank, patch):
    return patch if tnt.get_rank() == rank else contextlib.nullcontext()


@on_all_paths(3)
def test_empty_takes_what_numpy_does(group):
    record = np.dtype([("id", "i2"), ("at", "f8", (2,))], align=True)
    for shape, dtype in [
        (5 * group.rank, float),
        ((), "i1"),
        ([2, np.int8(3)], ">f4"),
        ((group.rank, 0, 4), ml_dtypes.bfloat16),
        (1 + (group.rank == 1) * 1_000_000, record),
        (2, "3f4"),
        (3, str),
    ]:
        array, like = tnt.empty(shape, dtype, group=group), np.empty(shape, dtype)
        assert (type(array), array.shape, array.dtype) == (np.ndarray, like.shape, like.dtype)
        assert array.flags.carray
        array[...] = group.rank
        tnt.barrier(group=group)
        like[...] = group.rank
        assert np.array_equal(array, like)
    assert tnt.empty(1, group=group).dtype == np.float64


@on_ranks(2)
def test_empty_like_keeps_the_structure_in_one_mapping():
    x = {"b": [np.ones((2, 3), "f2").T, None], "a": values.Pair(1.5, np.int8(tnt.get_rank()))}
    x["many"] = [np.ones(3)] * 1000 * tnt.get_rank()
    before = len(list(mappings()))
    like = tnt.empty_like(x)
    assert list(like) == list(x)
    for index, (leaf, array) in enumerate(values.pair_leaves(x, like)):
        assert (array.shape, array.dtype) == (np.shape(leaf), np.asarray(leaf).dtype)
        assert array.flags.carray
        array[...] = index
    for index, (_, array) in enumerate(values.pair_leaves(x, like)):
        assert (array == index).all()
    assert len(list(mappings())) < before + 10
    assert tnt.empty_like([]) == []


def check_share(group, form, root, seed):
    root %= group.size
    x = properties.own_data(values.Holder(), form, group, seed) if group.rank == root else None
    shared = tnt.share(x, root, group=group)
    for leaf, got in values.pair_leaves(form, shared):
        values.assert_same(got, values.data(leaf, root))
        assert not isinstance(got, np.ndarray) or not got.flags.writeable
    for given, got in values.pair_leaves(x, shared) if x is not None else ():
        assert (type(got), np.asarray(got).dtype) == (type(given), np.asarray(given).dtype)
        assert not np.shares_memory(given, got)
    return b""


@pytest.mark.parametrize("ranks", [1, 4])
def test_share_gives_the_roots_value(ranks):
    def search():
        routes = st.sampled_from([(path, "auto") for path in (*PATHS, *PLACEMENTS)])
        drawn = {"form": properties.ANY_FORM, "root": properties.ROOT, "seed": st.integers(0, 99)}
        strategy = st.fixed_dictionaries(drawn | {"route": routes})
        properties.check_together(check_share, strategy, takes_algorithm=False)
        assert tnt.share({"b": "text", "a": b"bytes"}) == {"b": "text", "a": b"bytes"}

    shared_jobs.run(search, ranks, timeout=max(2 * properties.EXAMPLES, 60))


@on_ranks(5)
def test_a_share_is_stored_once_on_each_host_and_sent_once_to_each():
    group, x = open_group("interleaved"), np.arange(3_000_000)
    sent = []

    def run_own(communicator, call, value, *rest, run_own=host_memory.run_own, **options):
        sent.extend([(communicator.size, value.nbytes)] if call.collective == "broadcast" else [])
        return run_own(communicator, call, value, *rest, **options)

    with mock.patch.multiple(host_memory, run_own=run_own, _PIECE_BYTES=16_000_000):
        table = tnt.share(x if group.rank == 3 else None, 3, group=group)
    assert np.array_equal(table, x)
    assert sent == ([(2, 16_000_000), (2, 8_000_000)] if group.rank in (0, 3) else [])
    inodes = tnt.allgather(mapping_of(table).inode)
    assert [len(set(inodes[::2])), len(set(inodes[1::2])), len(set(inodes))] == [1, 1, 2]


@pytest.mark.slow
@on_ranks(8, 120)
def test_eight_ranks_hold_one_copy_of_a_gibibyte():
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def held():
        tnt.barrier()
        return tnt.allreduce(sum(mapped.held_bytes for _, mapped in mappings()))

    before, peak_before = held(), peak()
    # This input takes no memory and is not contiguous, so any copy of it would show.
    x = np.broadcast_to(np.arange(1024), (1 << 17, 1024)) if tnt.get_rank() == 0 else None
    table = tnt.share(x)
    assert table[:, ::512].sum() == 512 << 17
    grown = held() - before
    print(f"{grown / 2**30:.3f} GiB")
    assert 0.99 < grown / 2**30 < 1.1
    assert peak() - peak_before < 1.1 * 2**30


@on_ranks(2)
def test_a_share_cannot_be_written():
    table = tnt.share({"rows": np.ones(5)})
    for fill in (
        lambda: tnt.allreduce(table, out=table),
        lambda: tnt.broadcast(np.ones(5), out=table["rows"]),
        lambda: tnt.recv(0, out=table["rows"][1:]),
        lambda: table["rows"].fill(2),
    ):
        with pytest.raises(ValueError, match="read-only"):
            fill()
    with pytest.raises(ValueError, match="WRITEABLE"):
        table["rows"].flags.writeable = True
    assert tnt.allreduce(table)["rows"].tolist() == [2] * 5


@on_ranks(2)
def test_memory_is_nameless_and_private_and_goes_with_the_last_view():
    modes = []

    def open_exported(handle, open_exported=shm_segment.open_exported):
        file = open_exported(handle)
        modes.extend([stat.S_IMODE(os.fstat(file.fileno()).st_mode)] if file else [])
        return file

    tnt.barrier()
    descriptors = count_descriptors()
    for makers in (shm_segment.FILE_MAKERS[:1], shm_segment.FILE_MAKERS[1:]):
        for make in (tnt.empty_like, tnt.share):
            with mock.patch.multiple(shm_segment, FILE_MAKERS=makers, open_exported=open_exported):
                view = make(np.ones(100_000))[5:]
            tnt.allreduce(view)
            inode, name, _ = mapping_of(view)
            assert name.endswith("(deleted)")
            assert is_mapped(inode)
            del view
            assert not is_mapped(inode)
    assert (modes, count_descriptors()) == ([0o600] * 4, descriptors)


@on_ranks(2)
def test_arrays_outlive_their_group_and_the_job():
    with tnt.Group([0, 1]) as group:
        x, table = tnt.empty(100_000, group=group), tnt.share(np.arange(9), group=group)
    x[:] = 1
    tnt.allreduce(x, out=x)
    tnt.finalize()
    gc.collect()
    x += 1
    assert (set(x), table.tolist()) == ({3}, list(range(9)))


def test_a_killed_job_leaves_no_file(tmp_path):
    source = """
        import os, signal
        import numpy as np
        import tntcomm as tnt
        from tntcomm._transport import shm_segment
        shm_segment.FILE_MAKERS = shm_segment.FILE_MAKERS[1:]
        arrays = tnt.empty(10**6), tnt.share(np.ones(10**6))
        print(open("/proc/self/maps").read().count("/dev/shm/tntcomm") > 3)
        tnt.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    ended = run_script(tmp_path, source)  # which looks for what is left
    assert (bool(ended.status), ended.out.split()[0]) == (True, "True")


@on_all_paths(3)
def test_too_little_memory_is_an_error_on_every_rank(group):
    huge = np.broadcast_to(1.0, 1 << 50)
    for call in (
        lambda: tnt.empty(1 << 50 if group.rank == 1 else 1, group=group),
        lambda: tnt.empty((1 << 31, 1 << 31), complex, group=group),
        lambda: tnt.empty_like([huge], group=group),
        lambda: tnt.share(None if group.rank else huge, group=group),
    ):
        with pytest.raises(MemoryError, match=r"needs [\d,.]+ MiB for ranks 0-2, but the host has"):
            call()
    assert tnt.allreduce(1, group=group) == 3


@on_ranks(2)
def test_memory_that_one_rank_cannot_get_is_an_error_on_every_rank():
    tnt.barrier()
    limit = resource.getrlimit(resource.RLIMIT_AS)
    if tnt.get_rank():
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (100 << 20), limit[1]))
    for call in (tnt.empty_like, tnt.share):
        with pytest.raises(MemoryError, match=f"on rank 1: {os.strerror(errno.ENOMEM)}"):
            call(np.broadcast_to(1.0, 1 << 25))
    resource.setrlimit(resource.RLIMIT_AS, limit)
    assert tnt.allreduce(1) == 2


@pytest.mark.exhaustive
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_full_dev_shm_is_an_error_and_no_bus_error(tmp_path):
    source = """
        import tntcomm as tnt
        from tntcomm._transport import shm_segment
        shm_segment.FILE_MAKERS = shm_segment.FILE_MAKERS[1:]
        try:
            tnt.empty(50_000_000).fill(1)
        except MemoryError as error:
            print(error)
        tnt.empty(10_000_000).fill(1)
    """
    small = 'mount -t tmpfs -o size=400M tmpfs /dev/shm && exec "$@"'
    ended = run_script(tmp_path, source, wrapper=("unshare", "--mount", "sh", "-c", small, "sh"))
    assert (ended.status, ended.out.count(os.strerror(errno.ENOSPC))) == (0, 2)


CGROUPS = {
    "0::/job": ("", "memory.max", "memory.current", "", "max"),
    "4:memory:/job": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
        2**63,
    ),
}


@on_ranks(2)
def test_the_limit_of_a_cgroup_counts_for_the_ranks_in_it(tmp_path):
    for line, (controller, limit, usage, prefix, unlimited) in CGROUPS.items():
        root = tmp_path / limit
        if tnt.get_rank() == 0:
            for name, most in {"job": 100 << 20, "job/0": 95 << 20, "job/1": unlimited}.items():
                (folder := root / controller / name).mkdir(parents=True)
                (folder / limit).write_text(f"{most}\n")
                (folder / usage).write_text(f"{70 << 20}\n")
                cached = f"{prefix}active_file {4 << 20}\n{prefix}inactive_file {6 << 20}\n"
                (folder / "memory.stat").write_text(cached)
        tnt.barrier()
        own = root / f"own-{tnt.get_rank()}"
        own.write_text(f"1:cpu,cpuacct:/\n{line}/{tnt.get_rank()}\n")
        patch = mock.patch.multiple(cgroups, _OWN=own, _ROOT=root)
        with patch, pytest.raises(MemoryError, match=r"60.0 MiB for ranks 0-1.*cgroup.* 40.0 MiB"):
            tnt.empty(30 << 20, np.uint8)
        with on_one_rank(0, patch):
            assert tnt.empty(30 << 20, np.uint8).size == 30 << 20
        table = np.broadcast_to(1.0, 30 << 17)
        with patch:
            assert tnt.share(table).size == table.size
            with mock.patch.object(shm_segment, "FILE_MAKERS", ()), pytest.raises(MemoryError):
                tnt.share(table)


@on_ranks(2)
def test_free_memory_is_read_once_all_ranks_have_dropped_their_old_arrays(tmp_path):
    def limits():
        return [free_memory.Limit(0, (tmp_path / "dropped").exists() << 30)]

    tnt.barrier()
    if tnt.get_rank():
        time.sleep(0.2)
        (tmp_path / "dropped").touch()
    with mock.patch.object(free_memory, "limits", limits):
        assert tnt.empty(5).size == 5


@on_ranks(2)
def test_without_a_file_that_all_can_open_the_arrays_are_private():
    tnt.barrier()
    unreachable = mock.patch.object(shm_segment, "open_exported", return_value=None)
    with on_one_rank(1, unreachable), warnings_logged() as warnings:
        x, table = tnt.empty(100_000), tnt.share(None if tnt.get_rank() else np.arange(9))
    x[:] = 1
    assert (set(tnt.allreduce(x, out=x)), table.tolist()) == ({2}, list(range(9)))
    assert mapping_of(x).inode == mapping_of(table).inode == 0
    assert ["private memory" in each for each in warnings] == [True, True] * (not tnt.get_rank())


@on_ranks(2)
def test_a_bad_argument_is_an_error_on_every_rank():
    def empty(**given):
        return tnt.empty(1, **given)

    for good, bad, error, message in [
        (empty, lambda: tnt.empty(-1), ValueError, "negative"),
        (empty, lambda: tnt.empty(1.5), TypeError, "integer"),
        (empty, lambda: tnt.empty(1, object), TypeError, "references"),
        (empty, lambda: empty(name="other"), tnt.MismatchError, "name='other'"),
        (empty, lambda: tnt.allgather(np.zeros((1, 6), int)), tnt.MismatchError, r"empty\(\)"),
        (lambda: tnt.empty_like(1), lambda: tnt.empty_like(["a"]), TypeError, r"x\[0\] is a str"),
        (lambda: tnt.share(None), lambda: tnt.share({1}), TypeError, "x is a set"),
        (lambda: tnt.share(None), lambda: tnt.share(1, root=2), ValueError, "root must be"),
        (lambda: tnt.share(1, 1), lambda: tnt.share(1), tnt.MismatchError, r"share\(root=1\)"),
    ]:
        with pytest.raises(tnt.MismatchError if tnt.get_rank() else error, match=message):
            good() if tnt.get_rank() else bad()
    assert tnt.allreduce(1) == 2


@on_ranks(2)
def test_a_forked_child_has_its_own_copy_as_of_the_fork():
    arrays = [tnt.empty(4), tnt.empty_like({"field": np.ones(600_000)})["field"]]
    table, (waits, wakes) = tnt.share(np.arange(3)), os.pipe()
    for array in arrays:
        array[:] = 1
    if (child := os.fork()) == 0:
        os.read(waits, 1)
        has_old_values = all((array == 1).all() for array in arrays) and table[2] == 2
        for array in arrays:
            array[:] = -1
        os._exit(not has_old_values)
    tnt.allreduce(arrays, out=arrays)
    os.write(wakes, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert all((array == 2).all() for array in arrays)
    assert tnt.Group()._communicator.direct_transfers == 1


@pytest.mark.parametrize("call", ["share", "empty"])
def test_all_raise_if_one_rank_has_no_descriptors_in_its_first_call(tmp_path, call):
    source = f"""
        import resource
        import tntcomm as tnt
        tnt.barrier()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if tnt.get_rank():
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            tnt.{call}(5)
        except (OSError, tnt.MismatchError) as error:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            print("Too many open files" in str(error), tnt.allreduce(1))
    """
    assert run_script(tmp_path, source, TNTCOMM_TIMEOUT=10).out == "True 2\n" * 2


@on_ranks(2)
def test_the_later_steps_pair_with_no_other_call_and_bear_the_calls_name():
    for name, call in [("share", tnt.share), ("empty", tnt.empty), ("empty_like", tnt.empty_like)]:
        group = tnt.Group([0, 1])

        def make_a_like_call(group=group, name=name):
            with pytest.raises(tnt.MismatchError, match=rf"rank 0: {name}\(\)"):
                tnt.allgather(np.zeros((1, 5), np.int64), group=group)
            raise MemoryError

        with (
            on_one_rank(1, mock.patch.object(free_memory, "limits", make_a_like_call)),
            pytest.raises(MemoryError if group.rank else tnt.MismatchError),
        ):
            call(5, group=group)
