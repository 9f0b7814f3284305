"""One rank of a job from `shared_jobs.py`. Its argument is that job's folder."""

import ctypes
import faulthandler
import functools
import gc
import logging
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path

import cloudpickle
import numpy as np

import tntcomm
from tntcomm._bootstrap import abort, launch_env, shutdown
from tntcomm._runtime import state

_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_log = logging.getLogger("tntcomm")
_libc = ctypes.CDLL(None)
is_serving = False
_is_spoiled = False
_caches = []


def cache_in_test(function):
    """As `functools.cache`, for what ends with the test's job, such as a group."""
    _caches.append(functools.cache(function))
    return _caches[-1]


def spoil():
    """Let this be the process's last test, as it has changed what `_process_state` cannot see."""
    global _is_spoiled
    _is_spoiled = True


def _definitions():
    """Return tntcomm's functions and constants, which a test may replace."""
    return {
        f"{module}.{name}": id(value)
        for module in list(sys.modules)
        if module.startswith("tntcomm")
        for name, value in vars(sys.modules[module]).items()
        if name.isupper() or callable(value)
    }


def _process_state():
    return _definitions() | {
        "state that the test has spoiled": _is_spoiled,
        "exit status": abort.is_aborting,
        "way to start": state._needs_store,
        "logging": (_log.level, list(_log.handlers)),
        "NumPy's errors": np.geterr(),
        "MPI's end": bool((mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_finalized()),
        "working directory": Path.cwd(),
        "signal handlers": list(map(signal.getsignal, sorted(signal.valid_signals()))),
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "timer": signal.getitimer(signal.ITIMER_REAL),
        "limits": list(map(resource.getrlimit, _LIMITS)),
        "cores": os.sched_getaffinity(0),
        "threads": {thread for thread in threading.enumerate() if not thread.daemon},
        "switch interval": sys.getswitchinterval(),
        "hidden modules": {name for name, module in sys.modules.items() if module is None},
    }


def _run(variables, function):
    """Return the result, and the changes that make the process unfit for another test."""
    environment = dict(os.environ)
    os.environ.update(variables)
    function = pickle.loads(function)
    gc.freeze()  # so that collections pass over what earlier tests have imported
    before = _process_state()
    with warnings.catch_warnings():
        result = cloudpickle.dumps(function())
    # A test thus ends as its process would, and the next has a new job.
    tntcomm.finalize()
    state._last_place = None
    shutdown.linger()
    after = _process_state()
    os.environ.clear()
    os.environ.update(environment)
    for cache in _caches:
        cache.cache_clear()
    gc.collect()
    _libc.malloc_trim(0)
    return result, {key for key, value in before.items() if after.get(key) != value}


def _save_time_on_memory():
    """Collections and the clearing of new pages would take a fifth of the tests' time."""
    gc.set_threshold(100_000)
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def serve(folder):
    global is_serving
    is_serving = True
    _save_time_on_memory()
    rank = launch_env.launched_rank()
    for stream in (sys.stdout, sys.stderr):
        # A launcher may still hold the output when the test has ended.
        os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True, write_through=False)
    stack = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGQUIT, stack)
    with Client(str(folder / "socket")) as pytest:
        pytest.send((rank, os.getpid()))
        while order := pytest.recv():
            sys.path[:], variables, function = order
            try:
                pytest.send(_run(variables, function))
            except BaseException:
                pytest.send(f"rank {rank} raised:\n{traceback.format_exc()}")
