"""The parts of tntcomm.compat that need no TensorFlow."""

import json
import os
import sys
import time
from unittest import mock

import numpy as np
import pytest
from jobs import needs_mpi, on_ranks

import tntcomm
from tntcomm import testing
from tntcomm._bootstrap import startup
from tntcomm._runtime import state
from tntcomm.compat import ml_comm as mc
from tntcomm.compat import tarantella as tnt
from tntcomm.compat.horovod import _basics as hvd
from tntcomm.compat.horovod import _process_sets as sets

pytestmark = pytest.mark.slow


def traced_calls(path):
    events = json.loads(path.read_text())["traceEvents"]
    return sorted(
        (event["pid"], event["name"]) for event in events if "collective" in event.get("args", ())
    )


def test_horovods_variables_and_timelines(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "1024")
    monkeypatch.setenv("HOROVOD_HIERARCHICAL_ALLREDUCE", "1")
    monkeypatch.setenv("HOROVOD_TIMELINE", str(tmp_path / "first.json"))

    def job():
        hvd.init()
        settings = state.current().settings
        assert (settings.fusion_bytes, settings.algorithm) == (1024, "hierarchical")
        hvd.shutdown()
        os.environ.update(HOROVOD_FUSION_THRESHOLD="64M", HOROVOD_TIMELINE="DYNAMIC")
        with pytest.raises(ValueError, match=r"(?s)whole number.*from HOROVOD_FUSION_THRESHOLD"):
            hvd.init()
        os.environ.update(TNTCOMM_FUSION_BYTES="8", HOROVOD_HIERARCHICAL_ALLREDUCE="0")
        hvd.init()
        assert (state.current().settings.fusion_bytes, state.current().settings.trace) == (8, None)
        with pytest.raises(ValueError, match="file_path must name a file"):
            hvd.start_timeline(tmp_path)
        for name in ("reused", "reused", "open"):
            tntcomm.allreduce(1)
            hvd.start_timeline(tmp_path / f"{name}.json")
            tntcomm.barrier(group=tntcomm.Group([0, 1]))
            if name == "reused":
                hvd.stop_timeline()

    testing.run(job, 2)
    assert traced_calls(tmp_path / "first.json")[0][1].startswith("allgather")
    for name in ("reused", "open"):
        assert traced_calls(tmp_path / f"{name}.json") == [(1, "barrier()"), (2, "barrier()")]


