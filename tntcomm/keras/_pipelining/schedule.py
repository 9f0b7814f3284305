"""One forward, one backward: the order in which a partition works on a step's micro-batches.

    partition 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
    partition 1   .. F0 F1 .. B0 F2 B1 F3 B2 .. B3
    partition 2   .. .. F0 B0 F1 B1 F2 B2 F3 B3

Partition p of P holds the activations of at most P - p micro-batches. With M of them, and equal
partitions, each works for M / (M + P - 1) of the step.
"""

import enum
from typing import NamedTuple


class Work(enum.Enum):
    FORWARD = "receives inputs, computes, and starts to send its outputs"
    BACKWARD = "receives its outputs' gradients, computes, and starts to send its inputs'"
    FINISH_FORWARD = "waits until those outputs have been received"
    FINISH_BACKWARD = "waits until those gradients have been received"


class Action(NamedTuple):
    work: Work
    micro_batch: int


def training(
    partition: int, partitions: int, micro_batches: int, *, forward_first: bool = False
) -> list[Action]:
    """A loss that needs the whole batch needs all forward passes first."""
    lead = micro_batches - 1 if forward_first else partitions - 1 - partition
    actions = []
    for turn in range(micro_batches + lead):
        if turn < micro_batches:
            actions.append(Action(Work.FORWARD, turn))
        if turn >= lead:
            actions += [Action(work, turn - lead) for work in (Work.BACKWARD, Work.FINISH_FORWARD)]
    return actions + [Action(Work.FINISH_BACKWARD, index) for index in range(micro_batches)]


def inference(micro_batches: int) -> list[Action]:
    works = (Work.FORWARD, Work.FINISH_FORWARD)
    return [Action(work, index) for work in works for index in range(micro_batches)]
