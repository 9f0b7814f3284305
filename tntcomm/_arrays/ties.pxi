# Ties: two leaves of `out` that are one place, as tied weights are.
#
# Ranks do not know of each other's ties, so both leaves travel. Each result goes to a buffer of its
# own, and the place is written only once the two have been found to be the same.


cdef int tie(Nest value, Nest out, Py_ssize_t first, Py_ssize_t later) except -1:
    (<Leaf>value.leaves[first]).is_tied = (<Leaf>value.leaves[later]).is_tied = True
    out.ties = out.ties or []
    out.ties.append(
        (out.leaves[first], out.leaves[later], value.leaves[first], value.leaves[later])
    )
    return 0


cdef int tie_replaced(Nest value, Nest out) except -1:
    """Tie the leaves that have no target: of one variable, or in a container that appears twice."""
    cdef dict variables = {}, indices
    cdef Py_ssize_t index, first
    cdef Leaf given, other
    for index, given in enumerate(out.leaves):
        if given.is_variable:
            first = variables.setdefault(id(given.library.backing(given.value)), index)
            if first != index:
                tie(value, out, first, index)
    cdef list repeated = out.repeated_leaves()
    if repeated:
        indices = {given: index for index, given in enumerate(out.leaves)}
    for given, other in repeated:
        if given.kind == TEXT:
            out.ties = out.ties or []
            out.ties.append((given, other, given, other))
        elif not (given.is_mutable or given.is_variable):
            tie(value, out, indices[given], indices[other])
    return 0


cdef bint _have_same_bits(cnp.ndarray one, cnp.ndarray other) except -1:
    return (
        one.dtype == other.dtype and (<object>one).shape == (<object>other).shape
        and all(map(np.array_equal, bits(one), bits(other)))
    )


cdef double _rounding(Nest value, Leaf one, Leaf other, object result) except -1:
    """Return how far apart two reductions of the same numbers may be, by their order alone."""
    import ml_dtypes

    if value.reordered_ranks <= (2 if value.narrow_dtype is None else 1):
        return 0
    cdef object own = one.on_host(one.array)
    if not _have_same_bits(own, other.on_host(other.array)):
        return 0
    epsilon = float(ml_dtypes.finfo(result.dtype).eps)
    if value.narrow_dtype is not None and own.dtype.kind == "f" and own.itemsize > 2:
        epsilon = float(ml_dtypes.finfo(value.narrow_dtype).eps)
    largest = max([float(abs(each[np.isfinite(each)]).max(initial=0)) for each in (own, result)])
    return 2 * math.sqrt(value.reordered_ranks) * epsilon * largest


cdef bint _agree(Nest value, Leaf one, Leaf other) except -1:
    if one.kind == TEXT:
        return one.result == other.result
    cdef object first, second
    first, second = one.on_host(one.buffer), other.on_host(other.buffer)
    if _have_same_bits(first, second):
        return True
    is_inexact = value.is_reduced and first.dtype.kind not in "biu"
    if not is_inexact or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # A reduction keeps neither the bits of a NaN nor, in min and max, the sign of a zero.
    with np.errstate(all="ignore"):
        differ = (first != second) & ~(np.isnan(first) & np.isnan(second))
        return np.all(abs(first[differ] - second[differ]) <= _rounding(value, one, other, first))


cdef int check_ties(Nest value, Nest out) except -1:
    cdef Leaf given, other, leaf, other_leaf
    for given, other, leaf, other_leaf in out.ties:
        if not _agree(value, leaf, other_leaf):
            raise ValueError(
                f"{out.name_of(given)} and {out.name_of(other)} are one place on this rank, but "
                "their results differ, so it was left as it was; give each its own array, "
                "variable, list or dict"
            )
    return 0
