"""A run's temporary folder, which a later run clears if this one is killed."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from onnx_memopt.errors import InputError

_PREFIX = "onnx-memopt-"
_LOCK, _MARK = "in-use.lock", "delete-once-unlocked"


@contextlib.contextmanager
def locked_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`. Those of dead runs, whose locks are free, are cleared."""
    for mark in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            if not mark.parent.is_symlink():
                with FileLock(mark.with_name(_LOCK), timeout=0):
                    pass
                shutil.rmtree(mark.parent)
    with (
        # Windows cannot delete a file that the runtime still maps.
        tempfile.TemporaryDirectory(None, _PREFIX, parent, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, _LOCK), thread_local=False),
    ):
        Path(name, _MARK).touch()
        yield Path(name)


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A locked folder in the system's temporary one."""
    try:
        with locked_folder(Path(tempfile.gettempdir())) as folder:
            yield folder
    except OSError as error:
        raise InputError(
            f"cannot work in the temporary folder {tempfile.gettempdir()}: "
            f"{error.strerror or error}; set TMPDIR to another"
        ) from error


def workspace_of(owner: object) -> Path:
    """A workspace that lasts as long as `owner`."""
    stack = contextlib.ExitStack()
    folder = stack.enter_context(workspace())
    weakref.finalize(owner, stack.close)  # Made last, so that it runs first when Python exits.
    return folder
