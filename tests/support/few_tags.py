"""Jobs in which MPI has the fewest tags that its standard allows."""

from jobs import PLACEMENTS, wait_until

import tntcomm as tnt
from tntcomm._runtime import comm_factory, job, state
from tntcomm._transport import shm_segment

BLOCKS = 1169


def start_with_few_tags(path="shared"):
    """Every group of the job then lies on `path`."""
    join, host_of = job._join, PLACEMENTS.get(path, lambda rank: 0)
    job._join = lambda *arguments: join(*arguments)._replace(largest_tag=32_767)
    comm_factory.host_label = lambda member: host_of(member.rank)
    if path == "mpi":
        shm_segment.FILE_MAKERS = ()
    tnt.init()


def _count_free_blocks():
    control = state.current()._control
    blocks = list(iter(lambda: control.lease(1), 0))
    for block in blocks:
        control.give_back(block)
    return len(blocks)


def await_drained(open_groups=0, retired=0):
    """Collective. Wait until every block is free, but for the world's and those given."""
    free = BLOCKS - 1 - open_groups - retired
    wait_until(lambda: tnt.allreduce(_count_free_blocks() == free, "and"))
