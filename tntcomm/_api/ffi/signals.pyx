"""Runs Python's signal handlers while a framework's op waits.

Python runs them in its main thread alone, and that thread is then blocked inside the framework. So
an op that has waited a while *borrows* the signals, and calls their handlers from its own thread.

A framework that *runs ahead* returns from a function before its ops have run. The main thread may
then be anywhere, such as in a NumPy function that waits for a result and heeds no signal. There an
op passes signals on to that thread, and gives up if one is a Ctrl-C.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset
from posix.signal cimport SA_ONSTACK, sigaction, sigaction_t

from tntcomm._native cimport *

import os
import signal
import sys
import threading

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)
    void *PyEval_GetFrame()

cdef extern from "<signal.h>":
    int pthread_kill(unsigned long thread, int number)

cdef enum:
    SIGNALS = 65

cdef sigaction_t usual[SIGNALS]
cdef int caught[SIGNALS]  # at 0: whether any was
cdef list borrowed = [], errors = []
cdef dict error_modules = {}
cdef bint any_runs_ahead = False


def serve(package, error_module="", runs_ahead=False):
    """For a framework whose ops use the table. `error_module` is where it builds their errors."""
    global any_runs_ahead
    error_modules[f"{package}."] = error_module
    any_runs_ahead |= runs_ahead


cdef void _catch(int number) noexcept nogil:
    tnt_store(&caught[number], True)
    tnt_store(&caught[0], True)


cdef bint has_caught() noexcept nogil:
    return tnt_load(&caught[0])


cdef object _blocked_frame():
    """Return the main thread's frame, if it is inside such a framework or runs the op itself."""
    frame = sys._current_frames().get(threading.main_thread().ident)
    if threading.get_ident() == threading.main_thread().ident:
        return frame
    is_inside = frame and frame.f_globals.get("__name__", "").startswith(tuple(error_modules))
    return frame if is_inside else None


cdef bint borrow_signals() except -1:
    """Return False if there is no need, or another op has them."""
    cdef sigaction_t ours
    cdef int number
    handled = [number for number in range(1, SIGNALS) if callable(signal.getsignal(number))]
    if borrowed or not (any_runs_ahead or _blocked_frame()):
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
            frame, handler = _blocked_frame(), signal.getsignal(number)
            if frame is None or not callable(handler):
                return_signals()
                is_ctrl_c = any_runs_ahead and handler is signal.default_int_handler
                return PASSED_ON_CTRL_C if is_ctrl_c else PASSED_ON
            tnt_store(&caught[number], False)
            handler(number, frame)
    return STILL_BORROWED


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
            pthread_kill(<size_t>threading.main_thread().ident, number)  # which also ends a sleep
    return 0


def _return_in_child():
    """The op that has borrowed them does not exist there."""
    memset(caught, 0, sizeof(caught))
    return_signals()


os.register_at_fork(after_in_child=_return_in_child)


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
