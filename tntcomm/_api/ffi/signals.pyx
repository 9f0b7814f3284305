"""Runs Python's signal handlers while a framework's op waits.

Python runs them in its main thread alone, and that thread is then blocked inside the framework. So
an op that has waited a while *borrows* the signals, and calls their handlers from its own thread.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset
from posix.signal cimport SA_ONSTACK, sigaction, sigaction_t

from tntcomm._native cimport *

import signal
import sys
import threading

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)
    int PyErr_SetInterruptEx(int number)
    void *PyEval_GetFrame()

cdef enum:
    SIGNALS = 65

cdef sigaction_t usual[SIGNALS]
cdef int caught[SIGNALS]  # at 0: whether any was
cdef list borrowed = [], errors = []
cdef dict error_modules = {}


def serve(package, error_module=""):
    """For a framework whose ops use the table. `error_module` is where it builds their errors."""
    error_modules[f"{package}."] = error_module


cdef void _catch(int number) noexcept nogil:
    tnt_store(&caught[number], True)
    tnt_store(&caught[0], True)


cdef bint has_caught() noexcept nogil:
    return tnt_load(&caught[0])


cdef object _blocked_frame():
    """Return the main thread's frame, if it is inside such a framework."""
    frame = sys._current_frames().get(threading.main_thread().ident)
    is_inside = frame and frame.f_globals.get("__name__", "").startswith(tuple(error_modules))
    return frame if is_inside else None


cdef bint borrow_signals() except -1:
    """Return False if there is no need, or another op has them."""
    cdef sigaction_t ours
    cdef int number
    handled = [number for number in range(1, SIGNALS) if callable(signal.getsignal(number))]
    if _blocked_frame() is None or borrowed:
        return False
    memset(&ours, 0, sizeof(ours))
    ours.sa_handler, ours.sa_flags = _catch, SA_ONSTACK
    for number in handled:
        if sigaction(number, &ours, &usual[number]) == 0:
            borrowed.append(number)
    return len(borrowed) > 0


cdef int run_handlers() except -1:
    cdef int number
    PyErr_CheckSignals()  # for an op that runs in the main thread
    tnt_store(&caught[0], False)
    for number in list(borrowed):
        if tnt_load(&caught[number]):
            tnt_store(&caught[number], False)
            frame, handler = _blocked_frame(), signal.getsignal(number)
            if frame is None or not callable(handler):
                PyErr_SetInterruptEx(number)
            else:
                handler(number, frame)
    return 0


cdef int return_signals() except -1:
    cdef sigaction_t current
    cdef int number
    while borrowed:
        number = borrowed.pop()
        sigaction(number, NULL, &current)
        if current.sa_handler == _catch:  # or the program has since set another
            sigaction(number, &usual[number], NULL)
        if tnt_load(&caught[number]):
            tnt_store(&caught[number], False)
            PyErr_SetInterruptEx(number)
    return 0


cdef int _raise(void *unused) except -1:
    # Not while the framework's C++ builds the op's own error, which it would not survive.
    cdef void *current = PyEval_GetFrame()
    frame = None if current == NULL else <object>current
    while frame is not None:
        if frame.f_globals.get("__name__") in error_modules.values():
            Py_AddPendingCall(_raise, NULL)
            return 0
        frame = frame.f_back
    raise errors.pop()


cdef int raise_in_main_thread(object error) except -1:
    """As soon as that thread runs Python again."""
    errors.append(error)
    if Py_AddPendingCall(_raise, NULL):
        errors.pop()
    return 0
