"""The key-value stores through which ranks find each other without an MPI launcher."""

import contextlib
import datetime
import errno
import os
import stat
import weakref
from pathlib import Path
from typing import Any, Protocol

from tntcomm._errors import LaunchError

_PREFIX = "tntcomm-1"  # with the version of the keys and their values
_METHODS = ("set", "get", "add", "check")


class Store(Protocol):
    """No method waits."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def claim(self, key: str) -> bool:
        """Return whether this is the first call with that key, by any process."""


class Folder:
    """It holds on to the folder, as its path may come to lead elsewhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        # MPI's last barrier needs the store in an exit handler.
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __str__(self) -> str:
        return f"the folder {self._path}"

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self._descriptor)

    def put(self, key: str, value: bytes) -> None:
        name, folder = f"{_PREFIX}.{key}", self._descriptor
        draft = f"{name}.{os.urandom(4).hex()}"
        with open(draft, "wb", opener=self._open) as file:
            file.write(value)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    def get(self, key: str) -> bytes | None:
        # Opening the folder makes an NFS client forget that a file was absent.
        os.close(self._open(".", os.O_RDONLY))
        try:
            with open(f"{_PREFIX}.{key}", "rb", opener=self._open) as file:
                return file.read()
        except FileNotFoundError:
            if not self.status().st_nlink:  # the folder has been removed, so no key will come
                self._path.stat()
            return None

    def has(self, key: str) -> bool:
        return os.access(f"{_PREFIX}.{key}", os.F_OK, dir_fd=self._descriptor)

    def claim(self, key: str) -> bool:
        try:
            os.close(self._open(f"{_PREFIX}.{key}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        return True


class Borrowed:
    """An object with the methods of PyTorch's stores."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return f"the {type(self._store).__name__}"

    def put(self, key: str, value: bytes) -> None:
        self._store.set(f"{_PREFIX}/{key}", value)

    def get(self, key: str) -> bytes | None:
        key = f"{_PREFIX}/{key}"
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def claim(self, key: str) -> bool:
        return bool(self._store.add(f"{_PREFIX}/{key}", 1) == 1)


def _open_private(path: Path) -> Folder:
    """Whoever can write keys can tell a rank which files to open and which hosts to trust."""
    try:
        folder = Folder(path)
    except OSError as error:
        if error.errno not in (errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            raise
        flaw = "is a symbolic link" if path.is_symlink() else f"cannot be opened ({error.strerror})"
    else:
        status = folder.status()
        if status.st_uid != os.geteuid():
            flaw = f"belongs to user {status.st_uid}"
        elif status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            flaw = f"is open to other users, with mode {stat.S_IMODE(status.st_mode):o}"
        else:
            return folder
    raise LaunchError(
        f"the store's keys need a private folder of your own, but {path} {flaw}. Give a new folder "
        "as the store, such as one from tempfile.mkdtemp(), on a file system that keeps owners and "
        "modes, and run all ranks as one user."
    )


def of_user(store: object) -> Store:
    if isinstance(store, str | os.PathLike):
        path = Path(store).expanduser().absolute()
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (path / _PREFIX).mkdir(mode=0o700)
        except OSError as error:
            raise ValueError(f"store must be a folder that can be written: {error}") from None
        return _open_private(path / _PREFIX)
    if not all(callable(getattr(store, name, None)) for name in _METHODS):
        raise TypeError(
            f"store must be a folder, or an object with set, get, add and check, not {store!r}"
        )
    return Borrowed(store)


def of_torchrun(timeout: float) -> Store:
    """Connect to the store that torchrun's agent serves."""
    cannot = "this process was started by torchrun, but cannot join its job"
    remedy = "pass rank=, size= and store= to tntcomm.init()"
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if unset := [name for name in needed if not os.environ.get(name)]:
        raise LaunchError(f"{cannot}: {unset[0]} is not set. Leave it as torchrun sets it.")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise LaunchError(
            f"{cannot}: the agent does not share its store. Use the c10d or static rendezvous "
            f"without TORCH_DISABLE_SHARE_RDZV_TCP_STORE, or {remedy}."
        )
    try:
        from torch.distributed import TCPStore

        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        seconds = datetime.timedelta(seconds=min(timeout or 300, 300))
        return Borrowed(TCPStore(host, port, is_master=False, timeout=seconds))
    except (ImportError, RuntimeError, ValueError) as error:
        raise LaunchError(f"{cannot}: {error}. Mend that, or {remedy}.") from error
