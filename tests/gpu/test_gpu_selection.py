"""`init` gives each rank a GPU. The stand-in has four."""

import sys
import types
from unittest import mock

import pytest
from gpu_jobs import stand_in_only
from jobs import on_ranks

import tntcomm as tnt
from tntcomm import testing

pytestmark = [stand_in_only, pytest.mark.slow]


def current_gpu():
    import cupy

    return cupy.cuda.runtime.getDevice()


@pytest.mark.parametrize("imported_first", [True, False])
def test_ranks_take_the_gpus_in_turn(imported_first):
    def job():
        if imported_first:
            current_gpu()
        tnt.init(devices_per_node=2)
        assert ("cupy" in sys.modules) == imported_first
        return current_gpu()

    assert testing.run(job, 3) == [0, 1, 0]


@on_ranks(3, new_processes=True)
def test_by_default_all_gpus_are_used_but_an_implicit_start_selects_none():
    tnt.barrier()
    assert current_gpu() == 0
    tnt.init()
    assert current_gpu() == tnt.get_rank()


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        ("import tntcomm.compat.tarantella", [0, 1]),
        ("from tntcomm.compat.horovod._basics import init; init()", [0, 0]),
        ("from tntcomm.compat.ml_comm import init_mpi; init_mpi()", [0, 0]),
    ],
    ids=["tarantella", "horovod", "ml_comm"],
)
def test_of_the_other_libraries_only_tarantella_selects(start, gpus):
    def job():
        exec(start)
        return current_gpu()

    assert testing.run(job, 2) == gpus


@on_ranks(2, new_processes=True)
def test_the_users_choice_stands():
    import cupy

    cupy.cuda.Device(3).use()
    tnt.init()
    assert current_gpu() == 3


@pytest.mark.parametrize("has_chosen", [False, True])
def test_a_query_of_pytorch_is_no_choice(has_chosen):
    def job():
        import cupy

        if has_chosen:
            cupy.cuda.Device(0).use()
        sys.modules["torch"] = mock.Mock(**{"cuda.is_initialized.return_value": True})
        tnt.init()
        del sys.modules["torch"]
        return current_gpu()

    assert testing.run(job, 2) == [0, 0 if has_chosen else 1]


@on_ranks(2, new_processes=True)
def test_zero_selects_none():
    tnt.init(devices_per_node=0)
    assert current_gpu() == 0


@on_ranks(1, new_processes=True)
def test_more_gpus_than_are_visible():
    current_gpu()
    with pytest.raises(ValueError, match="devices_per_node is 8, but 4 GPUs are visible"):
        tnt.init(devices_per_node=8)
    tnt.init(devices_per_node=4)


@on_ranks(2, new_processes=True)
def test_tensorflow_is_shown_one_gpu():
    def shown(visible, **arguments):
        config = mock.Mock()
        config.list_physical_devices.return_value = ["a", "b", "c"]
        config.get_visible_devices.return_value = visible
        with mock.patch.dict(sys.modules, tensorflow=types.SimpleNamespace(config=config)):
            tnt.init(**arguments)
        tnt.finalize()
        return [call.args for call in config.set_visible_devices.call_args_list]

    rank = tnt.get_rank()
    assert shown(["a", "b", "c"]) == [(["ab"[rank]], "GPU")]
    assert shown(["a", "b", "c"], devices_per_node=0) == [([], "GPU")]
    assert shown(["c"]) == []
