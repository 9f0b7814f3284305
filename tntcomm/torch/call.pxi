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


cdef cnp.ndarray flat(object tensor):
    """For an input."""
    vector = on_memory_of(tensor)
    return _tensors.copy(tensor, on_memory_of)[0] if vector is None else vector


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
    cdef readonly object result  # the future's value
    cdef readonly object request
    cdef public object error

    def __cinit__(self, group, int rank, int size, dict unfilled):
        self.group, self.rank, self.size, self.unfilled = group, rank, size, unfilled
        self.result = ()

    cdef int then(self, object step) except -1:
        self.steps = [step] if self.steps is None else [*self.steps, step]
        return 0

    cdef cnp.ndarray into(self, object target):
        """Return a vector that has the target's values, and whose values the target will get."""
        vector = on_memory_of(target)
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

    def start(self):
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
