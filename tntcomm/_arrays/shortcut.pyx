"""Finds the shortcut, if any, for a class of array."""

cdef dict by_class = {}


cdef class Shortcut:
    cdef bint applies(self) except -1:
        """Whether no mode or tracer of the library is active. It is asked once for each value."""
        return True

    cdef cnp.ndarray view(self, object value):
        """Return an array on the value's host memory, which keeps that memory alive."""
        return None

    cdef bint is_recorded(self, object value) except -1:
        """Whether the library records its uses for a gradient."""
        return False

    cdef object wrap(self, cnp.ndarray data, object like):
        """`like` is a value that `view` has taken. Nobody else has `data`."""
        raise NotImplementedError

    cdef int mark_changed(self, object value) except -1:
        """The engine has written to its memory."""
        return 0

    cdef cnp.ndarray view_on_gpu(self, object value, int *ordinal):
        """Return a device view that keeps the value's memory alive, and set its GPU's number."""
        return None

    cdef cnp.ndarray empty_on_gpu(self, object like, int ordinal, cnp.dtype dtype, tuple shape):
        """Return a device view of a new array of the library, for the result of `like`."""
        return None

    cdef void *current_stream(self, int ordinal) except? NULL:
        """For one that `has_streams`."""
        raise NotImplementedError

    cdef object wrap_on_gpu(self, cnp.ndarray data):
        """Return the library's array behind a result, if it is one that needs no copy."""
        return None


cdef Shortcut shortcut_for(object value):
    return by_class.get(type(value))


cdef int learn_shortcut(object library, object value) except -1:
    """Call once the library has read the value in its own way."""
    cdef Shortcut shortcut
    if type(value) in by_class:
        return 0
    try:
        shortcut = library.shortcut(value)
    except (AttributeError, ImportError, TypeError, ValueError):  # this release has other names
        shortcut = Shortcut()
    if shortcut is not None:
        shortcut.library, shortcut.code = library, library.code
        by_class[type(value)] = shortcut
    return 0
