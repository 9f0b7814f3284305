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
    CACHED = 251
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


cdef list _users_lines(PyFrameObject *first, Py_ssize_t most_lines, Py_ssize_t most_frames):
    """A negative `most_frames` sets no limit."""
    cdef list lines = [], unowned = []
    frame = None if first == NULL else <object><PyObject *>first
    while frame is not None and len(lines) < most_lines and (most_frames or unowned):
        module = frame.f_globals.get("__name__")
        if str(module).partition(".")[0] in PACKAGES:
            unowned = []  # code that has no module belongs to its caller, such as a compiler
        elif most_frames:
            unowned.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        if module is not None:
            lines, unowned = lines + unowned, []
        frame, most_frames = frame.f_back, most_frames - (most_frames != 0)
    return (lines + unowned)[:most_lines]


cdef bytes _encode(list lines):
    return "\n".join(lines).encode(errors="backslashreplace")


def innermost_line():
    """Return "" if none of this thread's code is the user's."""
    return "".join(_users_lines(PyEval_GetFrame(), 1, -1))


cdef bytes locate():
    return _encode(_users_lines(PyEval_GetFrame(), MOST_FRAMES, -1))


cdef inline PyFrameObject *_caller_of(PyFrameObject *frame) noexcept:
    frame = PyFrame_GetBack(frame)
    Py_XDECREF(<PyObject *>frame)  # it is running, which keeps it and its code alive
    return frame


cdef _Entry _look_up(PyFrameObject *first, PyFrameObject **last):
    """Return the entry for a few frames from `first` outwards, and find the last of them."""
    cdef Places places
    cdef PyFrameObject *frame = first
    cdef PyObject *code
    cdef size_t mixed = 0
    cdef int depth
    memset(&places, 0, sizeof(Places))
    for depth in range(FRAMES_AT_START):
        if depth and (frame := _caller_of(frame)) == NULL:
            break
        places.codes[depth], places.instructions[depth] = code_of(frame), PyFrame_GetLasti(frame)
        Py_XDECREF(places.codes[depth])
        mixed = 31 * mixed + <size_t>places.codes[depth] // 16 + places.instructions[depth] // 2
        last[0] = frame
    cdef _Entry entry = cache[mixed % CACHED]
    if entry.location is None or memcmp(&entry.places, &places, sizeof(Places)):
        cache[mixed % CACHED] = entry = _Entry()
        entry.places = places
        entry.location = _encode(_users_lines(first, FRAMES_AT_START, FRAMES_AT_START))
        entry.codes = [<object>code for code in places.codes if code != NULL]
    return entry


cdef bytes locate_start():
    """As `locate`, but quickly, and so from the innermost few frames that have a user's line."""
    cdef PyFrameObject *frame = PyEval_GetFrame()
    while frame != NULL:
        if location := _look_up(frame, &frame).location:
            return location
        frame = _caller_of(frame)
    return b""
