"""Puts a failed collective into words: what happened, on which ranks, and what to do."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import ne
from typing import NamedTuple

from tntcomm._arrays import description
from tntcomm._arrays.description import Array, Container, Description, Node
from tntcomm._arrays.kinds import STAYS
from tntcomm._arrays.literals import Tag
from tntcomm._diagnostics.location import innermost_line
from tntcomm._names import DERIVED, having, public_name
from tntcomm._native.codes import FLATTENED, NO_AXIS, TRAITS

_MOST_KEYS_SHOWN = 5


class Report(NamedTuple):
    """What some ranks passed to a collective, and where they called it."""

    description: bytes
    name: str | None
    location: str
    ranks: list[int]


def format_ranks(ranks: Iterable[int]) -> str:
    """Return, for example, "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = []
    for _, numbered in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in numbered]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(runs)}"


def name_group(ranks: Iterable[int]) -> str:
    return f"the group of {format_ranks(ranks)}"


def source_line() -> str:
    """Return, for example, " at train.py:12": where this thread is in the user's own code."""
    return f" at {found}" if (found := innermost_line()) else ""


def _format_locations(locations: Iterable[str]) -> dict[str, str]:
    """Give each its innermost line. If another has that too, add the first in which they differ."""
    stacks = {location: location.split("\n") for location in locations}
    formatted = {}
    for location, stack in stacks.items():
        depths = {
            next((i for i, pair in enumerate(zip(stack, other, strict=False)) if ne(*pair)), 0)
            for other in stacks.values()
        }
        formatted[location] = ", called from ".join(stack[i] for i in sorted(depths))
    return formatted


def format_callers(locations: Mapping[int, str]) -> str:
    """Return a sentence to append that gives each rank's file and line."""
    ranks_by_location: dict[str, list[int]] = {}
    formatted = _format_locations(locations.values())
    for rank, found in locations.items():
        ranks_by_location.setdefault(formatted[found], []).append(rank)
    named = [f"{at} on {format_ranks(ranks)}" for at, ranks in ranks_by_location.items() if at]
    return f" Called at {'; '.join(named)}." if named else ""


def _has(call: Description, trait: str) -> bool:
    return TRAITS[DERIVED.get(call.collective, call.collective)][trait]


def format_call(call: Description, name: str | None = None) -> str:
    arguments = [call.op] if call.collective in having("reduces") else []
    if _has(call, "from_root") or _has(call, "to_root"):
        arguments.append(f"root={call.root}")
    if call.collective == "exclusive_scan":
        arguments.append("exclusive=True")
    if call.algorithm != "auto":
        arguments.append(f"algorithm={call.algorithm!r}")
    if call.compression:
        arguments.append(f"compression={call.compression!r}")
    if name is not None:
        arguments.append(f"name={name!r}")
    return f"{public_name(call.collective)}({', '.join(arguments)})"


def format_deadline(timeout: float) -> str:
    return f"It fails after {timeout:g} s." if timeout else "It has no timeout."


def _essence(node: Node) -> Hashable:
    """Return what ranks must agree on about the node itself."""
    if isinstance(node, Array):
        fixed = [length for axis, length in enumerate(node.shape) if axis != node.axis]
        return node.dtype.str, str(node.dtype), node.axis, node.axis == FLATTENED or tuple(fixed)
    if isinstance(node, Container):
        compared = node.detail[:2] if node.tag == Tag.NODE else None
        return node.tag, repr((node.keys, compared)), len(node.children)
    return type(node).__name__


def _whole_essence(node: Node) -> Hashable:
    """In a scatter, the ranks must also agree on the length of the axis."""
    return _essence(node), node.shape if isinstance(node, Array) else None


def _format_dict(node: Container, others: Sequence[Node]) -> str:
    key_sets = [
        dict.fromkeys(map(repr, other.keys))
        for other in others
        if isinstance(other, Container) and other.tag == Tag.DICT
    ]
    own = dict.fromkeys(map(repr, node.keys))
    extra = [key for key in own if not all(key in keys for keys in key_sets)]
    lacking = list({key: None for keys in key_sets for key in keys if key not in own})
    remarks = [
        f"{word} {', '.join(keys[:_MOST_KEYS_SHOWN])}{', ...' * (len(keys) > _MOST_KEYS_SHOWN)}"
        for word, keys in (("with", extra), ("without", lacking))
        if keys
    ]
    return f"a dict {' and '.join(remarks) or f'of {len(own)}'}"


def _format_node(node: Node, others: Sequence[Node]) -> str:
    if isinstance(node, Array):
        joined = {NO_AXIS: "", FLATTENED: ", flattened"}.get(node.axis, f", on axis {node.axis}")
        return f"{node.dtype}[{', '.join(map(str, node.shape))}]{joined}"
    if not isinstance(node, Container):
        return "None" if node is None else f"a {type(node).__name__}"
    if node.tag == Tag.DICT:
        return _format_dict(node, others)
    if node.tag == Tag.NAMEDTUPLE:
        return f"a namedtuple of {', '.join(node.keys)}"
    if node.tag == Tag.NODE and node.detail.maker == STAYS:
        return str(node.detail.static)
    if node.tag == Tag.NODE:
        children = ", ".join(step.removeprefix(".") for step in node.keys) or "nothing"
        static = "" if node.detail.static in (None, ()) else f" and static {node.detail.static!r}"
        return f"a {node.detail.title} of {children}{static}"
    return f"a {node.tag.name.lower()} of {len(node.children)}"


