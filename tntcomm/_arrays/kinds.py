"""The kinds of leaf. Ranks need not agree on kinds; each result has its input's.

The core itself knows NumPy's and Python's. Any other library registers a `Kind`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tntcomm._names import Call

ARRAY, SCALAR, NUMBER, TEXT = _BUILT_IN = range(4)  # a SCALAR is NumPy's, and a NUMBER Python's
# A node's maker is one of these, or else the code of the library's `Kind`.
NO_MAKER, DATACLASS, STAYS = -1, -2, -3


class Tracing(enum.IntEnum):
    EAGER = 0
    RECORDED = 1  # for a gradient
    SYMBOLIC = 2  # has no data yet
    SHAPELESS = 3  # nor a known shape


class View(NamedTuple):
    data: Any  # a NumPy or CuPy array on the value's memory; it may hold `dtype` as integers
    dtype: np.dtype[Any]
    is_mutable: bool = False  # so that in `out` it is filled
    is_variable: bool = False  # so that in `out` it is assigned
    tracing: Tracing = Tracing.EAGER


class Elements(NamedTuple):
    """Of an array whose elements are no numbers, such as random keys. Each travels as a few."""

    title: str
    ndim: int  # how many of the last dimensions of its data make up one element
    maker: int  # the code of the `Kind` that can turn the data back
    name: str | None  # what the maker needs for that; None if it cannot


class Node(NamedTuple):
    """A container that is no dict, list or tuple, taken apart; see `nodes.py`."""

    steps: tuple[str, ...]  # to each child, such as ".bias"
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]  # returns a new one with other children
    maker: int  # who can build one from its description
    static: Any = None  # a literal that the ranks must agree on
    # If leaves that are no arrays may stay anywhere below it, this returns the `static` of one.
    spell_staying: Callable[[Any], str] | None = None


class Ended(NamedTuple):
    """A call on leaves that are recorded for a gradient."""

    results: list[Any]
    axes: list[int]  # on which each leaf was gathered; -1 if it was flattened
    counts: Any  # what an alltoall returned
    serials: tuple[int, int] | None  # of a sendrecv's two messages, which its peers know too


class Kind:
    """One library's arrays. It finds the library in `sys.modules`, and never imports it.

    A TypeError's message reads on from the leaf's name. A subclass overrides what it needs.
    """

    code: int  # in a description; `register` sets it
    title: str
    packages: tuple[str, ...] = ()  # the first is the library's module
    may_export_copy = False
    may_be_donated = False  # so a call on a GPU must not hold it after returning
    receives_on_gpu = True  # a leaf that its sender had there
    wraps_shared_memory = False  # so `empty_like` and `share` return its arrays, and not NumPy's
    traced_scope = ""  # what it calls its traced functions, if it has a tracer

    def matches(self, value: Any) -> bool:
        raise NotImplementedError

    def unwrap(self, value: Any) -> Any:
        """Turn the library's own subclass of a NumPy array or of a number into its array."""
        return value

    def view(self, value: Any) -> View:
        raise NotImplementedError

    def elements_of(self, value: Any) -> Elements | None:
        """Return None for an array of numbers."""
        return None

    def shortcut(self, value: Any) -> Any:
        """Return the `Shortcut` for values of this one's very class, or None."""

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        """Turn a NumPy or CuPy array into one like `like`, which is None if the rank had none."""
        raise NotImplementedError

    def receive(self, data: Any, dtype: np.dtype[Any]) -> Any:
        """As `wrap`, on a rank that had no value."""
        return self.wrap(data, dtype, None)

    def receive_elements(self, data: Any, name: str | None) -> Any:
        """As `receive`, for an array that had `Elements` of that name."""
        raise NotImplementedError

    def follow_cupy(self, data: Any, dtype: np.dtype[Any], like: Any) -> None:
        """Make the library's stream wait for CuPy's, which writes `data`."""

    def check_stream(self, value: Any) -> None:
        """Raise ValueError if its current stream, which is not CuPy's, is being captured."""

    def prepare_to_fill(self, value: Any, dtype: np.dtype[Any]) -> tuple[int, Any]:
        """Return 0 and None; or the flags of a lazy view, and a plain array on its memory."""
        return 0, None

    def mark_changed(self, value: Any) -> None:
        """The engine has written to its memory."""

    def undo_flags(self, value: Any) -> None:
        """Give a lazy view the values that were written to its memory."""

    def backing(self, value: Any) -> Any:
        """Return one object for all that stand for the same variable."""
        return value

    def take_apart(self, value: Any) -> Node | None:
        """Return None unless the value's class is registered with the library as a container."""
        return None

    def make_node(self, cls: type, static: Any, children: list[Any]) -> Any:
        """Return a container of that class, or None if the library does not know it."""

    def is_tracing(self) -> bool:
        """Whether this thread is building a graph, of which even a call on constants is a part."""
        return False

    def trace_probe(self) -> tuple[Any, str, Any]:
        """Return a cheap first test for `is_tracing`. Raise ImportError while the library loads.

        It is an object, the name of its attribute, and that attribute's value in a thread that is
        outside of all the library's transforms.
        """
        raise NotImplementedError

    def forget_traces(self) -> None:
        """The job has ended, so its graphs must not serve the next one."""

    def cannot_trace(self, call: str) -> TypeError:
        return TypeError(f"{call} cannot be used inside {self.traced_scope}")

    def recorder(
        self, call: Call, communicator: Any, inputs: dict[int, Any], has_out: bool
    ) -> Callable[[Ended], None]:
        """For recorded leaves, by position, that no op carries. A collective has yet to start.

        Return a function that gives its results their gradient, or makes it an error to ask for it.
        """
        raise NotImplementedError

    def trace(self, call: Call, x: Any, splits: Any, is_blocking: bool) -> Any:
        """Run the call as the library's own op."""
        raise NotImplementedError

    def can_trace(self, collective: str, is_symbolic: bool) -> bool:
        """Return whether it has an op for that. Raise TypeError if it needs one and has none."""
        return False

    def gpu_selector(self) -> Callable[..., None] | None:
        """Return `select(module, choose, hides_all)`, for `init` to call once the library loads.

        `choose` takes the number of visible GPUs, and returns this rank's index or None.
        """
        return None


