"""Optimises each model of a folder, into a folder of the same layout."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_IWUSR
from typing import Any

from onnx_memopt.analysis.sizes import listed
from onnx_memopt.errors import InputError, MemoptError, describe_fault
from onnx_memopt.modelio import save_model
from onnx_memopt.modelio.folder_target import FolderTarget
from onnx_memopt.modelio.folders import ModelFolder, copy_file
from onnx_memopt.pipeline.folder_options import Options, as_list, share_options
from onnx_memopt.pipeline.optimize import optimize
from onnx_memopt.progress import Notice, Progress
from onnx_memopt.report.folder import FolderReport, ModelOutcome
from onnx_memopt.validate.bench import make_settings
from onnx_memopt.validate.feed_files import feed_files


def optimize_folder(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    only: str | Iterable[str] = (),
    progress: Progress | None = None,
    **options: Any,
) -> FolderReport:
    """Write a copy of `folder` to `output`, in which each ONNX model needs less memory.

    A model that fails or gains nothing is copied as it was, and the report says why.

    Args:
        folder: It is not changed.
        output: It appears whole or not at all. If it exists, its other files are kept.
        only: Patterns such as `model_q*.onnx`, for the names or paths of the models to optimise.
        progress: Called with a short text as each slow step begins.
        options: The keywords of `optimize`. One that names an input, a dimension or an output
            holds for the models that have it.

    Raises:
        InputError: A folder or an option cannot be used. Nothing is written then.
    """
    if not (os.fspath(folder) and os.fspath(output)):  # `Path` would take the working folder.
        raise InputError("a folder's name is empty")
    source = ModelFolder(Path(folder))
    chosen = _chosen(source, as_list(only))
    if options.get("recipe") and len(chosen) > 1:
        raise InputError("a recipe belongs to one model; choose that with --only")
    own_options = share_options(source.root, chosen, options)
    libraries = make_settings("cpu", own_options[chosen[0]].get("custom_ops") or ()).custom_ops
    read = [*feed_files(options.get("inputs") or ()), *map(Path, libraries)]
    target = FolderTarget(Path(output), source, read)
    progress = progress or (lambda text: None)
    outcomes: dict[Path, ModelOutcome] = {}
    with target.staging() as stage:
        source.make_folders(stage)
        held_back = {*chosen, *source.data_only_of(chosen)}
        source.copy((path for path in source.files if path not in held_back), stage)
        for number, model in enumerate(chosen, 1):
            if twin := _twin(source, model, outcomes):
                outcomes[model] = replace(outcomes[twin], path=model.as_posix())
                if outcomes[twin].is_optimised:
                    copy_file(stage / twin, stage / model)
                continue
            tell = _Headed(f"Model {number} of {len(chosen)}: {model.as_posix()}", progress)
            data_name = _data_name(source, target, model)
            outcomes[model] = _optimize(source, model, stage, data_name, own_options[model], tell)
        progress(f"Writing {output}")
        written = [model for model in chosen if outcomes[model].is_optimised]
        source.copy(sorted(held_back - {*written, *source.data_only_of(written)}), stage)
    models = (outcomes.get(path) or ModelOutcome(path.as_posix()) for path in source.models)
    return FolderReport(tuple(models), tuple(source.notes))


class _Headed:
    """Progress with a heading before its first step."""

    def __init__(self, heading: str, progress: Progress) -> None:
        self._heading, self._progress = Notice(heading), progress
        self.has_begun = False

    def __call__(self, text: str) -> None:
        if not self.has_begun:
            self._progress(self._heading)
        self.has_begun = True
        self._progress(text)


def _optimize(
    source: ModelFolder, model: Path, stage: Path, data_name: str, options: Options, tell: _Headed
) -> ModelOutcome:
    """Optimise one model, and save it under `stage` unless that changes nothing."""
    try:
        result = optimize(source.root / model, progress=tell, **options)
    except Exception as error:
        if not tell.has_begun:  # Before the first step, only the options are looked at.
            raise
        failure = str(error) if isinstance(error, MemoptError) else describe_fault(error)
        return ModelOutcome(model.as_posix(), failure=failure, error_type=type(error))
    is_external = result._goal.external_data
    if is_new := result.report.rewritten or (is_external and not source.data_files(model)):
        for file in save_model(result.model, stage / model, is_external, data_name=data_name):
            with contextlib.suppress(OSError):  # Not every disk has modes.
                file.chmod(file.stat().st_mode & ((source.root / model).stat().st_mode | S_IWUSR))
    return ModelOutcome(model.as_posix(), is_new, result.report)


def _twin(source: ModelFolder, model: Path, done: Iterable[Path]) -> Path | None:
    """The same file under another name beside it: repositories offer one for each processor."""
    first = source.root / model
    for other in done:
        with contextlib.suppress(OSError):  # Each is to report that itself.
            if other.parent == model.parent and filecmp.cmp(first, source.root / other, False):
                return other
    return None


def _data_name(source: ModelFolder, target: FolderTarget, model: Path) -> str:
    """The name that the model's data file had, as loaders fetch it by that, or else a free one."""
    own = [path.name for path in source.data_only_of([model]) if path.parent == model.parent]
    if kept := own if len(own) == 1 else [name for name in own if name.startswith(model.name)]:
        return min(kept)
    names = (f"{model.name}{f'.{number}' if number else ''}.data" for number in itertools.count())
    paths = map(model.with_name, names)
    return next(
        p.name for p in paths if not (os.path.lexists(source.root / p) or target.obstacle(p))
    )


def _chosen(source: ModelFolder, patterns: list[str]) -> list[Path]:
    def matches(model: Path, pattern: str) -> bool:
        names = model.as_posix(), model.name
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    if not source.models:
        raise InputError(f"{source.root} holds no .onnx file; export the model to ONNX first")
    patterns = [Path(pattern).as_posix() for pattern in patterns]
    for pattern in patterns:
        if not any(matches(model, pattern) for model in source.models):
            known = listed([model.as_posix() for model in source.models])
            raise InputError(f"no model matches {pattern!r}; {source.root} holds: {known}")
    return [m for m in source.models if any(matches(m, pattern) for pattern in patterns or ["*"])]
