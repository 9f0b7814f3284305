"""Takes a nested value apart, describing it on the way, and puts results back in its shape."""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Copy, PyDict_Keys, PyDict_Values
from cpython.list cimport PyList_GET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT64_MIN, uintptr_t

from tntcomm._arrays.leaf cimport NO_GPU, TEXT, as_leaf, by_shortcut, current_stream
from tntcomm._arrays.shortcut cimport shortcut_for

import numpy as np

from tntcomm._arrays import attributes, containers, gpu, kinds, literals, nodes
from tntcomm._arrays.literals import Tag

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

cnp.import_array()

cdef uint64_t STR = Tag.STR, BYTES = Tag.BYTES, INT = Tag.INT
cdef uint64_t TUPLE = Tag.TUPLE, LIST = Tag.LIST, NAMEDTUPLE = Tag.NAMEDTUPLE, DICT = Tag.DICT
cdef uint64_t ORDERED_DICT = Tag.ORDERED_DICT, SWAPPED = Tag.SWAPPED, NODE = Tag.NODE
cdef uint64_t ELEMENTS = Tag.ELEMENTS
cdef tuple NUMERIC_LEAVES = (float, int, np.generic, np.ndarray, complex)
cdef tuple TEXT_LEAVES = (str, bytes)
cdef int MAX_DEPTH = literals.MAX_DEPTH
cdef Py_ssize_t MOST_ENTRIES = literals.MOST_ENTRIES

# A training loop passes the same keys at every step, and sorting them is a tenth of the call.
cdef list last_keys = [], last_sorted_keys = []
cdef cnp.ndarray last_places  # where each of the sorted keys lies among the others
cdef enum:
    FEWEST_REMEMBERED_KEYS = 32
    MOST_REMEMBERED_KEYS = 1_000_000


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Branch:
    cdef object container
    cdef uint64_t tag
    cdef list keys  # of a dict, sorted
    cdef object node  # of a NODE
    cdef list children

    cdef str step_to(self, Py_ssize_t index):
        if self.tag == NODE:
            return self.node.steps[index]
        if self.tag == NAMEDTUPLE:
            return f".{self.container._fields[index]}"
        return f"[{self.keys[index]!r}]" if self.tag == DICT else f"[{index}]"


class _Fault(Exception):
    """Carries an error out of the walk, and collects the way to it: (container, step) pairs."""

    def __init__(self, error):
        self.error = error
        self.way = []

    def named(self, name):
        seen = set()
        for container, step in reversed(self.way):
            if id(container) in seen:
                return ValueError(f"{name} is a {type(container).__name__} that contains itself")
            seen.add(id(container))
            name += step
        return type(self.error)(f"{name} {self.error}")


cdef bint _poses_as_dict(object value) except -1:
    """A tf.Module wraps the dicts among its attributes in proxies."""
    return not isinstance(value, (float, int)) and value.__class__ is dict


cdef bint _are_identical(list keys, list others) noexcept:
    cdef Py_ssize_t index
    if len(keys) != len(others):
        return False
    for index in range(len(keys)):
        if PyList_GET_ITEM(keys, index) != PyList_GET_ITEM(others, index):
            return False
    return True


cdef list _sorted_keys(object mapping):
    """The caller must not change the list."""
    global last_keys, last_sorted_keys, last_places
    cdef list keys = PyDict_Keys(mapping) if type(mapping) is dict else list(mapping)
    if keys and _are_identical(keys, last_keys):
        return last_sorted_keys
    cdef object first = type(keys[0]) if keys else str
    cdef bint plain = first is str or first is int
    for key in keys:
        plain = plain and type(key) is first
    if not (plain and FEWEST_REMEMBERED_KEYS <= len(keys) <= MOST_REMEMBERED_KEYS):
        return sorted(keys) if plain else literals.sort_keys(keys)
    cdef list places = sorted(range(len(keys)), key=keys.__getitem__)
    cdef list ordered = [keys[place] for place in places]
    last_keys, last_sorted_keys, last_places = keys, ordered, np.array(places, np.intp)
    return ordered


cdef list _values_of(object mapping, list keys):
    """`keys` are fresh from `_sorted_keys`. In a large dict a look-up misses the cache."""
    if keys is not last_sorted_keys or type(mapping) is not dict:
        return [mapping[key] for key in keys]
    cdef cnp.ndarray held = last_places  # a finalizer may make a call of its own
    cdef cnp.npy_intp *places = <cnp.npy_intp *>cnp.PyArray_DATA(held)
    cdef list values = PyDict_Values(mapping)
    cdef Py_ssize_t index
    return [values[places[index]] for index in range(len(keys))]


