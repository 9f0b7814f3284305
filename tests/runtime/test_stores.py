"""Jobs that the user's own processes start through a store, with no launcher to watch them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import virtual_hosts
from jobs import needs, require_mpich, write_script

import tntcomm as tnt
from tntcomm import _settings
from tntcomm._bootstrap import pmi, stores
from tntcomm._bootstrap.store_session import StoreSession

pytestmark = pytest.mark.slow

START = """
    import os, signal, sys, time
    import numpy as np
    import tntcomm as tnt
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
"""
INIT = "tnt.init(rank=rank, size=size, store=folder)"


def run_ranks(folder, *sources, places=((0, 2), (1, 2)), hosts=None, **variables):
    """Return each process's output, its errors included."""
    script = write_script(folder, "\n".join(map(textwrap.dedent, [START, *sources])))
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, size in places:
            command = [sys.executable, "-u", script, str(rank), str(size), folder / "store"]
            command = hosts.on(rank // 2, *command) if hosts else command
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(subprocess.Popen(command, env=os.environ | variables, **options))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        return [process.communicate(timeout=60)[0] for process in processes]


def run_alone(folder, source, wrapper=()):
    command = [*wrapper, sys.executable, write_script(folder, source)]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)
    assert (job.returncode, "Traceback" in job.stderr) == (0, False), job.stderr
    return job.stdout


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_runs_one_job_after_another(tmp_path, method):
    source = f"""
        import multiprocessing
        import numpy as np
        import tntcomm as tnt

        def work(rank, store):
            tnt.init(rank=rank, size=3, store=store)
            tnt.init(rank=rank, size=3, store=store)
            total = tnt.start(tnt.allreduce, np.full(400_000, rank), algorithm="tree")
            while not total.done():
                pass
            place = tnt.get_rank(), tnt.get_local_size()
            tnt.finalize()
            return *place, int(total.wait().min())

        if __name__ == "__main__":
            tnt.start(tnt.barrier).wait()  # so that a forked worker inherits a job of one rank
            with multiprocessing.get_context({method!r}).Pool(3) as pool:
                for store in ("first", "second/nested"):
                    print(pool.starmap(work, [(rank, store) for rank in range(3)], chunksize=1))
            print(tnt.allreduce(1))
    """
    expected = f"{[(rank, 3, 3) for rank in range(3)]}\n"
    assert run_alone(tmp_path, source) == expected * 2 + "1\n"


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_forked_ranks_send_their_own_data_and_not_their_parents(tmp_path, method):
    source = f"""
        import multiprocessing
        import numpy as np
        import tntcomm as tnt

        weights = np.zeros(100_000)

        def work(rank):
            tnt.init(rank=rank, size=2, store="store")
            for step in range(1, 31):
                weights[:] = step
                for result in tnt.broadcast(weights), tnt.sendrecv(weights, 1 - rank, 1 - rank):
                    assert (result == step).all()
            return step

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["__main__", "tntcomm"])
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(pool.map(work, range(2), chunksize=1))
    """
    assert run_alone(tmp_path, source) == "[30, 30]\n"


def test_a_parent_may_be_a_rank_and_wait_for_the_others_to_exit(tmp_path):
    source = """
        import multiprocessing
        import tntcomm as tnt

        def work(rank):
            tnt.init(rank=rank, size=2, store=".")
            for number in range(3000 * rank):  # more than a channel holds
                tnt.send([number] * 50, 0)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work, args=[1])
            child.start()
            work(0)
            print(sum(tnt.recv(1)[0] for _ in range(3000)))
            child.join()
            try:
                tnt.barrier()
            except tnt.PeerLostError as error:
                print(child.exitcode, error)
    """
    assert run_alone(tmp_path, source).startswith("4498500\n0 rank 1 exited or left the group")


def test_a_dead_rank_is_an_error_within_a_second(tmp_path):
    source = """
        x, groups = np.ones(300_000), [tnt.Group(range(3)) for _ in range(8)]
        if rank == 1:
            tnt.send("last words".encode()[0], 0, group=groups[0])
            if not os.fork():  # a child that outlives it must not pass for it
                os.close(1), os.close(2), time.sleep(3), os._exit(0)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        calls = [
            lambda group: tnt.barrier(group=group),
            lambda group: tnt.allreduce(x, group=group, algorithm="ring"),
            lambda group: tnt.start(tnt.allreduce, x, group=group).wait(),
            lambda group: tnt.recv(1, group=group),
            lambda group: tnt.send(x, 1, group=group),
            lambda group: tnt.Group(range(3)),
        ]
        for call, group in zip(calls, groups[1:]):
            began = time.monotonic()
            try:
                call(group)
            except tnt.PeerLostError as error:
                print(time.monotonic() - began < 1.2, str(error).partition(", or")[0])
        assert rank or tnt.recv(1, group=groups[0]) == ord("l")
        print(tnt.allreduce(1, group=tnt.Group([0, 2])))
    """
    outputs = run_ranks(tmp_path, INIT, source, places=[(rank, 3) for rank in range(3)])
    assert outputs[::2] == ["True rank 1 died\n" * 6 + "2\n"] * 2


