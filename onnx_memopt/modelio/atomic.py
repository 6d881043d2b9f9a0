"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from onnx_memopt.errors import InputError


class StagedFiles:
    """Temporary files beside a target, which are removed unless they are committed."""

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self._folder = folder
        self._durable = durable
        self._temporary: set[Path] = set()

    def name(self) -> Path:
        path = self._folder / f"onnx-memopt-{secrets.token_hex(6)}.tmp"
        self._temporary.add(path)
        return path

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], Path]]:
        path = self.name()
        with path.open("xb") as file:
            yield file, path
            if self._durable:
                file.flush()
                os.fsync(file.fileno())

    def commit(self, temporary: Path, target: Path) -> None:
        with contextlib.suppress(OSError):  # There is no earlier file, or no modes on this disk.
            if not target.is_symlink():
                shutil.copymode(target, temporary)
        temporary.replace(target)

    @contextlib.contextmanager
    def needed(self, temporary: Path, *, once_gone: Path) -> Iterator[None]:
        """Keep `temporary` if the block fails after committing `once_gone`, which refers to it."""
        try:
            yield
        except BaseException:
            if not once_gone.exists():
                self._temporary.discard(temporary)
            raise

    def clean(self) -> None:
        for path in self._temporary:
            path.unlink(missing_ok=True)


def is_stream(target: Path) -> bool:
    """Whether `target` takes bytes as they come: a pipe, a terminal or this process's output."""
    try:
        mode = target.stat().st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _own_descriptor(target) is not None


def _own_descriptor(target: Path) -> int | None:
    """1 or 2 if `target` is this process's output, even where that is an ordinary file."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(target.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def check_writable(target: Path) -> None:
    """Refuse now what would otherwise fail only after all the work."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISDIR(mode := target.stat().st_mode):
                raise InputError(f"cannot write {target}: it is a folder; give a file name")
            if not stat.S_ISREG(mode) or is_stream(target):
                raise InputError(f"cannot write {target}: it is not an ordinary file")
        folder = next(path for path in Path(os.path.realpath(target)).parents if path.exists())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {target}: {folder} is not a writable folder")


@contextlib.contextmanager
def staging(target: Path, *, durable: bool = True) -> Iterator[StagedFiles]:
    """Stage files in the folder of `target`, which is made if need be.

    Durable files are on the disk before they are committed, so they outlast a loss of power.
    """
    check_writable(target)
    stage = StagedFiles(target.parent, durable=durable)
    try:
        with as_input_error(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield stage
    finally:
        stage.clean()


def write_text(target: str | os.PathLike[str], text: str) -> None:
    """Replace the file that `target` names or links to in one step, or write to a stream."""
    path, data = Path(target), text.encode(errors="backslashreplace")
    if is_stream(path):
        own = _own_descriptor(path)
        with as_input_error(path), open(own or path, "wb", closefd=not own) as stream:
            stream.write(data)
        return
    place = Path(os.path.realpath(path))
    with staging(place) as stage:
        with stage.open() as (file, written):
            file.write(data)
        stage.commit(written, place)


@contextlib.contextmanager
def as_input_error(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