@needs_mpi
@on_ranks(3, new_processes=True)
def test_horovod_starts_on_communicators_and_lists():
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    with pytest.raises(ValueError, match=r"call hvd\.init\(\) first"):
        hvd.cross_size()
    halves = sets.ProcessSet(MPI.COMM_WORLD.Split(rank % 2))
    hvd.init(process_sets=[halves, sets.ProcessSet([0, 1])])
    assert (halves.ranks, halves.rank()) == ([[0, 2], [1]][rank % 2], rank // 2)
    hvd.shutdown()
    assert (hvd.is_initialized(), halves.size()) == (False, None)
    for comm in (MPI.COMM_WORLD.Split(rank > 0), [1, 2] if rank else [0]):
        hvd.init(comm, "dynamic")
        assert (hvd.rank(), hvd.size()) == [(0, 1), (0, 2), (1, 2)][rank]
        hvd.shutdown()
    with pytest.raises(ValueError, match=f"this process's {rank} among them"):
        hvd.init([(rank + 1) % 3])


@needs_mpi
@on_ranks(3, new_processes=True)
def test_horovod_counts_across_unequal_hosts():
    join = startup.join

    def on_two_hosts(*arguments):
        membership = join(*arguments)
        return membership._replace(local_ranks=[(0, 2), (1,)][membership.rank % 2])

    with mock.patch.object(startup, "join", on_two_hosts):
        hvd.init()
    assert (hvd.cross_rank(), hvd.cross_size()) == [(0, 2), (1, 2), (0, 1)][hvd.rank()]
    assert not hvd.is_homogeneous()


@on_ranks(3, new_processes=True)
def test_ml_comm_on_arrays():
    mc.init_mpi()
    rank = mc.get_rank()
    with pytest.raises(ValueError, match=r"call init\("):
        mc.gradients([np.ones(1)], 0)
    mc.init(1, 1, 100)
    mc.init(2, 2, 5e6, "numpy")
    arrays = [np.full(2, rank, np.float32), np.full((2, 2), rank).T]
    assert [x.tolist() for x in mc.gradients(arrays, 1)] == [[1, 1], [[1, 1], [1, 1]]]
    assert mc.check_buffers_match(arrays, 1) == 1
    assert mc.broadcast(arrays, 2)[1] is arrays[1]
    assert (arrays[1].sum(), mc.check_buffers_match(arrays, 0)) == (8, 0)
    with pytest.raises(tntcomm.MismatchError if rank else TypeError, match="works in place"):
        mc.average(np.ones(1) if rank else 1.0)
    mc.average(loss := np.array([2.0 * rank]))
    assert (loss, mc.get_nranks(), mc.barrier()) == ([2], 3, None)
    with pytest.raises(ValueError, match="team must be from 0 to 1, not 2"):
        mc.config_team(2, 0, 1, 1, 0, 0)
    mc.finalize()
    mc.init(1, 1, 100)
    assert mc.gradients([1.0 * rank], 0) == [1]
    assert "tensorflow" not in sys.modules


def test_an_ml_comm_team_stops_blocking(capsys):
    def job():
        mc.init(1, 2, 100)
        rank, gradient = mc.get_rank(), np.zeros(1)

        def steps(team, count):
            seen = []
            for step in range(count):
                gradient[:] = 10 * step + rank
                (average,) = mc.gradients([gradient], team)
                seen.append(average.item())
                gradient[:] = average[:] = np.nan
            return seen

        for ksteps, expected in [(2, [0, 10, 10, 20]), (0, [0, 0, 10, 20]), (3, [0, 10, 20, 30])]:
            mc.config_team(0, 0, ksteps, 3, 0, 0)
            assert steps(0, 4) == [x + 0.5 for x in expected]
        mc.config_team(0, 0, 1, 9, 2, 2)
        steps(0, 1)
        for team in [0, 1] if rank else [1, 0]:  # which would deadlock, if team 0 still blocked
            steps(team, 1)
        with pytest.raises(ValueError, match="give each list its own"):
            mc.gradients([np.ones(2)], 0)
        mc.finalize()

    testing.run(job, 2)
    assert capsys.readouterr().out.count("team 0, step 2: gradients took") == 1


@on_ranks(3)
def test_tarantellas_flat_collectives():
    rank, world = tnt.get_rank(), tnt.Group()

    def run(collective, *data):
        collective.start(*data)
        result = collective.wait_for_completion()
        return result.dtype.name, result.tolist()

    for algorithm in (None, "ring", "recursivedoubling"):
        total = tnt.Allreduce(world, 4, tnt.ReductionOp.SUM, algorithm=algorithm)
        assert run(total, np.full((2, 2), rank)) == ("float64", [3] * 4)
    assert run(tnt.Allreduce(world, 1, "max", dtype=np.int16), rank) == ("int16", [2])
    for algorithm in ("linear", "sendtoall"):
        sender = tnt.Broadcast(world, 2, 1, algorithm=algorithm, dtype="float32")
        assert run(sender, *[[4, 5]] * (rank == 1)) == ("float32", [4, 5])
    assert run(tnt.Allgatherv(world, rank), [rank] * rank) == ("float64", [1, 2, 2])
    counter = tnt.Allreduce(world, 1, "sum", dtype=int)
    for bad, message in [([1, 2], "has 2 elements, but nelems is 1"), (0.5, "cannot hold")]:
        with pytest.raises(tnt.MismatchError if rank else ValueError, match=message):
            run(counter, 1 if rank else bad)
    assert run(counter, 1) == ("int64", [3])


@on_ranks(3, new_processes=True)
def test_tarantellas_plans_and_groups():
    rank = tnt.get_rank()
    inputs = {"x": np.full(1, rank)}
    plans = (
        tnt.TensorAllreducer(inputs),
        tnt.TensorBroadcaster(inputs, 1),
        tnt.TensorAllgatherer(inputs),
    )
    with pytest.raises(ValueError, match=r"call start\(\) before"):
        plans[0].wait_for_completion(inputs)
    for plan in plans:
        plan.start(inputs)
    assert [plan.wait_for_completion(inputs)["x"].tolist() for plan in plans] == [
        [3],
        [1],
        [0, 1, 2],
    ]
    arrived = time.monotonic()
    tnt.Barrier().synchronize()
    passed = time.monotonic()
    assert passed >= tnt.allreduce(arrived, "max")
    backwards = tnt.Group().split(0, -rank)
    assert (backwards.group, tnt.get_group_master_rank(backwards)) == ([2, 1, 0], 2)
    assert (tnt.is_group_master_rank(backwards), tnt.get_master_rank()) == (rank == 2, 0)
    assert all(hasattr(tnt, name) for name in tntcomm.__all__)
    assert "tensorflow" not in sys.modules
    with pytest.raises(NotImplementedError, match="SplitLayer"):
        tnt.PipelineCommunicator()
