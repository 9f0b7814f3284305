"""Runs programs in two jobs, one after the other in the same processes."""

import contextlib
import faulthandler
import json
import multiprocessing.connection
import os
import traceback
from random import Random

import numpy as np
from jobs import forced_ways
from program_calls import CALLS
from program_steps import MIB, Program
from program_turns import NEEDS_GROUP, Turn, assert_value

import tntcomm as tnt

# None leaves the choice to the engine. The others are the ways of `_native/tuner.h`.
WAYS = [None, 0, 1, 2, 3, 4]
STORES = ["fork", "forkserver", "spawn"]
MEMORY_BYTES = 20 * MIB
# The parent of a forked rank has these bytes at the same address, and never changes them.
INHERITED, IMPORTER = np.zeros(MEMORY_BYTES, np.uint8), os.getpid()


def way_of(seed):
    return WAYS[seed % len(WAYS)]


class Watched:
    """Stands for `tntcomm`, and notes which of its names are used."""

    def __init__(self):
        self.used = set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(tnt, name)


class Run:
    """What a rank keeps from step to step, and from its first job to its second."""

    def __init__(self, file):
        self.tnt, self.steps, self._file, self._way = Watched(), 0, file, None
        self.groups, self.plans, self.open_turns = {}, {}, {}
        self.memories = {"inherited": INHERITED, "private": np.zeros(MEMORY_BYTES, np.uint8)}

    def run_job(self, job, seeds, **given):
        self.job, self.rank = job, given.get("rank", "?")
        self.note("init")
        tnt.init(**given)
        self.rank = tnt.get_rank()
        self.note("empty and share")
        self._renew_shared_arrays()
        for seed in seeds:
            self._finish_all()
            self._force(way_of(seed))
            self.plans.clear()
            *steps, last_words = Program(seed, tnt.get_size()).steps
            random = Random(f"{seed} {self.rank}")
            for step in steps:
                self._begin(step)
                while len(self.open_turns) > random.randrange(6):
                    self._finish(random.choice(list(self.open_turns)))
        self.finish_messages()
        self._begin(last_words)
        self.note("finalize")
        tnt.finalize()
        self._finish_all()

    def _renew_shared_arrays(self):
        """The second job also works with what the first has shared.

        "earlier" is from the first job, and "latest" from the last step that called `empty`.
        """
        new, table = tnt.empty(MEMORY_BYTES, np.uint8), np.arange(100_000.0)
        if self.job == 1:
            self.memories |= {"empty": tnt.empty(MEMORY_BYTES, np.uint8), "latest": new[:0]}
            self._table = tnt.share(table if self.rank == 0 else None)
        self.memories |= {"earlier": self.memories["empty"], "empty": new}
        assert_value(tnt.broadcast(self._table), table)
        assert_value(tnt.allreduce(self._table), table * tnt.get_size())

    def _force(self, way):
        if way != self._way:
            forced_ways().value, self._way = 0 if way is None else 1 << way, way

    def note(self, place):
        """The test reads this, as a rank that crashes or hangs cannot say where it was."""
        os.pwrite(self._file, f"rank {self.rank} of job {self.job}: {place}".ljust(80).encode(), 0)

    def _begin(self, step):
        if self.rank not in step.members:
            return
        self.note(f"seed {step.seed}, step {step.number}")
        turn = Turn(self, step)
        if rest := CALLS[step.call](turn, **step.arguments):
            self.open_turns[turn] = rest, next(rest)
        self.steps += 1

    def _finish(self, turn):
        self.note(f"seed {turn.step.seed}, end of step {turn.step.number}")
        rest, _ = self.open_turns.pop(turn)
        next(rest, None)

    def finish_messages(self):
        for turn, (_, needs) in list(self.open_turns.items()):
            if needs == NEEDS_GROUP:
                self._finish(turn)

    def _finish_all(self):
        for turn in list(self.open_turns):
            self._finish(turn)


def places(folder):
    return "\n".join(sorted(path.read_text().strip() for path in folder.glob("place-*")))


def be_rank(folder, rank=None):
    """With a `rank`, the jobs start through stores, and the second has its ranks permuted."""
    order = json.loads((folder / "order").read_text())
    faulthandler.enable()
    faulthandler.dump_traceback_later(order["seconds"], exit=True)
    assert (os.getpid() != IMPORTER) == order["start"].startswith("fork")
    size, process = order["ranks"], os.getpid()
    run = Run(os.open(folder / f"place-{process}", os.O_WRONLY | os.O_CREAT))
    try:
        for job, seeds in enumerate(order["seeds"], 1):
            if rank is None:
                run.run_job(job, seeds)
            else:
                store = folder / f"store-{job}"
                run.run_job(job, seeds, rank=(rank + job) % size, size=size, store=store)
    except BaseException:
        # The first report counts, and notes the places now, as this failure moves the others on.
        report = folder / f"failure-{process}"
        report.write_text(f"{places(folder)}\nRank {run.rank} raised:\n{traceback.format_exc()}")
        with contextlib.suppress(FileExistsError):
            (folder / "failure").hardlink_to(report)
        raise
    (folder / f"result-{process}").write_text(json.dumps([run.steps, sorted(run.tnt.used)]))


def start_children(folder, method, ranks):
    """They are daemons, so the first that fails ends them all."""
    multiprocessing.set_forkserver_preload(["tntcomm", __name__])
    process, children = multiprocessing.get_context(method).Process, {}
    for rank in range(ranks):
        child = process(target=be_rank, args=[folder, rank], daemon=True)
        child.start()
        children[child.sentinel] = child
    while children:
        child = children.pop(multiprocessing.connection.wait(children)[0])
        child.join()
        assert child.exitcode == 0, child


def main(folder):
    """Be a rank under a launcher, or the parent that starts the ranks itself."""
    order = json.loads((folder / "order").read_text())
    start, ranks = order["start"], order["ranks"]
    if start == "tnt.spawn":
        tnt.spawn(be_rank, ranks, args=[folder])
    elif start in STORES:
        start_children(folder, start, ranks)
    else:
        be_rank(folder)
