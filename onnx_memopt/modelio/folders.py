"""What a model's folder holds, and which of it belongs in a copy."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from onnx_memopt.errors import InputError
from onnx_memopt.modelio.load import data_offsets_of
from onnx_memopt.modelio.places import real_path

_HUB_STORE = "blobs"
"""The folder in which the Hugging Face cache keeps the contents of a repository's files."""
_RECORDS = (".git", ".hg", ".svn", ".cache")
"""They describe the original files, can hold credentials, and would ruin those of the target."""


class ModelFolder:
    """The entries of a folder, by their paths within it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: list[Path] = []
        self.files: list[Path] = []
        self.notes: list[str] = []
        try:
            self._list(Path(), (real_path(root),))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        named = [path for path in self.files if is_named_onnx(path)]
        # Hidden files are those of tools, such as the `._model.onnx` that macOS leaves.
        self.models = [path for path in named if not any(p.startswith(".") for p in path.parts)]
        self._offsets: dict[Path, dict[Path, int]] = {}
        """For each model that can be read, where its weights begin in each data file."""
        for model in named:
            with contextlib.suppress(InputError):
                self._offsets[model] = {
                    Path(os.path.normpath(model.parent / name)): offset
                    for name, offset in data_offsets_of(root / model).items()
                }
        # These are copied last, so a failure would cost all the work.
        for path in {*self.models}.union(*self._offsets.values()).intersection(self.files):
            if os.path.isfile(root / path) and not os.access(root / path, os.R_OK):  # noqa: PTH113
                raise InputError(f"cannot read {root / path}: permission denied")

    def _list(self, folder: Path, around: tuple[Path, ...]) -> None:
        self.folders.append(folder)
        for entry in sorted((self.root / folder).iterdir()):
            path, real = folder / entry.name, real_path(entry)
            if entry.name in _RECORDS:
                self.notes.append(f"{path} is left out: it holds records of the original files")
            elif entry.is_dir() and (not entry.is_symlink() or _is_entered(real, around)):
                self._list(path, (*around, real))
            elif entry.is_symlink() or entry.is_file():
                self.files.append(path)
            else:
                self.notes.append(f"{path} is left out: it is no ordinary file")

    def data_files(self, model: Path) -> set[Path]:
        return set(self._offsets.get(model, ()))

    def data_only_of(self, models: Iterable[Path]) -> set[Path]:
        """The data files that nothing but these models reads.

        One with a header is in a format of its own, such as safetensors, and so has other readers.
        """
        models = set(models)
        bare = {path for m in models for path, at in self._offsets.get(m, {}).items() if not at}
        others = (self.data_files(other) for other in self._offsets.keys() - models)
        return bare.difference(*others).intersection(self.files)

    def make_folders(self, target: Path) -> None:
        for path in self.folders:
            (target / path).mkdir(_mode(self.root / path) | stat.S_IRWXU, exist_ok=True)

    def copy(self, paths: Iterable[Path], target: Path) -> None:
        """Copy files to their places under `target`.

        A link gives its contents only if those belong to the model: a stranger's repository
        could link to any file of the user's, which would then be deployed.
        """
        of_models = set(self._offsets).union(*self._offsets.values())
        stores = {real_path(self.root / path).parent for path in self._offsets}
        stores |= {real_path(self.root / path) for path in self.folders}
        for path in paths:
            real, copy = real_path(self.root / path), target / path
            is_own = path in of_models or real.parent in stores or _HUB_STORE in real.parts
            try:
                if is_own and os.path.isfile(real):  # noqa: PTH113 (never raises)
                    copy_file(real, copy)
                else:
                    copy.symlink_to(real, os.path.isdir(real))  # noqa: PTH112
                    self.notes.append(f"{path} stays a link to {real}, and is not a copy")
            except OSError as error:
                raise InputError(f"cannot copy {self.root / path}: {error.strerror}") from error


def is_named_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def copy_file(source: Path, copy: Path) -> None:
    """A new file that is on the disk, and that nobody may read who may not read `source`."""
    copy.touch(_mode(source) | stat.S_IWUSR, exist_ok=False)
    shutil.copyfile(source, copy)
    with copy.open("rb+") as file:
        os.fsync(file.fileno())


def _mode(path: Path) -> int:
    return path.stat().st_mode & 0o777


def _is_entered(real: Path, around: tuple[Path, ...]) -> bool:
    """Whether a link to a folder is copied as one: it stays in the root, or leads to a model."""
    if any(outer.is_relative_to(real) for outer in around):
        return False
    if real.is_relative_to(around[0]):
        return {*real.relative_to(around[0]).parts}.isdisjoint(_RECORDS)
    return any(real.glob("*.onnx"))