def test_a_reused_folder_is_refused(tmp_path):
    assert run_ranks(tmp_path, INIT, "print(tnt.allreduce(1))") == ["2\n"] * 2
    for output in run_ranks(tmp_path, INIT):
        assert "LaunchError: rank" in output
        assert "an earlier job has used the store" in output


def test_the_keys_in_an_open_folder_are_private(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store").chmod(0o777)
    assert run_ranks(tmp_path, "os.umask(0)", INIT, "print(tnt.allreduce(1))") == ["2\n"] * 2
    (private,) = (tmp_path / "store").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    assert {key.stat().st_mode & 0o777 for key in private.iterdir()} == {0o600}


@pytest.mark.parametrize("flaw", ["symbolic link", "cannot be opened", "belongs to", "is open to"])
def test_a_private_folder_that_is_not_the_users_own_is_refused(tmp_path, flaw):
    private, other = tmp_path / "tntcomm-1", tmp_path / "other"
    other.mkdir(mode=0o700)
    if flaw == "symbolic link":
        private.symlink_to(other)
    elif flaw == "cannot be opened":
        os.mkfifo(private)
    else:
        private.mkdir()
        private.chmod(0o750 if flaw == "is open to" else 0o700)
    with (
        mock.patch("os.geteuid", return_value=os.geteuid() + (flaw == "belongs to")),
        pytest.raises(tnt.LaunchError, match=f"{flaw}.*Give a new folder"),
    ):
        stores.of_user(tmp_path)


def test_a_private_folder_that_is_swapped_after_the_check_is_still_the_one_in_use(tmp_path):
    store = stores.of_user(tmp_path)
    (private,) = tmp_path.iterdir()
    private.rename(tmp_path / "moved")
    private.mkdir()
    (private / "tntcomm-1.planted").write_text("value")
    store.put("key", b"value")
    assert (store.get("key"), store.get("planted"), store.claim("planted")) == (
        b"value",
        None,
        True,
    )
    assert len(list(private.iterdir())) == 1


def test_a_removed_folder_is_not_waited_on(tmp_path):
    store = stores.of_user(tmp_path / "store")
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(FileNotFoundError):
        store.get("key")


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 3), (1, 3), (1, 3)], "rank 1 has been taken already"),
        ([(0, 3), (1, 2)], "has given another size"),
    ],
)
def test_ranks_that_contradict_each_other_all_raise(tmp_path, places, message):
    outputs = run_ranks(tmp_path, INIT, places=places)
    assert [message in output.partition("LaunchError:")[2] for output in outputs] == [True] * len(
        places
    )


@pytest.mark.parametrize("missing", [0, 2])
def test_a_rank_that_never_arrives_is_named(tmp_path, missing):
    places = [(rank, 3) for rank in range(3) if rank != missing]
    limits = {"TNTCOMM_TIMEOUT": "2", "TNTCOMM_STALL_WARNING": "1.5"}
    for output in run_ranks(tmp_path, INIT, places=places, **limits):
        assert f"CommTimeoutError: rank {missing} did not arrive at the start of the job" in output
        assert "waits: rank" in output


def test_no_call_starts_a_lone_job_by_mistake(tmp_path):
    source = """
        import subprocess
        child = "import tntcomm; tntcomm.init(); print(tntcomm.get_rank()); tntcomm.barrier()"
        ended = subprocess.run([sys.executable, "-P", "-c", child], capture_output=True, text=True)
        assert (ended.stdout, "is not a rank" in ended.stderr) == (f"{rank}\\n", True)
        for call in (lambda: tnt.init(rank=0, size=9, store=folder), tnt.finalize, tnt.barrier):
            try:
                call()
            except (ValueError, tnt.LaunchError) as error:
                print(type(error).__name__, tnt.get_rank())
    """
    outputs = run_ranks(tmp_path, INIT, source)
    assert outputs == [f"ValueError {rank}\nLaunchError {rank}\n" for rank in range(2)]


