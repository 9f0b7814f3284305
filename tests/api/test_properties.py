import numpy as np
import pytest
import shared_jobs
import values
from hypothesis import strategies as st
from jobs import PATHS
from properties import (
    EXAMPLES,
    FURTHER_PROPERTIES,
    check_property,
    check_together,
    examples_for_job,
    routes,
)

import tntcomm as tnt
from tntcomm import testing


def cases():
    exhaustive = {"marks": pytest.mark.exhaustive}
    for ranks in (1, 2, 3, 4, 7):
        marks = {"marks": pytest.mark.slow} if ranks == 7 else {}
        yield pytest.param(["allreduce"], ranks, id=f"allreduce-{ranks}", **marks)
        marks = exhaustive if ranks in (2, 7) else {}
        yield pytest.param(["broadcast", "allgather"], ranks, id=f"moving-{ranks}", **marks)
        marks = exhaustive if ranks in (2, 4, 7) else {}
        yield pytest.param(list(FURTHER_PROPERTIES), ranks, id=f"further-{ranks}", **marks)


@pytest.mark.parametrize(("names", "ranks"), list(cases()))
def test_result_is_numpys(names, ranks):
    def search():
        for name in names:
            check_property(name, values.Holder(), examples_for_job())

    shared_jobs.run(search, ranks, timeout=max(2 * EXAMPLES, 60) * len(names))


def test_a_failure_on_one_rank_shrinks_and_is_reported():
    def wrong_on_rank_1(group, algorithm, length):
        total = tnt.allreduce(np.ones(length), group=group, algorithm=algorithm)
        assert group.rank != 1 or total.size < 17
        return b""

    def search():
        strategies = {"route": routes("allreduce", PATHS), "length": st.integers(0, 1000)}
        check_together(wrong_on_rank_1, st.fixed_dictionaries(strategies))

    with pytest.raises(RuntimeError, match=r"(?s)failed on \[1\].*'length': 17\b"):
        testing.run(search, 3)
