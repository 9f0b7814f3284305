"""A thread that needs no GIL, and kills the process unless it is disarmed in time.

It is for waits that nothing can interrupt, such as the one in MPI_Init. Launchers take death by a
signal for a failure, and end the job.
"""

from libc.signal cimport SIGKILL
from libc.stdio cimport fflush
from posix.signal cimport kill
from posix.unistd cimport _exit, getpid, write

from tntcomm._native cimport *

cdef extern from "Python.h":
    int Py_AtExit(void (*function)() noexcept)

cdef struct Alarm:
    int64_t at  # 0 for never
    char text[1000]
    size_t length

cdef Alarm first, last
cdef tnt_doorbell doorbell
cdef pthread_t thread
cdef int armed = False
cdef bint exits = False


cdef bint _sounds(const Alarm *alarm) noexcept nogil:
    cdef uint32_t heard
    while alarm.at and tnt_load(&armed):
        if tnt_now() >= alarm.at:
            return write(2, alarm.text, alarm.length) >= -1
        heard = tnt_listen(&doorbell)
        tnt_sleep(&doorbell, heard, max(alarm.at - tnt_now(), 0) if tnt_load(&armed) else 0)
    return False


cdef void *_watch(void *unused) noexcept nogil:
    _sounds(&first)
    if _sounds(&last):
        if exits:
            _exit(1)
        kill(getpid(), SIGKILL)
    return NULL


cdef _set(Alarm *alarm, double seconds, str text):
    cdef bytes line = text.encode()[:sizeof(alarm.text) - 1] + b"\n"
    alarm.at = tnt_now() + <int64_t>(seconds * 1e9) if 0 < seconds < 1e9 else 0
    alarm.length = len(line)
    for index, byte in enumerate(line):
        alarm.text[index] = <char><unsigned char>byte


def arm(double warning_after, str warning, double timeout, str last_words, bint by_exit=False):
    """Both texts go to standard error. A time of 0 means never. `by_exit` gives status 1."""
    global exits
    disarm()
    exits = by_exit
    _set(&first, 0 if 0 < timeout <= warning_after else warning_after, warning)
    _set(&last, timeout, last_words)
    tnt_store(&armed, True)
    if pthread_create(&thread, NULL, _watch, NULL):
        tnt_store(&armed, False)


cdef void _exit_as_failure() noexcept:
    fflush(NULL)
    _exit(1)


def fail_at_exit():
    """Make the status 1 once Python has ended. An exit handler has no other way to set it."""
    Py_AtExit(_exit_as_failure)


def disarm():
    if tnt_load(&armed):
        tnt_store(&armed, False)
        tnt_ring(&doorbell)
        pthread_join(thread, NULL)
