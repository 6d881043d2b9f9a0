"""Where the copy of a model's folder goes, so that it appears whole and costs no other file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from onnx_memopt.errors import InputError
from onnx_memopt.modelio.atomic import as_input_error
from onnx_memopt.modelio.folders import ModelFolder, is_named_onnx
from onnx_memopt.modelio.load import data_files_of
from onnx_memopt.modelio.places import real_path
from onnx_memopt.modelio.workspace import locked_folder


class FolderTarget:
    """A place that can take a copy of `source`. Making one refuses any other, before any work.

    `read` are the further files that the run reads.
    """

    def __init__(self, path: Path, source: ModelFolder, read: Collection[Path] = ()) -> None:
        self._path, self._place = path, real_path(path)
        with as_input_error(path):
            # A rename stays on one disk.
            is_apart = os.path.ismount(self._place) or not os.access(self._place.parent, os.W_OK)
            self._home = _nearest(self._place if is_apart else self._place.parent)
            self._check_folders(source)
            self._needed = dict.fromkeys(map(real_path, read), "the command")
            self._needed |= {real_path(source.root / f): str(source.root) for f in source.files}
            self._needed |= self._data_of_kept_models(source)
            for file in source.files:
                if reason := self.obstacle(file):
                    raise InputError(f"cannot write {path / file}: {reason}")

    def obstacle(self, file: Path) -> str | None:
        """Why a file may not be written at this path within the target."""
        entry = real_path(self._path / file.parent) / file.name
        if _is_folder(entry):
            return "a folder has that name"
        return f"{reader} reads that file" if (reader := self._needed.get(entry)) else None

    def _check_folders(self, source: ModelFolder) -> None:
        path = self._path
        if is_named_onnx(path) and not (path.is_dir() or is_named_onnx(source.root)):
            raise InputError(f"cannot write {path}: a folder gives a folder, so name one")
        inputs = {real_path(source.root / folder) for folder in source.folders}
        for folder in source.folders:
            real = real_path(path / folder)
            if not inputs.isdisjoint((real, *real.parents)):
                raise InputError(f"cannot write {path / folder}: it lies in {source.root}")
            if not (nearest := _nearest(real)).is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(f"cannot write {path}: {nearest} is not a writable folder")
            if nearest.stat().st_dev != self._home.stat().st_dev:
                raise InputError(f"cannot write {path} in one step: {nearest} is on another disk")

    def _data_of_kept_models(self, source: ModelFolder) -> dict[Path, str]:
        """With other weights under the same name, such a model would run and be wrong."""
        found, replaced = {}, {self._path / file for file in source.files}
        for folder in source.folders:
            for model in {*(self._path / folder).glob("*.[oO][nN][nN][xX]")} - replaced:
                with contextlib.suppress(InputError):
                    for file in data_files_of(model):
                        found[real_path(file.parent) / file.name] = str(model)
                        found[real_path(file)] = str(model)
        return found

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to make and fill. If the block ends well, it becomes the target or joins it."""
        with as_input_error(self._path), locked_folder(self._home) as stage:
            yield (new := stage / "new")
            self._place.parent.mkdir(parents=True, exist_ok=True)
            # Models leave first and arrive last, so none ever lies among another run's files.
            arriving = sorted(_moves(new, self._place), key=lambda move: _holds_model(move[0]))
            replaced = [path for _, path in reversed(arriving) if os.path.lexists(path)]
            _rename_all([*((path, stage / str(n)) for n, path in enumerate(replaced)), *arriving])


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not path.is_symlink()  # noqa: PTH112 (never raises)


def _holds_model(path: Path) -> bool:
    return any(map(is_named_onnx, path.rglob("*") if _is_folder(path) else [path]))


def _moves(new: Path, place: Path) -> Iterator[tuple[Path, Path]]:
    """The fewest renames that bring all of `new` to `place`."""
    if _is_folder(new) and place.is_dir():
        for entry in sorted(new.iterdir()):
            yield from _moves(entry, place / entry.name)
    elif _is_folder(place):  # It was made while the models were worked on.
        raise InputError(f"cannot write {place}: a folder has that name")
    else:
        yield new, place


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Make each rename, or after a failure none."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            undo.callback(_rename_back, source, target)
            source.rename(target)
        undo.pop_all()


def _rename_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)
