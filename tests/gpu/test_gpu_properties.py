"""The host's property tests, with leaves on a GPU."""

import properties
import pytest
from gpu_jobs import TRANSPORTS, case, run_on_gpus
from gpu_values import OnGpu, check_properties

import tntcomm as tnt


def check_on_gpu(transport):
    check_properties(OnGpu())
    if transport == "nccl":
        tnt.barrier(algorithm="nccl")  # or it was not NCCL that has been tested


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [
        case("nccl", 1),
        *(case(name, 2) for name in TRANSPORTS),
        *(case(name, 3, marks=[pytest.mark.slow]) for name in TRANSPORTS),
    ],
)
def test_result_is_numpys(transport, ranks):
    timeout = max(2 * properties.EXAMPLES, 120)
    run_on_gpus(lambda _: check_on_gpu(transport), ranks, transport, timeout)
