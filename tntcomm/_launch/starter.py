"""Prepares a process that a launcher has started, and then becomes its program.

A shell could do that too, but would change or drop some variables. `processes.through_starter`
words the arguments. Every rank waits for this file to load, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 3 ms to import
import os
import sys

# The first letter of an argument says what it is.
WORD, VARIABLE, COPY, INPUT, MARK, PARENT = "wvcimp"
PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGCONT")
_PR_SET_PDEATHSIG = 1


def reset_signals() -> None:
    """A job needs these, but a daemon or a notebook may hand them down ignored or blocked."""
    numbers = [getattr(_signal, name) for name in (*PASSED_ON, "SIGTSTP", "SIGCHLD")]
    for number in numbers:
        # An ignored SIGHUP is the user's wish, by way of nohup.
        if _signal.getsignal(number) == _signal.SIG_IGN and number != _signal.SIGHUP:
            is_interrupt = number == _signal.SIGINT
            _signal.signal(number, _signal.default_int_handler if is_interrupt else _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, numbers)


def die_with_parent(parent: int, number: int = _signal.SIGKILL) -> None:
    """The signal comes when the parent's thread that started this process ends."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def restore_locale_variable() -> None:
    """Python sets LC_CTYPE for itself if it starts in the C locale."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        try:
            with open("/proc/self/environ", "rb") as file:  # noqa: PTH123
                first = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        except OSError:
            return
        del os.environ["LC_CTYPE"]
        if b"LC_CTYPE" in first:
            os.environb[b"LC_CTYPE"] = first[b"LC_CTYPE"]


def _first_of(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _take_input(path: str) -> None:
    if os.access(path, os.R_OK):
        os.dup2(os.open(path, os.O_RDONLY), 0)


def _report_end(prefix: str) -> None:
    """Return in a child. This process writes down how that has ended, and exits with 0."""
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2):
        _signal.signal(number, lambda *_: None)  # the launcher signals the whole process group
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(2, f"{prefix} status {status}\n".encode())
        sys.exit(0)


def main(arguments: list[str]) -> None:
    restore_locale_variable()
    reset_signals()
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these for itself
        _signal.signal(number, _signal.SIG_DFL)
    rank, program = _first_of("OMPI_COMM_WORLD_RANK", "PMI_RANK"), []
    for kind, text in ((argument[0], argument[2:-1]) for argument in arguments):
        name, _, value = text.partition("=")
        if kind == WORD:
            program.append(text)
        elif kind == VARIABLE:
            os.environ[name] = value
        elif kind == COPY and (found := _first_of(*value.split())):
            os.environ[name] = found
        elif kind == COPY:
            os.environ.pop(name, None)
        elif kind == INPUT:
            _take_input(text if rank == "0" else os.devnull)
        elif kind == MARK:
            _report_end(f"{text} {rank}")
        elif kind == PARENT:
            die_with_parent(int(name), int(value))
    try:
        os.execvp(program[0], program)
    except OSError as error:
        print(
            f"tntcomm: {program[0]} cannot run on {os.uname().nodename}: {error.strerror}. It must "
            "be a program at the same path, or on PATH, on every host.",
            file=sys.stderr,
        )
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(sys.argv[1:])
