# A call of the core, and what is left to do once it has ended.
#
# PyTorch asks that ranks agree on numbers of elements and not on shapes, so each tensor travels as
# a vector. NumPy's vectors take the core's quickest path.

cdef enum:
    LONG_COPY_BYTES = 64 * 1024  # for which other threads may run

cdef object on_memory_of = PyTorchShortcut(torch).flat
cdef object filling = threading.RLock()


cdef object only(object tensors):
    if len(tensors) != 1:
        raise ValueError(f"the call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


cdef bint _overlap(cnp.ndarray one, cnp.ndarray other) except -1:
    if not (cnp.PyArray_IS_C_CONTIGUOUS(one) and cnp.PyArray_IS_C_CONTIGUOUS(other)):
        return np.shares_memory(one, other)
    cdef char *first = cnp.PyArray_BYTES(one)
    cdef char *second = cnp.PyArray_BYTES(other)
    return max(first, second) < min(
        first + cnp.PyArray_NBYTES(one), second + cnp.PyArray_NBYTES(other)
    )


cdef size_t _copy_bytes(char *target, const char *source, cnp.ndarray vector) noexcept:
    cdef size_t length = cnp.PyArray_DIM(vector, 0) * cnp.PyArray_ITEMSIZE(vector)
    if length < LONG_COPY_BYTES:
        memcpy(target, source, length)
    else:
        with nogil:
            memcpy(target, source, length)
    return length


cdef int check_dtypes(list vectors, cnp.ndarray like) except -1:
    for vector in vectors:
        if (<cnp.ndarray>vector).descr is not like.descr and vector.dtype != like.dtype:
            raise TypeError(f"the tensors must have one dtype, not {like.dtype} and {vector.dtype}")
    return 0


cdef cnp.ndarray join(list vectors):
    cdef cnp.npy_intp count = 0
    cdef cnp.ndarray vector, first = vectors[0]
    check_dtypes(vectors, first)
    for vector in vectors:
        count += cnp.PyArray_DIM(vector, 0)
    cdef cnp.ndarray joined = new_array(first.descr, 1, &count)
    cdef char *end = cnp.PyArray_BYTES(joined)
    for vector in vectors:
        end += _copy_bytes(end, cnp.PyArray_BYTES(vector), vector)
    return joined


cdef int _fill(list targets, cnp.ndarray joined) except -1:
    """The call has seen to it that they have its dtype, and together its length."""
    cdef const char *start = cnp.PyArray_BYTES(joined)
    cdef cnp.ndarray target
    for target in targets:
        start += _copy_bytes(cnp.PyArray_BYTES(target), start, target)
    return 0


@cython.final
@cython.freelist(8)
cdef class Call:
    cdef object group, function, out, name
    cdef int rank, size
    cdef tuple arguments
    cdef list expected  # how many elements each rank is to send, in an alltoall
    cdef list lists  # for each array of the core's result, the vectors that it is cut into
    cdef list steps  # each is given the core's result; the last runs first
    cdef dict unfilled  # the group's started calls that have any of those three, oldest first
    cdef dict under_way  # the group's collectives in the background, each with its Work
    cdef list written  # the memory of its targets
    cdef readonly object result  # the future's value
    cdef readonly object request
    cdef public object error

    def __cinit__(self, group, int rank, int size, dict unfilled, dict under_way):
        self.group, self.rank, self.size, self.unfilled = group, rank, size, unfilled
        self.under_way, self.written, self.result = under_way, [], ()

    cdef int then(self, object step) except -1:
        self.steps = [step] if self.steps is None else [*self.steps, step]
        return 0

    cdef int use(self, cnp.ndarray memory, bint writes) except -1:
        """Wait for the collectives that still write there.

        The core keeps calls in order, but not the copies that are made before and after them.
        """
        cdef Call earlier
        if writes:
            self.written.append(memory)
        if not self.under_way:
            return 0
        for earlier in list(self.under_way):
            for theirs in earlier.written:
                if _overlap(memory, theirs) and (work := self.under_way.get(earlier)) is not None:
                    work.wait()
        return 0

    cdef cnp.ndarray flat(self, object tensor):
        """For an input."""
        vector = on_memory_of(tensor)
        self.use(_tensors.memory_of(tensor) if vector is None else vector, False)
        return _tensors.copy(tensor, on_memory_of)[0] if vector is None else vector

    cdef cnp.ndarray into(self, object target):
        """Return a vector that has the target's values, and whose values the target will get."""
        vector = on_memory_of(target)
        self.use(_tensors.memory_of(target) if vector is None else vector, True)
        if vector is None:
            vector, copy_back = _tensors.copy(target, on_memory_of)
            self.then(copy_back)
        return vector

    cdef list into_each(self, object targets):
        return [self.into(target) for target in targets]

    cdef int _finish(self, object outcome) except -1:
        if self.expected is not None:
            outcome, counts = outcome
            if (received := counts.tolist()) != self.expected:
                raise ValueError(
                    f"the ranks sent this one {received} elements, but its output is split as "
                    f"{self.expected}"
                )
        for index, targets in enumerate(self.lists or ()):
            _fill(targets, outcome if len(self.lists) == 1 else outcome[index])
        while self.steps:
            self.steps.pop()(outcome)
        return 0

    cdef inline bint _is_unfilled(self) noexcept:
        return self.expected is not None or self.lists is not None or self.steps is not None

    def run(self):
        if self.arguments:
            outcome = self.function(*self.arguments, out=self.out, group=self.group, name=self.name)
        else:
            outcome = self.function(group=self.group)
        self._finish(outcome)
        if self.unfilled:
            fill_ended(self.unfilled)
        if self.under_way:
            forget_ended(self.under_way)

    def start(self):
        if self.under_way:
            forget_ended(self.under_way)
        if self.arguments:
            self.request = start_collective(
                self.function, *self.arguments, out=self.out, group=self.group, name=self.name
            )
        else:
            self.request = start_collective(self.function, group=self.group)
        if self._is_unfilled():
            self.unfilled[self] = None

    cdef int _conclude(self) except -1:
        outcome = None
        try:
            if self.error is None:
                outcome = self.request.wait()
        except Exception as error:
            self.error = error
        if not self._is_unfilled():
            return 0
        with filling:
            try:
                if self.error is None:
                    self._finish(outcome)
            except Exception as error:
                self.error = error
            self.expected = self.lists = self.steps = None
            if self.unfilled is not None:
                self.unfilled.pop(self, None)
        return 0

    def conclude(self):
        """Wait for a call that has started, and fill its tensors. Return its error, or None."""
        self._conclude()
        self.under_way.pop(self, None)
        if self.unfilled:
            fill_ended(self.unfilled)
        return self.error


cpdef int fill_ended(dict unfilled) except -1:
    """Once a call has ended, the program may read the tensors of all calls before it."""
    cdef Call call
    while unfilled:
        call = next(iter(unfilled))
        if not call.request.done():
            break
        call._conclude()
    return 0


cdef int forget_ended(dict under_way) except -1:
    """A program need not wait for each call, and its tensors must not be kept for that."""
    cdef Call call
    while under_way:
        call = next(iter(under_way))
        if call.error is None and (
            call.request is None or call._is_unfilled() or not call.request.done()
        ):
            break
        under_way.pop(call, None)
    return 0
