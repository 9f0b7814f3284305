"""A job that goes on through seeded kills and stops, and checks every result on the way."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tntcomm as tnt
from tntcomm._runtime import state

LENGTHS = (1, 3000, 70_000, 400_000)


def _step(group, number):
    """Each kind of call in turn. The inputs change, so that no old data passes for a result."""
    length, own, ranks = LENGTHS[number // 7 % 4], tnt.get_rank(), np.array(group.ranks)
    x, total = np.full(length, own + number, float), ranks.sum() + group.size * number
    ahead, behind = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    match number % 7:
        case 0:
            assert (tnt.allreduce(x, group=group) == total).all()
        case 1:
            assert (
                tnt.start(tnt.allreduce, x, algorithm="ring", group=group).wait() == total
            ).all()
        case 2:
            assert (tnt.sendrecv(x, ahead, behind, group=group) == ranks[behind] + number).all()
        case 3:
            shared = tnt.empty(length, group=group)
            for _ in range(3):
                shared[:] = x
                assert (tnt.allreduce(shared, out=shared, group=group) == total).all()
        case 4:
            assert (tnt.share(x, group.size - 1, group=group) == ranks[-1] + number).all()
        case 5:
            assert (tnt.allgather(x, group=group) == np.repeat(ranks + number, length)).all()
        case 6:
            sent = tnt.alltoall(np.tile(x, group.size), group=group)[0]
            assert (sent == np.repeat(ranks + number, length)).all()


def on_rank(folder, timeout, by_messages):
    """It writes a line for each group that it has, before it uses that group."""
    group, record = tnt.Group(), (folder / f"rank-{tnt.get_rank()}").open("a", buffering=1)
    if by_messages:
        state.current().log = None
    tnt.barrier()
    group.timeout, generation = timeout, 0
    record.write(f"{os.getpid()}\n")
    while True:
        try:
            for number in range(28 * generation, 28 * generation + 5 + 5 * generation % 24):
                _step(group, number + generation)
            if tnt.allreduce((folder / "enough").exists(), "and", group=group):
                tnt.barrier(group=group)
                record.write('"done"\n')
                return
        except (tnt.PeerLostError, tnt.CommTimeoutError):
            pass
        # Shrinking a healthy group too puts many of the blows inside `shrink`.
        try:
            group, generation = group.shrink(), generation + 1
        except tnt.PeerLostError:
            record.write('"out"\n')
            return
        record.write(f"{json.dumps(group.ranks)}\n")


def _records(folder, ranks):
    paths = [folder / f"rank-{rank}" for rank in range(ranks)]
    texts = [path.read_text().rpartition("\n")[0] if path.exists() else "" for path in paths]
    return [list(map(json.loads, text.splitlines())) for text in texts]


def _strike(folder, processes, draw, spared, timeout, stops):
    """Return the ranks that were killed, and those that were stopped."""
    victims = draw.sample(range(len(processes)), len(processes) - spared)
    killed, stopped = [], []
    for rank in victims:
        time.sleep(draw.choice([0, 0.002, 0.03, 0.08, 0.15]) * 2 * draw.random())
        is_stop = draw.random() < stops
        (stopped if is_stop else killed).append(rank)
        os.kill(processes[rank], signal.SIGSTOP if is_stop else signal.SIGKILL)
    for rank in stopped:  # some wake before a timeout, some in a shrink, and some after it
        time.sleep(draw.random() * 3 * timeout / len(stopped))
        os.kill(processes[rank], signal.SIGCONT)
    (folder / "enough").touch()
    return killed, stopped


def run(folder, seed, *, by_messages=False, stops=0.0, command=None):
    """Return how many ranks were killed. `by_messages` takes the way of a job across hosts."""
    draw, timeout = random.Random(seed), 1.0 if stops else 30
    ranks = draw.randint(4, 8)
    program = [sys.executable, __file__, str(folder), str(timeout), str(int(by_messages))]
    words = [sys.executable, "-P", "-m", "tntcomm", "run", "--survive", f"-n{ranks}", *program]
    with subprocess.Popen(
        command(ranks, program) if command else words,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            deadline = time.monotonic() + 60
            while not all(records := _records(folder, ranks)):
                assert job.poll() is None, job.stderr.read()
                assert time.monotonic() < deadline, "the job did not start"
                time.sleep(0.01)
            spared = ranks // 2 + 1 if by_messages else 1
            processes = [record[0] for record in records]
            killed, stopped = _strike(folder, processes, draw, spared, timeout, stops)
            errors = job.communicate(timeout=25)[1]  # less than the timeout of a job without stops
        finally:
            job.terminate()
    records = [record[1:] for record in _records(folder, ranks)]
    story = f"seed {seed}: killed {killed}, stopped {stopped}\n{records}\n{errors}"
    assert (job.returncode, "Traceback" in errors) == (0, False), story
    groups = [[entry for entry in record if isinstance(entry, list)] for record in records]
    longest = max(groups, key=len)
    for rank, record in enumerate(records):
        assert groups[rank] == longest[: len(groups[rank])], f"the members differ; {story}"
        if rank in killed:
            assert f"rank {rank} was killed by SIGKILL" in errors, story
        elif rank not in stopped:
            assert record[-1] == "done", story
    last = longest[-1] if longest else list(range(ranks))
    assert [rank for rank, record in enumerate(records) if "done" in record] == last, story
    return len(killed)


if __name__ == "__main__":
    on_rank(Path(sys.argv[1]), float(sys.argv[2]), bool(int(sys.argv[3])))