REGISTERED: dict[int, Kind] = {}  # by code, in the order they are tried
TRACERS: list[tuple[str, Kind]] = []  # each with its module's name
PACKAGES = ["tntcomm", "contextlib"]  # their code is not the user's
# Each returns what to pass in place of a value that is not one dense array, or None.
ADVISERS: list[Callable[[Any], str | None]] = []


def register(kind: Kind) -> None:
    """Every rank must register the same kinds in the same order."""
    kind.code = len(_BUILT_IN) + len(REGISTERED)
    REGISTERED[kind.code] = kind
    if kind.traced_scope:
        TRACERS.append((kind.packages[0], kind))
        PACKAGES.extend(kind.packages)


def unwrap(value: Any) -> Any:
    for kind in REGISTERED.values():
        value = kind.unwrap(value)
    return value


def kind_of(value: Any) -> Kind | None:
    for kind in REGISTERED.values():
        if kind.matches(value):
            return kind
    return None


def remedy_for(value: Any) -> str | None:
    return next(filter(None, (advise(value) for advise in ADVISERS)), None)


def not_a_leaf(value: Any) -> TypeError:
    if remedy := remedy_for(value):
        return TypeError(f"is a {type(value).__name__}, which is not a dense array; {remedy}")
    *titles, last = (kind.title for kind in REGISTERED.values())
    return TypeError(
        f"is a {type(value).__name__}; a leaf must be a Python number, or an array of NumPy, "
        f"{', '.join(titles)} or {last}, nested in dicts, lists, tuples and dataclasses"
    )