def _first_difference(
    values: Sequence[Node], same: Callable[[Node], Hashable] = _essence
) -> tuple[str, list[str]] | None:
    """Return the path at which the values first differ, and what each has there."""
    for entries in zip(*map(description.walk, values), strict=False):
        nodes = [node for _, node in entries]
        if len(set(map(same, nodes))) > 1:
            return entries[0][0], [_format_node(node, nodes) for node in nodes]
    return None


def _value_remarks(calls: Sequence[Description], spelled: Sequence[str]) -> list[str]:
    made = [i for i, call in enumerate(calls) if not isinstance(call.value, description.Refusal)]
    compared = [i for i in made if calls[i].collective == calls[made[0]].collective]
    # Receivers may pass None. It counts only where nothing else differs, as it must then be the
    # root's.
    with_values = [
        i for i in compared if not _has(calls[i], "from_root") or calls[i].value is not None
    ]
    same = _whole_essence if made and _has(calls[made[0]], "from_root") else _essence
    difference = _first_difference([calls[i].value for i in with_values], same)
    if difference or len(made) < len(calls) or len(set(spelled)) > 1:
        compared = with_values
    else:
        difference = _first_difference([call.value for call in calls])
    if difference is None:
        return [""] * len(calls)
    path, named = difference
    remarks = dict(zip(compared, named, strict=True))
    return [
        f", {path or 'x'} is {remarks[index]}" if index in remarks else ""
        for index in range(len(calls))
    ]


def mismatch(place: str, reports: Sequence[Report]) -> str:
    calls = [description.read(report.description) for report in reports]
    spelled = [format_call(call, report.name) for call, report in zip(calls, reports, strict=True)]
    remarks = _value_remarks(calls, spelled)
    locations = _format_locations(report.location for report in reports)
    ranks_by_line: dict[str, list[int]] = {}
    for call, text, remark, report in zip(calls, spelled, remarks, reports, strict=True):
        if isinstance(call.value, description.Refusal):
            line = f"{public_name(call.collective)} raised {call.value.reason}"
        else:
            line = text + remark
        line += f", at {locations[report.location]}" if report.location else ""
        ranks_by_line.setdefault(line, []).extend(report.ranks)
    labels = {line: format_ranks(ranks) + ":" for line, ranks in ranks_by_line.items()}
    width = max(map(len, labels.values()))
    return "\n".join(
        [
            f"ranks disagree at {place}",
            *(f"  {label:{width}} {line}" for line, label in labels.items()),
            "Every rank must make the same call, with the same structure, shapes and dtypes. "
            "No output was touched.",
        ]
    )


def _other_form(given: bytes, expected: bytes) -> tuple[str, list[str]]:
    difference = _first_difference([description.read(each).value for each in (given, expected)])
    return difference or ("", ["of another form", "not"])


def different_form(given: bytes, expected: bytes) -> str:
    """Say how the value `x` differs from the example that its plan was built from."""
    path, (has, needed) = _other_form(given, expected)
    return f"x{path} is {has}, but in the plan's example it is {needed}"


def different_message(out: bytes, sent: bytes, source: int) -> str:
    path, (has, needed) = _other_form(out, sent)
    return (
        f"out{path} is {has}, but in the message from rank {source} it is {needed}. "
        "The message stays for the next receive."
    )


def different_bits(place: str, leaf: str, digests: Sequence[int], more_leaves: int) -> str:
    ranks_by_digest: dict[int, list[int]] = {}
    for rank, digest in enumerate(digests):
        ranks_by_digest.setdefault(digest, []).append(rank)
    first, *others = map(format_ranks, ranks_by_digest.values())
    shown = [f"another on {ranks}" for ranks in others[:_MOST_KEYS_SHOWN]]
    if len(others) > len(shown):
        shown.append(f"and {len(others) - len(shown)} more")
    further = {0: "", 1: " So does 1 later leaf."}.get(
        more_leaves, f" So do {more_leaves:,} later leaves."
    )
    return (
        f"{leaf} differs between the ranks at {place}: it has one value on {first}, "
        f"{', '.join(shown)}.{further}"
    )


def overflow(leaf: str, op: str, place: str) -> str:
    return (
        f"the {'sum' if op == 'sum' else 'product'} of {leaf} does not fit in int64, as which a "
        f"Python int travels, at {place}. No output was touched. Pass a float, or combine the ints "
        "that allgather_object returns."
    )


def uneven_under_xla(place: str) -> str:
    return (
        f"the ranks' lengths differ at {place}. Under XLA an allgather or alltoall needs them "
        "equal; pad them, or make the call outside. In TensorFlow that holds for sparse gradients "
        "too; there you can pass jit_compile=False."
    )


def different_structure(out: bytes, value: bytes) -> str:
    difference = _first_difference(
        [description.read(each).value for each in (out, value)],
        same=lambda node: "leaf" if isinstance(node, Array) else _essence(node),
    )
    path, (has, needed) = difference or ("", ["of another structure", "not"])
    return f"out{path} is {has}, but x{path} is {needed}"
