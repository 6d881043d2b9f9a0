"""Where outputs go, so that none takes the place of a file that the run reads or writes."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import onnx

from onnx_memopt.errors import InputError
from onnx_memopt.modelio.atomic import check_writable, is_stream


def output_path(name: str | os.PathLike[str]) -> Path:
    """The file that a user names. `Path` alone would take `new/` for a file called `new`."""
    if os.path.basename(name) in ("", os.curdir, os.pardir):  # noqa: PTH119
        raise InputError(f"cannot write {os.fspath(name)!r}: it names a folder; give a file name")
    return Path(name)


def is_named_ort(path: Path) -> bool:
    """Whether the runtime reads a file of this name in its own format, whatever it holds."""
    return path.name.lower().endswith(".ort")


def model_place(target: Path, source: Path | None, read: Collection[Path]) -> Path:
    """The file that a model saved as `target` replaces. `source` and `read` are the run's inputs.

    A link is followed, unless it is the input: behind that one there is usually a shared cache.
    """
    check_writable(target)
    _refuse_if_among(target, read)
    if source and not replaces(target, source):
        _refuse_if_among(target, [source])
    place = target if source and _entry(source) == _entry(target) else _behind_link(target)
    for path in (target, place):
        kind = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        if is_named_ort(path) or kind not in (None, "protobuf"):
            raise InputError(
                f"cannot write {path}: readers take that suffix for another format; use .onnx"
            )
    return place


def replaces(target: Path, source: Path) -> bool:
    """Whether `target` names the input itself, and not a further link to it."""
    return _entry(target) in (_entry(source), real_path(source))


def data_place(place: Path, target: Path, read: Collection[Path]) -> Path:
    """The first name for weights beside `place` that costs no link and no file in `read`."""
    for number in itertools.count():
        path = place.with_name(f"{place.name}{f'.{number}' if number else ''}.data")
        is_plain = not path.is_symlink() and (path.is_file() or not path.exists())
        link = target.with_name(path.name)
        is_reachable = not os.path.lexists(link) or real_path(link) == real_path(path)
        if is_plain and is_reachable and not any(_is_same(path, other) for other in read):
            break
    return path


def check_side_files(side_files: Iterable[Path], used: Iterable[Path], model: Path | None) -> None:
    """Refuse a summary or report that cannot be written, or would cost a file that is `used`.

    `model` is the model to be written, whose weights may take any of several names.
    """
    taken = list(used)
    places = [model, _behind_link(model)] if model else []
    for place in places:
        taken.append(place)
        with contextlib.suppress(OSError):  # The folder is yet to be made.
            taken += (path for path in place.parent.iterdir() if _is_data_of(path, place))
    for path in side_files:
        if not is_stream(path):
            check_writable(path)
        _refuse_if_among(path, taken)
        if any(_is_data_of(real_path(path), place) for place in places):
            raise InputError(f"cannot write {path}: that name is for the weights of {model}")
        if not is_stream(path):
            taken.append(path)


def _is_data_of(path: Path, model: Path) -> bool:
    pattern = rf"{re.escape(model.name)}(\.\d+)?\.data"
    is_named = re.fullmatch(pattern, path.name, re.IGNORECASE) is not None
    return is_named and real_path(path.parent) == real_path(model.parent)


def _refuse_if_among(output: Path, used: Iterable[Path]) -> None:
    for other in used:
        if _is_same(output, other):
            alias = "" if _entry(output) == _entry(other) else f", as {other}"
            raise InputError(f"cannot write {output}: the command already uses that file{alias}")
        first, second = real_path(output), real_path(other)
        if first in second.parents or second in first.parents:
            raise InputError(f"cannot write {output}: it or {other} would have to be a folder")


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return real_path(first) == real_path(second)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.


def _entry(path: Path) -> Path:
    return real_path(path.parent) / path.name


def _behind_link(path: Path) -> Path:
    return real_path(path) if os.path.islink(path) else path  # noqa: PTH114 (never raises)
