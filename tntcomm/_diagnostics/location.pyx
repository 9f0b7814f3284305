"""Finds the line of the user's own code from which this thread has called tntcomm."""

from cpython.ref cimport PyObject

from tntcomm._arrays.kinds import PACKAGES

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    int PyFrame_GetLasti(PyFrameObject *frame)
    object code_of "(PyObject *)PyFrame_GetCode" (PyFrameObject *frame)

cdef enum:
    CACHED = 64

# Every request that is started needs its line, and Python finds one by scanning the function.
cdef list cache = [(None, 0, b"")] * CACHED


cdef bint _is_the_users(object frame) except -1:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in PACKAGES


def location():
    """Return, for example, "train.py:12"; or "" if none of this thread's code is the user's."""
    frame = None if PyEval_GetFrame() == NULL else <object><PyObject *>PyEval_GetFrame()
    while frame is not None and not _is_the_users(frame):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


cdef bytes locate():
    """As `location`, for the engine."""
    cdef PyFrameObject *frame = PyEval_GetFrame()
    if frame == NULL:
        return b""
    code = code_of(frame)
    cdef int instruction = PyFrame_GetLasti(frame)
    cdef size_t index = (<size_t><PyObject *>code // 16 + instruction // 2) % CACHED
    cdef tuple entry = cache[index]
    if entry[0] is code and <int>entry[1] == instruction:
        return entry[2]
    cdef bytes found = location().encode(errors="backslashreplace")
    if _is_the_users(<object><PyObject *>frame):
        cache[index] = code, instruction, found
    return found