cdef str _path_to(object node, object goal):
    if node is goal or type(node) is not Branch:
        return "" if node is goal else None
    for index, child in enumerate((<Branch>node).children):
        rest = _path_to(child, goal)
        if rest is not None:
            return (<Branch>node).step_to(index) + rest
    return None


cdef int _pair_leaves(object node, object other, list pairs) except -1:
    if type(node) is Branch:
        for child, other_child in zip((<Branch>node).children, (<Branch>other).children):
            _pair_leaves(child, other_child, pairs)
    elif node is not None:
        pairs.append((node, other))
    return 0


cdef int _find_repeats(Branch branch, dict seen, list pairs) except -1:
    if branch.tag in (LIST, DICT) or (branch.tag == NODE and nodes.is_mutable(branch.container)):
        first = seen.setdefault(id(branch.container), branch)
        if first is not branch:
            return _pair_leaves(first, branch, pairs)
    for child in branch.children:
        if type(child) is Branch:
            _find_repeats(<Branch>child, seen, pairs)
    return 0


cdef object _assemble(Nest nest, object node, bint in_place):
    if type(node) is not Branch:
        return None if node is None else (<Leaf>node).result
    cdef Branch branch = <Branch>node
    cdef object container = branch.container
    cdef Py_ssize_t index
    if type(container) is dict:
        container = container if in_place else PyDict_Copy(container)
        for index in range(len(branch.keys)):
            container[branch.keys[index]] = _assemble(nest, branch.children[index], in_place)
        return container
    cdef list items = [_assemble(nest, child, in_place) for child in branch.children]
    if type(container) is list:
        if not in_place:
            return items
        container[:] = items
        return container
    if type(container) is tuple:
        return container if in_place and _are_identical(items, list(container)) else tuple(items)
    if branch.tag == NODE:
        return nodes.rebuild(container, branch.node, items, in_place)
    try:
        return containers.rebuild(container, branch.keys, items, in_place)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        plain = "dict" if branch.tag == DICT else "list" if branch.tag == LIST else "tuple"
        raise TypeError(
            f"{nest.name}{_path_to(nest.top, branch)} is a {type(container).__name__}, which "
            f"cannot be rebuilt with the results in it ({error}); pass {plain}() of it"
        ) from error


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Nest:
    """A flattened value. The format of its description is in `description.py`."""

    def __dealloc__(self):
        tnt_free_description(&self.description)

    cdef inline Leaf _try_shortcut(self, object value):
        cdef Shortcut shortcut = shortcut_for(value)
        if shortcut is None or (shortcut is not self.shortcut and not shortcut.applies()):
            return None
        self.shortcut = shortcut
        return by_shortcut(shortcut, value)

    cdef inline bint _carries_text(self) noexcept:
        return self.stand_in is None and self.use in (FOR_BROADCAST, FOR_BROADCAST_ROOT)

    cdef object _as_node(self, object value):
        """Return None for a leaf that travels, or that is to be refused."""
        if isinstance(value, TEXT_LEAVES):
            if self._carries_text():
                return None
        elif node := nodes.take_apart(value):
            return node
        return None if self.spell_staying is None else nodes.staying(value, self.spell_staying)

    cdef object _walk(self, object value, int depth):
        cdef Leaf leaf = None
        if not cnp.PyArray_CheckExact(value) and (leaf := self._try_shortcut(value)) is None:
            if isinstance(value, (dict, list, tuple)) or _poses_as_dict(value):
                return self._walk_container(value, None, depth)
            if value is None:
                tnt_describe_none(&self.description)
                return None
            if not isinstance(value, NUMERIC_LEAVES) and (node := self._as_node(value)):
                return self._walk_container(value, node, depth)
        if self.stand_in is not None:
            leaf = as_leaf(self.stand_in(value), allow_text=False)
            if (library := kinds.kind_of(value)) is not None:  # so that it pairs with an eager rank
                leaf.elements = library.elements_of(value)
        elif leaf is None:
            leaf = as_leaf(value, self._carries_text())
        if leaf.tracing > self.tracing:
            self.tracing, self.tracer = leaf.tracing, leaf.library
        if leaf.kind == TEXT:
            self._write(value)
            self._mark(STR if isinstance(value, str) else BYTES)
            self.texts = self.texts or []
            self.texts.append(leaf)
        else:
            self._describe_leaf(leaf)
            self.leaves.append(leaf)
        return leaf

    cdef object _walk_container(self, object value, object node, int depth):
        cdef Branch branch = Branch.__new__(Branch)
        cdef bint ordered = False
        cdef object outer_spell = self.spell_staying
        if depth == MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
        self.entries += len(value if node is None else node.children)
        if self.entries > MOST_ENTRIES:
            raise ValueError(
                f"takes the value beyond {MOST_ENTRIES:,} entries; pass many numbers as one array"
            )
        branch.container = value
        branch.children = []
        if node is not None:
            branch.tag, branch.node = NODE, node
        elif isinstance(value, dict) or not isinstance(value, (list, tuple)):
            if type(value) is not dict and kinds.remedy_for(value):  # such as SciPy's DOK matrix
                raise kinds.not_a_leaf(value)
            branch.tag, branch.keys = DICT, _sorted_keys(value)
            ordered = self.use == FOR_BROADCAST_ROOT or self.use == FOR_SENDING
        elif isinstance(value, list):
            branch.tag = LIST
        else:
            branch.tag = NAMEDTUPLE if hasattr(value, "_fields") else TUPLE
        cdef object cls = type(value)
        if node is None and cls is not dict and cls is not list and cls is not tuple:
            attributes.check_container(value)
        cdef list items = (
            _values_of(value, branch.keys) if branch.tag == DICT
            else list(value if node is None else node.children)
        )
        cdef uint64_t count = len(items)
        tnt_write_word(&self.description, (ORDERED_DICT if ordered else branch.tag) | count << 8)
        self._mark(branch.tag | count << 8)
        if branch.tag == NAMEDTUPLE:
            self._hash(tuple(value._fields), &self.description.structure)
            self._write(literals.class_name(type(value)))
        elif branch.tag == NODE:
            for agreed in ((type(value).__name__,), node.static, node.steps):
                self._hash(agreed, &self.description.structure)
            self._write(literals.class_name(type(value)))
            self._write(node.maker)
            self.spell_staying = node.spell_staying or outer_spell
        try:
            for item in items:
                if branch.tag == DICT:
                    self._hash(branch.keys[len(branch.children)], &self.description.structure)
                branch.children.append(self._walk(item, depth + 1))
        except (TypeError, ValueError, _Fault) as error:
            fault = error if isinstance(error, _Fault) else _Fault(error)
            fault.way.append((value, branch.step_to(len(branch.children))))
            raise fault from None
        self.spell_staying = outer_spell
        if ordered:
            for key in value:
                if type(key) is not str and type(key) is not int:
                    literals.check_arrival(key)
                self._write(key)
        return branch

    cdef inline int _choose_axis(self, Leaf leaf) except -1:
        """Set the leaf's axis, and return the one to describe."""
        cdef int ndim = cnp.PyArray_NDIM(leaf.array), axis = TNT_NO_AXIS
        if leaf.elements is not None:
            ndim -= leaf.elements.ndim
        leaf.is_scalar = ndim == 0
        if self.use == FOR_FLAT_ALLGATHER or (self.use == FOR_ALLGATHER and leaf.is_scalar):
            if leaf.elements is not None:
                leaf.flatten_elements()
                return 0
            leaf.axis, leaf.is_fortran = -1, False
            if self.use == FOR_FLAT_ALLGATHER:
                axis = TNT_FLATTENED
        elif self.use == FOR_ALLGATHER or (self.use == FOR_SENDING and self.axis and ndim):
            if not -ndim <= self.axis < ndim:
                raise ValueError(f"has {ndim} dimension{'s' * (ndim > 1)}, so no axis {self.axis}")
            leaf.axis = axis = self.axis + ndim if self.axis < 0 else self.axis
            if self.use == FOR_SENDING and not axis:
                axis = TNT_NO_AXIS
        return axis

    cdef int _describe_leaf(self, Leaf leaf) except -1:
        cdef int axis = self._choose_axis(leaf), ndim = cnp.PyArray_NDIM(leaf.array)
        if leaf.elements is not None:
            tnt_write_word(&self.description, ELEMENTS)
            self._write((leaf.elements.maker, leaf.elements.name))
        leaf.described_at = self.description.count
        cdef uint64_t lengths = self.description.lengths
        if leaf.swapped:
            tnt_write_word(&self.description, SWAPPED)
            self._write(literals.spell_dtype(leaf.array.descr))
        cdef int marks = TNT_IS_ON_GPU * (leaf.gpu != NO_GPU) | TNT_IS_FORTRAN * leaf.is_fortran
        tnt_describe_array(
            &self.description, leaf.type, leaf.kind | marks, ndim,
            <intptr_t *>cnp.PyArray_DIMS(leaf.array), axis,
        )
        if self.use == FOR_SENDING and leaf.axis:  # no length may differ by rank
            self.description.contents = tnt_mix(
                self.description.contents, cnp.PyArray_DIM(leaf.array, axis)
            )
            self.description.lengths = lengths
        if leaf.gpu != NO_GPU:
            if self.gpu != NO_GPU and self.gpu != leaf.gpu:
                raise ValueError(
                    f"is on GPU {leaf.gpu}, but another leaf is on GPU {self.gpu}; "
                    "a rank has one GPU"
                )
            self.gpu = leaf.gpu
            if leaf.shortcut is not None and leaf.shortcut.has_streams:
                self.streamed = leaf
            elif leaf.shortcut is None:
                self.may_be_donated |= leaf.library.may_be_donated
            tnt_describe_on_gpu(&self.description, len(self.leaves))
        if leaf.type == TNT_OPAQUE:
            self._hash(literals.spell_dtype(leaf.native_dtype()), &self.description.contents)
        return 0

    cdef int _write(self, object literal) except -1:
        """Write what `literals.encode` returns, without calling it for the commonest keys."""
        cdef Py_ssize_t length
        cdef const char *text
        cdef long long number
        cdef int overflowed
        if type(literal) is str and PyUnicode_IS_ASCII(literal):
            text = PyUnicode_AsUTF8AndSize(literal, &length)
            tnt_write_word(&self.description, STR | <uint64_t>length << 8)
            tnt_write_bytes(&self.description, text, length)
            return 0
        if type(literal) is int:
            number = PyLong_AsLongLongAndOverflow(literal, &overflowed)
            if not overflowed and number != INT64_MIN:
                tnt_write_word(&self.description, INT | sizeof(number) << 8)
                tnt_write_word(&self.description, number)
                return 0
        cdef bytes encoded = literals.encode(literal)
        tnt_write_bytes(&self.description, encoded, len(encoded))
        return 0

    cdef inline void _mark(self, uint64_t word) noexcept:
        self.description.structure = tnt_mix(self.description.structure, word)

    cdef int _hash(self, object literal, uint64_t *signature) except -1:
        """Write a literal that the ranks must agree on."""
        cdef size_t start = self.description.count
        self._write(literal)
        tnt_hash(&self.description, signature, start)
        return 0

    cdef int bring_to_host(self, bint with_data) except -1:
        """For a call that needs the data there."""
        for leaf in self.leaves if self.gpu != NO_GPU else ():
            (<Leaf>leaf).bring_to_host(with_data)
        self.gpu = NO_GPU
        return 0

    cdef int order_streams(self, bint cupy_first) except -1:
        """Order CuPy's stream and that of a shortcut's library, as DLPack would for each leaf."""
        cdef Leaf leaf = self.streamed
        if leaf is None:
            return 0
        cdef uintptr_t cupys = <uintptr_t>current_stream(leaf.home)
        cdef uintptr_t own = <uintptr_t>leaf.shortcut.current_stream(leaf.home)
        if own != cupys:
            leaf.library.check_stream(leaf.value)
            gpu.order_streams(cupys if cupy_first else own, own if cupy_first else cupys, leaf.home)
        return 0

    cdef str name_of(self, Leaf leaf):
        return self.name + _path_to(self.top, leaf)

    cdef list repeated_leaves(self):
        """Return the pairs of leaves that are one entry of a list or dict that appears twice."""
        cdef list pairs = []
        if type(self.top) is Branch and self.entries > len((<Branch>self.top).children):
            _find_repeats(<Branch>self.top, {}, pairs)
        return pairs

    cdef object assemble(self, bint in_place):
        """Return the leaves' results in this structure: in its own containers, or in new ones."""
        return _assemble(self, self.top, in_place)


cdef Nest flatten(object value, str name, Use use, int axis, object stand_in=None):
    """`name` is what error messages call the value."""
    cdef Nest nest = Nest.__new__(Nest)
    nest.leaves = []
    nest.name = name
    nest.use = use
    nest.axis = axis
    nest.stand_in = stand_in
    nest.gpu = NO_GPU
    tnt_begin_description(&nest.description)
    try:
        nest.top = nest._walk(value, 0)
        nest.order_streams(cupy_first=False)  # only now, as a container may compute its items
    except (TypeError, ValueError, _Fault) as error:
        raise (error if isinstance(error, _Fault) else _Fault(error)).named(name) from None
    if nest.description.out_of_memory:
        raise MemoryError
    return nest
