"""Finds the lines of the user's own code from which this thread has called tntcomm.

A *location* has a line of text for each of those frames, such as "train.py:12", innermost first.
"""

cimport cython
from cpython.ref cimport Py_XDECREF, PyObject
from libc.string cimport memcmp, memset

from tntcomm._arrays.kinds import PACKAGES

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    PyObject *code_of "(PyObject *)PyFrame_GetCode" (PyFrameObject *frame)

cdef enum:
    CACHED = 64
    MOST_FRAMES = 32
    FRAMES_AT_START = 4  # each costs a started request some time, even in the cache

# A place in the innermost frames. The codes are borrowed.
cdef struct Places:
    PyObject *codes[<int>FRAMES_AT_START]
    int instructions[<int>FRAMES_AT_START]


@cython.final
cdef class _Entry:
    cdef Places places
    cdef list codes  # so that no other code takes their addresses
    cdef bytes location


# Every request that is started needs its lines, and Python finds one by scanning the function.
cdef list cache = [_Entry()] * CACHED


cdef list _users_lines(Py_ssize_t most_lines, Py_ssize_t most_frames):
    """A negative `most_frames` sets no limit."""
    cdef list lines = []
    frame = None if PyEval_GetFrame() == NULL else <object><PyObject *>PyEval_GetFrame()
    while frame is not None and len(lines) < most_lines and most_frames:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in PACKAGES:
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame, most_frames = frame.f_back, most_frames - 1
    return lines


cdef bytes _encode(list lines):
    return "\n".join(lines).encode(errors="backslashreplace")


def innermost_line():
    """Return "" if none of this thread's code is the user's."""
    return "".join(_users_lines(1, -1))


cdef bytes locate():
    return _encode(_users_lines(MOST_FRAMES, -1))


cdef size_t _read_places(Places *places) noexcept:
    """Return a hash of them."""
    cdef PyFrameObject *frame = PyEval_GetFrame()
    cdef size_t mixed = 0
    cdef int depth
    memset(places, 0, sizeof(Places))
    for depth in range(FRAMES_AT_START):
        if depth:
            frame = PyFrame_GetBack(frame)
            Py_XDECREF(<PyObject *>frame)  # it is running, which keeps it and its code alive
        if frame == NULL:
            break
        places.codes[depth], places.instructions[depth] = code_of(frame), PyFrame_GetLasti(frame)
        Py_XDECREF(places.codes[depth])
        mixed = 31 * mixed + <size_t>places.codes[depth] // 16 + places.instructions[depth] // 2
    return mixed


cdef bytes locate_start():
    """As `locate`, but quickly, and so from the innermost frames alone."""
    cdef Places places
    cdef size_t index = _read_places(&places) % CACHED
    cdef _Entry entry = cache[index]
    if entry.location is not None and not memcmp(&entry.places, &places, sizeof(Places)):
        return entry.location
    cdef list lines = _users_lines(FRAMES_AT_START, FRAMES_AT_START)
    cdef PyObject *code
    if not lines:  # those frames are a library's, and do not tell the user's line
        return _encode(_users_lines(FRAMES_AT_START, -1))
    cache[index] = entry = _Entry()
    entry.places, entry.location = places, _encode(lines)
    entry.codes = [<object>code for code in places.codes if code != NULL]
    return entry.location
