"""Seeded calls on tensors, and the same calls as one function of all ranks' inputs."""

import math
import os
from typing import NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st

import tntcomm as tnt

REDUCERS = {"sum": torch.sum, "mean": torch.mean, "prod": torch.prod}
REDUCERS |= {"min": torch.amin, "max": torch.amax}
KINDS = "allreduce", "reduce_scatter", "scan", "exclusive", "broadcast", "allgather", "alltoall"


class Case(NamedTuple):
    kind: str
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    number: int  # a root, an axis or a shift
    is_uneven: bool
    seed: int

    @property
    def axis(self):
        return [*range(-len(self.shape), len(self.shape)), None][
            self.number % (2 * len(self.shape) + 1)
        ]

    def splits(self, rank, size):
        return [(rank + 2 * peer + self.seed) % 3 for peer in range(size)]

    def input_of(self, rank, size, salt=0):
        """Small whole numbers, so that there are ties and zeros."""
        shape = list(self.shape)
        if self.is_uneven and self.kind == "alltoall":
            shape[0] = sum(self.splits(rank, size))
        elif self.is_uneven and self.kind in ("allgather", "sendrecv") and shape:
            shape[self.axis or 0] += rank
        return self.like(shape, rank, salt)

    def like(self, shape, rank, salt):
        random = torch.Generator().manual_seed(self.seed * 64 + rank * 8 + salt)
        x = torch.randint(-1, 3, (2, *shape), generator=random)
        return (x[0] + 1j * x[1] if self.dtype.is_complex else x[0]).to(self.dtype)

    def call(self, x, rank, size):
        """`x` may be nested."""
        if self.kind in ("allreduce", "reduce_scatter"):
            call = tnt.allreduce if self.kind == "allreduce" else tnt.reduce_scatter
            return call(x, self.op)
        if self.kind in ("scan", "exclusive"):
            return tnt.scan(x, self.op, exclusive=self.kind == "exclusive")
        if self.kind == "broadcast":
            return tnt.broadcast(x, self.number % size)
        if self.kind == "allgather":
            return tnt.allgather(x, self.axis)
        if self.kind == "alltoall":
            return tnt.alltoall(x, self.splits(rank, size) if self.is_uneven else None)[0]
        return tnt.sendrecv(x, (rank + self.number) % size, (rank - self.number) % size)

    def serial(self, xs, rank):
        size = len(xs)
        if self.kind in ("broadcast", "sendrecv"):
            return 1 * xs[(self.number if self.kind == "broadcast" else rank - self.number) % size]
        if self.kind == "allgather":
            is_flat = self.axis is None or not self.shape
            return torch.cat([x.flatten() for x in xs] if is_flat else xs, self.axis or 0)
        if self.kind == "alltoall" and self.is_uneven:
            return torch.cat([x.split(self.splits(i, size))[rank] for i, x in enumerate(xs)])
        if self.kind == "alltoall":
            return torch.cat([x.tensor_split(size)[rank] for x in xs])
        count = {"scan": rank + 1, "exclusive": rank}.get(self.kind, size)
        if not count:
            return 0 * xs[0] + {"sum": 0, "prod": 1, "min": math.inf, "max": -math.inf}[self.op]
        # PyTorch's own product takes another way where there is a zero.
        total = math.prod(xs[:count]) if self.op == "prod" else None
        total = REDUCERS[self.op](torch.stack(xs[:count]), 0) if total is None else total
        return total.tensor_split(size)[rank] if self.kind == "reduce_scatter" else total


def _is_sound(case):
    cuts = case.kind in ("reduce_scatter", "alltoall")
    return not (
        (cuts and not case.shape)
        or (case.kind == "exclusive" and case.op == "mean")
        or (case.dtype.is_complex and case.op in ("min", "max"))
    )


def draw_cases(kind, count=None):
    """Collective. They run afterwards, as hypothesis would repeat a failed one on one rank."""
    cases = []

    @hypothesis.seed(tnt.get_size())
    @hypothesis.settings(
        max_examples=count or int(os.environ.get("EXAMPLES", "100")),
        deadline=None,
        database=None,
        phases=["generate"],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        st.builds(
            Case,
            kind=st.just(kind),
            op=st.sampled_from(list(REDUCERS)),
            dtype=st.sampled_from([torch.float64, torch.float32, torch.complex128]),
            shape=st.lists(st.sampled_from([3, 1, 2, 0, 5]), max_size=3).map(tuple),
            number=st.integers(0, 6),
            is_uneven=st.booleans(),
            seed=st.integers(0, 1000),
        ).filter(_is_sound)
    )
    def draw(case):
        cases.append(case)

    draw()
    return tnt.broadcast_object(cases)


def loss_of(case, result, rank):
    """It is not linear, so that it has a second derivative."""
    finite = torch.where(result.isfinite(), result, 0)
    return (case.like(result.shape, rank, 1) * finite * (finite + 1)).real.sum()


def expected(case, rank, size):
    """Return this rank's result and gradient, and all ranks' inputs and gradients."""
    xs = [case.input_of(each, size).requires_grad_() for each in range(size)]
    total = sum(loss_of(case, case.serial(xs, each), each) for each in range(size))
    total = total + sum(0 * (x * x).real.sum() for x in xs)
    gradients = torch.autograd.grad(total, xs, create_graph=True)
    return case.serial(xs, rank), gradients[rank], xs, gradients


def for_each_case(check, count=None):
    for kind in (*KINDS, "sendrecv"):
        for case in draw_cases(kind, count):
            try:
                check(case, tnt.get_rank(), tnt.get_size())
            except Exception as error:
                error.add_note(str(case))
                raise
