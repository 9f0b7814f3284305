"""Writes a model's files so that a failure or a kill leaves the old ones whole."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from tntcomm.keras import _private
from tntcomm.tf._wrapping import overriding


def _flush(path: Path) -> None:
    for each in (path, *path.rglob("*")):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(new: Path, target: Path) -> None:
    _flush(new)
    if target.exists():
        shutil.copymode(target, new)
    if new.is_dir() and target.is_dir():
        target.rename(new.with_name(f"{new.name}.old"))
    new.replace(target)


def write(
    save: Callable[..., Any], filepath: Any, overwrite: bool = True, *more: Any, **options: Any
) -> None:
    """Have `save` write beside `filepath`, and then move its work there."""
    if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath):
        save(filepath, overwrite, *more, **options)
        return
    name, target = Path(filepath).name, Path(filepath).resolve()
    if target.exists() and not overwrite:
        raise FileExistsError(f"{filepath} exists, and overwrite is False")
    if not name.endswith((".keras", ".weights.h5", ".weights.json")):  # as Keras does
        target.parent.mkdir(parents=True, exist_ok=True)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {filepath}, as {target.parent} is not a folder")
    with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=target.parent) as folder:
        save(str(Path(folder, name)), True, *more, **options)
        # Weights in shards come before the index that names them.
        for new in sorted(Path(folder).iterdir(), key=lambda path: path.suffix == ".json"):
            _replace(new, target if new.name == name else target.with_name(new.name))


def atomic_saves(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """For callbacks, which call the plain model's methods."""
    names = [name for name in ("save", "save_weights") if name not in vars(model)]
    return overriding(model, **{x: functools.partial(write, getattr(model, x)) for x in names})


def _finish_backup(folder: Path) -> None:
    if (written := folder / ".written").is_dir():
        for path in written.iterdir():
            _replace(path, folder / path.name)
        written.rmdir()


def make_backups_atomic(callback: keras.callbacks.BackupAndRestore) -> None:
    """Its weights and its epoch are two files, which must change as one."""
    if "://" in str(callback.backup_dir):
        return
    folder = Path(callback.backup_dir)

    def back_up(write_into: Callable[[Path], None]) -> None:
        writing = folder / ".writing"
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir(parents=True)
        write_into(writing)
        _flush(writing)
        writing.rename(folder / ".written")
        _finish_backup(folder)

    _finish_backup(folder)
    _private.redirect_backups(callback, back_up)
