"""Dict keys and dtypes as 64-bit words that mean the same in every process, without pickle.

An item starts with a word whose low byte is a `Tag` and whose other bytes hold a length or count.
Bytes follow padded to whole words; the items of a tuple follow one by one.
"""

import contextlib
import enum
import functools
import importlib
import itertools
import operator
import re
import struct
import sys
from typing import Any

import numpy as np

from tntcomm._native.codes import ARRAY_TAG, NONE_TAG

MAX_DEPTH = 100
MOST_ENTRIES = 2_000_000  # of all a value's containers together
_MAX_KEY_DEPTH = 50
_SIMPLE_DTYPE = re.compile(r"[<>|][biufcSUVMm]\d{1,10}(\[\d{0,10}[A-Za-z]{1,2}\])?")


@enum.unique
class Tag(enum.IntEnum):
    NONE = NONE_TAG
    STR = 1
    BYTES = 2
    INT = 3
    BOOL = 4
    FLOAT = 5
    TUPLE = 6
    ENUM = 7
    TIME = 15  # NumPy's datetime64 or timedelta64
    # The rest occur in descriptions alone.
    LIST = 8
    NAMEDTUPLE = 9
    DICT = 10
    ORDERED_DICT = 11
    ARRAY = ARRAY_TAG
    SWAPPED = 13
    REFUSED = 14
    NODE = 16
    ELEMENTS = 17


def head(tag: Tag, count: int = 0) -> bytes:
    return struct.pack("=Q", tag | count << 8)


def _sized(tag: Tag, data: bytes) -> bytes:
    return head(tag, len(data)) + data + bytes(-len(data) % 8)


def _plain(item: Any) -> Any:
    return item.item() if isinstance(item, np.generic) and item.dtype.kind not in "Mm" else item


def encode(item: Any, depth: int = 0) -> bytes:
    item = _plain(item)
    if item is None:
        return head(Tag.NONE)
    if isinstance(item, str):
        return _sized(Tag.STR, item.encode("utf-8", "surrogatepass"))
    if isinstance(item, bytes):
        return _sized(Tag.BYTES, item)
    if isinstance(item, bool):
        return head(Tag.BOOL, item)
    if isinstance(item, int):
        length = 8 * (item.bit_length() // 64 + 1)
        return _sized(Tag.INT, item.to_bytes(length, sys.byteorder, signed=True))
    if isinstance(item, float):
        return _sized(Tag.FLOAT, struct.pack("=d", item))
    if isinstance(item, tuple):
        if depth == _MAX_KEY_DEPTH:
            raise ValueError(f"has a key or a dtype nested more than {_MAX_KEY_DEPTH} levels deep")
        return head(Tag.TUPLE, len(item)) + b"".join(encode(each, depth + 1) for each in item)
    if isinstance(item, enum.Enum):
        return head(Tag.ENUM) + encode((*class_name(type(item)), item.name or str(item.value)))
    if isinstance(item, np.datetime64 | np.timedelta64):
        return head(Tag.TIME) + encode(item.dtype.str) + encode(item.view(np.int64))
    raise TypeError(
        f"has a key of type {type(item).__name__}; keys must be strings, bytes, ints, floats, "
        "NumPy times, enum members, None or tuples of those"
    )


def _key_order(key: Any) -> tuple[int, Any]:
    key = _plain(key)
    if isinstance(key, str):
        return 0, str.__str__(key)  # a subclass may compare in its own way
    if isinstance(key, int) and not isinstance(key, bool):
        return 1, int.__int__(key)
    return 2, encode(key)


def sort_keys(keys: list[Any]) -> list[Any]:
    """Sort keys of any mix of types. Strings alone, or ints alone, keep their natural order."""
    ranked = sorted(zip(map(_key_order, keys), keys, strict=True), key=operator.itemgetter(0))
    for (order, key), (next_order, next_key) in itertools.pairwise(ranked):
        if order == next_order:
            raise TypeError(
                f"has the keys {key!r} and {next_key!r}, which other ranks cannot tell apart; "
                "use plain strings or ints as keys"
            )
    return [key for _, key in ranked]


def _as_received(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_as_received, key))
    # A receiver that lacks the enum says so itself.
    return key if isinstance(key, enum.Enum) else Reader(encode(key)).item(0)


def check_arrival(key: Any) -> None:
    """Refuse a key under which a receiver would not find the entry."""
    received = _as_received(key)
    if received not in {key}:
        raise TypeError(
            f"has the key {key!r}, a {type(key).__name__} that would not equal its copy on "
            "another rank; use plain strings or ints as keys"
        )