def test_bad_arguments(tmp_path):
    source = """
        import pytest
        import tntcomm as tnt

        for given, error, message in [
            ({"store": None}, ValueError, "all together"),
            ({"rank": 2}, ValueError, "from 0 to size - 1"),
            ({"rank": "0"}, TypeError, "must be integers"),
            ({"store": {}}, TypeError, "set, get, add and check"),
            ({"store": __file__}, ValueError, "folder that can be written"),
        ]:
            with pytest.raises(error, match=message):
                tnt.init(**{"rank": 0, "size": 2, "store": "."} | given)
        tnt.init(rank=0, size=1, store=".")
        print(tnt.allreduce(5))
    """
    assert run_alone(tmp_path, source) == "5\n"


class Dictionary(dict):
    """It has the methods of PyTorch's stores."""

    set, get = dict.__setitem__, dict.__getitem__

    def add(self, key, amount):
        self[key] = self.setdefault(key, 0) + amount
        return self[key]

    def check(self, keys):
        return all(key in self for key in keys)


def test_a_restart_takes_nothing_from_the_attempt_before(monkeypatch):
    """Rank 0 comes last, so that the others first find the old session."""
    monkeypatch.setenv("TNTCOMM_TIMEOUT", "20")
    store, settings = stores.Borrowed(Dictionary()), _settings.read_settings()

    def meet(rank, size, attempt):
        session = StoreSession(store, rank, size, settings)
        return session.gather(attempt) + session.gather(rank)

    with ThreadPoolExecutor(3) as pool:
        for attempt, size in enumerate([3, 3, 2, 3]):
            others = [pool.submit(meet, rank, size, attempt) for rank in range(1, size)]
            with pytest.raises(TimeoutError):
                others[0].result(0.05)
            results = [meet(0, size, attempt), *(other.result() for other in others)]
            assert results == [[attempt] * size + list(range(size))] * size


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("aabbcc", "(vector,(0,3,2))"),
        ("abbb", "(vector,(0,1,1),(1,1,3))"),
        ("abab", "(vector,(0,2,1),(0,2,1))"),
        ("ab" * 500, ""),
    ],
)
def test_mpi_is_told_which_ranks_share_a_host(hosts, expected):
    assert pmi._mapping(list(hosts)) == expected


ON_TWO_HOSTS = """
    from tntcomm._bootstrap import store_startup
    store_startup._host = lambda: str(rank // 2)
"""


def test_a_job_across_hosts_starts_mpi_or_says_why_it_cannot(tmp_path, mpi_vendor):
    source = """
        print(tnt.allreduce(np.ones(300_000)).min(), tnt.get_local_size(), "PMI_FD" in os.environ)
        from mpi4py import MPI
        print(MPI.COMM_WORLD.allreduce(1), tnt.allreduce(1.0, algorithm="mpi"))
        tnt.finalize()
        tnt.init(rank=rank, size=size, store=folder + "-again")
        print(tnt.allreduce(1))
        tnt.finalize()
        try:
            tnt.init(rank=size - 1 - rank, size=size, store=folder + "-reversed")
        except tnt.LaunchError as error:
            print("starts only once" in str(error))
    """
    places = [(rank, 3) for rank in range(3)]
    outputs = run_ranks(tmp_path, ON_TWO_HOSTS, INIT, source, places=places, FI_TCP_IFACE="lo")
    refusals = {
        None: "as it spans 2 hosts, but no MPI library can be loaded on ranks 0-2",
        "Open MPI": "is Open MPI, which only its own launcher and srun can start. Start it with",
    }
    if mpi_vendor in refusals:
        assert [refusals[mpi_vendor] in output for output in outputs] == [True] * 3
    else:
        assert outputs == [f"3.0 {local} False\n3 3.0\n3\nTrue\n" for local in (2, 2, 1)]


class Containers:
    """Each rank enters the namespaces of its container, which a sleeping process holds open."""

    def __init__(self, stack, count, own):
        mount = "mount -t tmpfs tmpfs /dev/shm && " * ("/dev/shm" in own)
        self.has_own_numbers = "/proc" in own
        options = ["--pid", "--fork", "--mount-proc"] * self.has_own_numbers
        command = ["unshare", "--mount", *options, "sh", "-c", f"{mount}echo made && exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holders = [
            stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)
        ]
        if not all(holder.stdout.readline() for holder in self.holders):
            pytest.skip("cannot make namespaces")

    def on(self, container, *command):
        spaces = f"/proc/{self.holders[container].pid}/ns"
        numbers = [f"--pid={spaces}/pid_for_children"] * self.has_own_numbers
        return ["nsenter", f"--mount={spaces}/mnt", *numbers, *command]


