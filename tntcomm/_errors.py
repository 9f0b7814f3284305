"""The errors that a job as a whole can meet. Bad arguments raise TypeError or ValueError."""

CUDA_EXTRA = "install tntcomm's cuda12 or cuda13 extra, whichever the driver supports"


class CommError(RuntimeError):
    """Communication failed."""

    __module__ = "tntcomm"


class MismatchError(CommError):
    """The ranks made different calls. No output was touched, and the group works on."""

    __module__ = "tntcomm"


class PeerLostError(CommError):
    """A member exited or closed the group, which now refuses further calls."""

    __module__ = "tntcomm"


class CommTimeoutError(CommError, TimeoutError):
    """Members did not arrive in time. The group now refuses further calls."""

    __module__ = "tntcomm"


class LaunchError(CommError):
    """The job was started wrongly. The message gives the remedy."""

    __module__ = "tntcomm"