def class_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def find_global(module: str, name: str) -> Any:
    """Look among the modules already imported: a peer's word must not run code here."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def find_class(module: str, name: str) -> Any:
    found = find_global(module, name)
    return found if isinstance(found, type) else None


class UnknownMember(str):
    """Stands for a member of an enum that this process has not defined."""

    __slots__ = ()
    __repr__ = str.__str__


def _member(module: str, class_: str, name: str) -> Any:
    cls = find_class(module, class_)
    if cls and issubclass(cls, enum.Enum):
        # A Flag has several parts, and a number for the bits that have no name.
        with contextlib.suppress(ValueError):
            members = cls.__members__
            parts = [name] if name in members else name.split("|")
            found = [members[part] if part in members else cls(int(part, 0)) for part in parts]
            return functools.reduce(operator.or_, found)
    return UnknownMember(f"{class_}.{name}")


def strings(item: Any, count: int | None = None) -> tuple[str, ...]:
    """Return an item that was read, if it is a tuple of `count` strings."""
    is_tuple = type(item) is tuple and count in (None, len(item))
    if not (is_tuple and all(type(each) is str for each in item)):
        raise ValueError(f"the description has {item!r} where names belong")
    return tuple(item)


class Reader:
    """Reads encoded items in turn. Raises ValueError where the words are not well formed."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def take(self, length: int) -> bytes:
        start = self._at
        self._at += length + -length % 8
        if self._at > len(self._data):
            raise ValueError("the description ends too soon")
        return self._data[start : start + length]

    def expect_end(self) -> None:
        if self._at < len(self._data):
            raise ValueError("the description goes on after its end")

    def word(self) -> int:
        return int.from_bytes(self.take(8), sys.byteorder)

    def head(self, depth: int) -> tuple[Tag, int]:
        if depth > 2 * MAX_DEPTH:
            raise ValueError("the description is nested too deeply")
        word = self.word()
        return Tag(word & 0xFF), word >> 8

    def item(self, depth: int) -> Any:
        return self.body(*self.head(depth), depth)

    def body(self, tag: Tag, count: int, depth: int) -> Any:
        match tag:
            case Tag.NONE:
                return None
            case Tag.STR:
                return self.take(count).decode("utf-8", "surrogatepass")
            case Tag.BYTES:
                return self.take(count)
            case Tag.INT:
                return int.from_bytes(self.take(count), sys.byteorder, signed=True)
            case Tag.BOOL:
                return bool(count)
            case Tag.FLOAT:
                return struct.unpack("=d", self.take(8))[0]
            case Tag.TUPLE:
                return tuple(self.item(depth + 1) for _ in range(count))
            case Tag.ENUM:
                return _member(*strings(self.item(depth + 1), 3))
            case Tag.TIME:
                dtype = read_dtype(self.item(depth + 1))
                if dtype.kind in "Mm":
                    return np.int64(self.item(depth + 1)).view(dtype)
        raise ValueError(f"the description has {tag.name} where a key belongs")


def spell_dtype(dtype: np.dtype[Any]) -> Any:
    """Return a dtype as strings, ints and tuples."""
    if dtype.subdtype:
        return "subarray", spell_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is not None and dtype.fields is not None:
        fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
        spelled = tuple((name, spell_dtype(type_), offset) for name, type_, offset in fields)
        return "record", spelled, dtype.itemsize
    if dtype.type.__module__.startswith("ml_dtypes"):
        return "ml_dtypes", dtype.type.__name__, dtype.isnative
    return dtype.str


def _record(fields: Any, itemsize: int) -> Any:
    return {
        "names": [name for name, _, _ in fields],
        "formats": [read_dtype(type_) for _, type_, _ in fields],
        "offsets": [offset for _, _, offset in fields],
        "itemsize": itemsize,
    }


def _ml_type(name: str) -> Any:
    found = vars(importlib.import_module("ml_dtypes")).get(name)  # slow, so only on need
    return found if isinstance(found, type) and issubclass(found, np.generic) else None


def read_dtype(spelled: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    match spelled:
        case ("subarray", base, shape):
            dtype = np.dtype((read_dtype(base), shape))
        case ("record", fields, itemsize):
            dtype = np.dtype(_record(fields, itemsize))
        case ("ml_dtypes", str() as name, native) if type_ := _ml_type(name):
            dtype = np.dtype(type_) if native else np.dtype(type_).newbyteorder()
        case str() if _SIMPLE_DTYPE.fullmatch(spelled):
            dtype = np.dtype(spelled)
        case _:
            raise ValueError(f"the description has {spelled!r} where a dtype belongs")
    return dtype
