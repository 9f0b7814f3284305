"""Reads a description: what one rank passed to a collective. `nest.pyx` writes it.

The first word is the call: a byte each for collective, op, algorithm and compression, then the
root. The value's nodes follow in pre-order, each headed as in `literals.py`:

    NONE, STR, BYTES    as literals
    LIST, TUPLE         the children
    NAMEDTUPLE          the field names, the class's name, the children
    NODE                the class's last name, the static data and the steps to the children; then
                        the class's whole name, the node's maker, and the children
    DICT                each key and its child, by sorted key
    ORDERED_DICT        the same, then the keys in the order they were inserted
    ARRAY               the head holds a byte each for type, rank, axis and kind, and a bit each for
                        being on a GPU and in Fortran order; then a word for each dimension, and
                        the dtype if its type is opaque
    SWAPPED             a dtype in another byte order, then the ARRAY that has it
    ELEMENTS            the maker and the name of an array's `Elements`, then the ARRAY of its data
    REFUSED             the error that this rank raised instead of passing a value

Descriptions travel only within a job and are never stored.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tntcomm._arrays.kinds import ARRAY, NUMBER, REGISTERED, SCALAR
from tntcomm._arrays.literals import Reader, Tag, read_dtype, strings
from tntcomm._names import ALGORITHMS, CALLS, COMPRESSIONS, OPS
from tntcomm._native.codes import TYPE_NAMES


class Array(NamedTuple):
    dtype: np.dtype[Any]  # as it travels, in native byte order
    shape: tuple[int, ...]
    axis: int
    kind: int
    own_dtype: np.dtype[Any]
    on_gpu: bool
    is_fortran: bool
    elements: tuple[int, str | None] | None = None  # their maker and name


class Container(NamedTuple):
    tag: Tag
    keys: tuple[Any, ...]  # a dict's sorted keys, a namedtuple's fields, or a NODE's steps
    children: list["Node"]
    detail: Any = None  # an ORDERED_DICT's keys, a namedtuple's class name, or a `NodeDetail`


class NodeDetail(NamedTuple):
    title: str
    static: Any
    class_name: tuple[str, ...]
    maker: int


class Refusal(NamedTuple):
    reason: str


Node = Array | Container | Refusal | str | bytes | None


class Description(NamedTuple):
    collective: str
    op: str
    algorithm: str
    compression: str | None
    root: int
    value: Node


def _dtype(reader: Reader, code: int, depth: int) -> np.dtype[Any]:
    if code >= len(TYPE_NAMES):
        return read_dtype(reader.item(depth))
    name = TYPE_NAMES[code]
    return read_dtype(("ml_dtypes", name, True)) if name == "bfloat16" else np.dtype(name)


def _array(reader: Reader, fields: int, depth: int) -> Array:
    code, ndim, axis, kind, marks = fields.to_bytes(7, "little")[:5]
    shape = tuple(reader.word() for _ in range(ndim))
    dtype = _dtype(reader, code, depth)
    if kind not in (ARRAY, SCALAR, NUMBER, *REGISTERED):
        raise ValueError(f"the description has a leaf of the unknown kind {kind}")
    return Array(dtype, shape, axis, kind, dtype, bool(marks & 1), bool(marks & 2))


def _node(reader: Reader, depth: int) -> Node:
    tag, count = reader.head(depth)
    match tag:
        case Tag.ARRAY:
            return _array(reader, count, depth)
        case Tag.SWAPPED:
            own_dtype, array = read_dtype(reader.item(depth)), _node(reader, depth + 1)
            if not isinstance(array, Array) or array.dtype != own_dtype.newbyteorder("="):
                raise ValueError("the description gives a byte order to the wrong dtype")
            return array._replace(own_dtype=own_dtype)
        case Tag.ELEMENTS:
            (maker, name), array = reader.item(depth), _node(reader, depth + 1)
            if not isinstance(array, Array) or maker not in REGISTERED:
                raise ValueError("the description gives elements to no array of a known kind")
            return array._replace(elements=(maker, name))
        case Tag.LIST | Tag.TUPLE:
            return Container(tag, (), [_node(reader, depth + 1) for _ in range(count)])
        case Tag.NAMEDTUPLE:
            fields, name = strings(reader.item(depth), count), strings(reader.item(depth), 2)
            return Container(tag, fields, [_node(reader, depth + 1) for _ in range(count)], name)
        case Tag.NODE:
            (title,), static = strings(reader.item(depth), 1), reader.item(depth)
            steps, name = strings(reader.item(depth), count), strings(reader.item(depth), 2)
            detail = NodeDetail(title, static, name, reader.item(depth))
            return Container(tag, steps, [_node(reader, depth + 1) for _ in range(count)], detail)
        case Tag.DICT | Tag.ORDERED_DICT:
            entries = [(reader.item(depth), _node(reader, depth + 1)) for _ in range(count)]
            keys = tuple(key for key, _ in entries)
            order = keys if tag == Tag.DICT else tuple(reader.item(depth) for _ in keys)
            if collections.Counter(map(repr, order)) != collections.Counter(map(repr, keys)):
                raise ValueError("the description orders other keys than its dict has")
            return Container(Tag.DICT, keys, [child for _, child in entries], order)
        case Tag.REFUSED:
            return Refusal(str(reader.item(depth)))
        case Tag.INT | Tag.BOOL | Tag.FLOAT | Tag.ENUM | Tag.TIME:
            raise ValueError(f"the description has {tag.name} where a value belongs")
    text: str | bytes | None = reader.body(tag, count, depth)
    return text


def read_call(call: int, value: Node = None) -> Description:
    collective, op, algorithm, compression = call.to_bytes(8, "little")[:4]
    return Description(
        CALLS[collective],
        OPS[op],
        ALGORITHMS[algorithm],
        COMPRESSIONS[compression],
        call >> 32,
        value,
    )


def read(data: bytes) -> Description:
    """Raise ValueError, and nothing else, for data that is not well formed."""
    reader = Reader(data)
    try:
        description = read_call(reader.word(), _node(reader, 0))
    except (TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"the description is not well formed: {error}") from error
    reader.expect_end()
    return description


def step_to(container: Container, index: int) -> str:
    if container.tag == Tag.NODE:
        return str(container.keys[index])
    if container.tag == Tag.NAMEDTUPLE:
        return f".{container.keys[index]}"
    return f"[{container.keys[index]!r}]" if container.tag == Tag.DICT else f"[{index}]"


def walk(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Yield every node with its path, in pre-order."""
    yield path, node
    if isinstance(node, Container):
        for index, child in enumerate(node.children):
            yield from walk(child, path + step_to(node, index))


def texts(node: Node) -> list[str | bytes]:
    return [text for _, text in walk(node) if isinstance(text, str | bytes)]
