"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from onnx_memopt.errors import InputError


class Staging:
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


def check_writable(target: Path) -> None:
    """Refuse now what would otherwise fail only after all the work."""
    try:
        if target.is_dir():
            raise InputError(f"cannot write {target}: it is a folder; give a file name")
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {target}: it is not an ordinary file")
        folder = next(parent for parent in target.absolute().parents if parent.exists())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {target}: {folder} is not a writable folder")


@contextlib.contextmanager
def staging(target: Path, *, durable: bool = True) -> Iterator[Staging]:
    """Stage files in the folder of `target`, which is made if need be.

    Durable files are on the disk before they are committed, so they outlast a loss of power.
    """
    check_writable(target)
    stage = Staging(target.parent, durable=durable)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield stage
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        stage.clean()


def write_text(target: str | os.PathLike[str], text: str) -> None:
    """Replace `target` with UTF-8 `text` in one step."""
    with staging(Path(target)) as stage:
        with stage.open() as (file, written):
            file.write(text.encode(errors="backslashreplace"))
        stage.commit(written, Path(target))