@pytest.mark.parametrize(
    ("own", "setup", "local_sizes"),
    [
        ("/dev/shm /proc", "", [2, 2, 1]),
        ("/dev/shm /proc", "pmi._LONGEST_MAPPING = 0", [2, 2, 1]),
        ("/dev/shm", "", [3, 3, 3]),
        ("/proc", "", [3, 3, 3]),
        ("/dev/shm", "store_startup._host = lambda: str(rank > 0)", [1, 2, 2]),
        ("/proc", "store_startup._host = lambda: str(rank > 0)", [1, 2, 2]),
    ],
    ids=["apart", "a long mapping", "one /proc", "one /dev/shm", "and a host", "and another"],
)
def test_containers_are_one_host_if_they_can_share_memory(tmp_path, own, setup, local_sizes):
    if local_sizes[0] < 3:
        require_mpich()
    source = """
        x = np.full(300_000, rank)
        passed = tnt.sendrecv(x, (rank + 1) % size, (rank - 1) % size)
        print(tnt.allreduce(x).min(), (passed == (rank - 1) % size).all(), tnt.get_local_size())
    """
    setup = f"from tntcomm._bootstrap import pmi, store_startup\n{setup}"
    variables = {"FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo", "TNTCOMM_TIMEOUT": "20"}
    with contextlib.ExitStack() as stack:
        hosts, places = Containers(stack, 2, own), [(rank, 3) for rank in range(3)]
        outputs = run_ranks(tmp_path, setup, INIT, source, places=places, hosts=hosts, **variables)
    assert outputs == [f"3 True {local}\n" for local in local_sizes]


def test_two_jobs_across_hosts_share_none_of_mpichs_memory(tmp_path):
    require_mpich()
    source = """
        print(*{word for word in open("/proc/self/maps").read().split() if "mpich_shm" in word})
    """
    places = [(rank, 3) for rank in range(3)]

    def mapped_files(folder):
        folder.mkdir()
        outputs = run_ranks(folder, ON_TWO_HOSTS, INIT, source, places=places, FI_TCP_IFACE="lo")
        return set(outputs[0].split())

    first, second = mapped_files(tmp_path / "first"), mapped_files(tmp_path / "second")
    assert first
    assert first.isdisjoint(second)


@pytest.mark.exhaustive
@pytest.mark.skipif(not virtual_hosts.are_possible(), reason="needs root and iproute2")
@pytest.mark.parametrize("fate", ["", "if rank == 1: os.kill(os.getpid(), signal.SIGKILL)"])
def test_two_hosts_with_a_folder(tmp_path, mpi_vendor, fate):
    if mpi_vendor in (None, "Open MPI"):
        pytest.skip("needs MPICH or Intel MPI")
    source = f"""
        print(tnt.allreduce(np.ones(500_000)).min(), tnt.get_local_size())
        tnt.barrier()
        {fate}
        began = time.monotonic()
        try:
            print(tnt.allreduce(1))
        except tnt.PeerLostError as error:
            print(time.monotonic() - began < 1, str(error).partition(",")[0])
    """
    with virtual_hosts.two_hosts() as hosts:
        variables = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": virtual_hosts.LINK}
        places = [(rank, 4) for rank in range(4)]
        outputs = run_ranks(tmp_path, INIT, source, places=places, hosts=hosts, **variables)
    last = ["True rank 1 died\n", ""] + ["True rank 1 died\n"] * 2 if fate else ["4\n"] * 4
    assert outputs == [f"4.0 2\n{each}" for each in last]


@pytest.mark.exhaustive
@needs("ray")
def test_ray_actors(tmp_path):
    source = """
        import json, os, tempfile
        import numpy as np
        import ray
        import tntcomm as tnt

        @ray.remote(num_cpus=0)
        class Worker:
            def join(self, rank, store):
                tnt.init(rank=rank, size=3, store=store)

            def add(self):
                try:
                    return int(tnt.allreduce(np.full(100_000, tnt.get_rank())).min())
                except tnt.PeerLostError as error:
                    return str(error).partition(",")[0]

        with tempfile.TemporaryDirectory() as folder:
            ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
            workers = [Worker.remote() for _ in range(3)]
            ray.get([each.join.remote(rank, os.getcwd()) for rank, each in enumerate(workers)])
            sums = ray.get([each.add.remote() for each in workers], timeout=60)
            ray.kill(workers.pop())
            print(json.dumps([sums, ray.get([each.add.remote() for each in workers], timeout=60)]))
            ray.shutdown()
    """
    # Ray looks for the outside world, so it gets a network that has only loopback.
    alone = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    output = run_alone(tmp_path, source, alone)
    assert json.loads(output.splitlines()[-1]) == [[3] * 3, ["rank 2 died"] * 2]
