"""Real inputs: read from the files that people have, and checked against the model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_memopt.analysis.interface import is_tensor, required_inputs
from onnx_memopt.analysis.sizes import check_shape, find_input
from onnx_memopt.errors import InputError, first_line

Feed = dict[str, Any]
FeedSource = Mapping[str, Any] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FORMS = "give a .npz file, name:file.npy, name:file.pb or an ONNX test-data folder"


def read_feed(model: ir.Model, source: FeedSource) -> Feed:
    """The checked inputs by name. It may leave some of the model's inputs out."""
    if isinstance(source, Mapping):
        pairs = list(source.items())
    else:
        pairs = [pair for text in _texts(source) for pair in _read(model, text)]
    feed: Feed = {}
    for name, content in pairs:
        value = find_input(model, name)
        if value.name in feed:
            raise InputError(f"input {value.name!r} is given twice")
        feed[value.name or ""] = _checked(value, content)
    return feed


def feed_files(source: FeedSource) -> list[Path]:
    """Every file that `source` may mean, whatever the model's inputs are called."""
    files = []
    for text in [] if isinstance(source, Mapping) else _texts(source):
        for path in map(_path, [text, *(place for _, place in _splits(text))]):
            if os.path.isdir(path):  # noqa: PTH112
                files += [*path.glob("*.[pP][bB]"), *path.glob("test_data_set_0/*.[pP][bB]")]
            elif os.path.exists(path):  # noqa: PTH110
                files.append(path)
    return files


def _texts(source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[str]:
    places = [source] if isinstance(source, str | os.PathLike) else source
    return [os.fspath(place) for place in places]


def _splits(text: str) -> list[tuple[str, str]]:
    return [(text[: match.start()], text[match.end() :]) for match in re.finditer("[:=]", text)]


def _path(place: str) -> Path:
    return Path(place).expanduser() if place.startswith("~/") else Path(place)


def _split_name(model: ir.Model, text: str) -> tuple[str, Path]:
    """Take `name:path` apart. Both may hold colons."""
    if os.path.exists(text):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return "", Path(text)
    splits = _splits(text)
    names = {value.name for value in model.graph.inputs}
    found = [split for split in splits if os.path.exists(split[1])]  # noqa: PTH110
    named = [split for split in found + splits[::-1] if split[0] in names]
    name, place = (named or found or [("", text)])[0]
    return name, _path(place)


def _read(model: ir.Model, text: str) -> list[tuple[str, Any]]:
    name, path = _split_name(model, text)
    try:
        if path.is_dir():
            return _read_test_data(model, path)
        if path.suffix.lower() == ".pb":
            return [_read_proto(model, path, name, None)]
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path} is not a NumPy file; {_FORMS}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                is_named = any(value.name == path.stem for value in model.graph.inputs)
                return [(name or (path.stem if is_named else ""), loaded)]
            if not loaded.files:
                raise InputError(f"{path} holds no arrays")
            if loaded.files == ["arr_0"] or (name and len(loaded.files) == 1):
                return [(name, loaded[loaded.files[0]])]
            return list(loaded.items())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}; {_FORMS}") from error
    except Exception as error:  # NumPy, zipfile, zlib and protobuf share no base class.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are never unpickled; "
                "save plain arrays, and text with `array.astype(str)`"
            ) from error
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _read_test_data(model: ir.Model, folder: Path) -> list[tuple[str, Any]]:
    if (folder / "test_data_set_0").is_dir():
        folder /= "test_data_set_0"
    numbered = {
        int(match[1]): path
        for path in folder.iterdir()
        if (match := re.fullmatch(r"input_(\d+)\.pb", path.name, re.IGNORECASE))
    }
    if not numbered:
        raise InputError(f"{folder} holds no input_0.pb; {_FORMS}")
    return [_read_proto(model, path, "", index) for index, path in sorted(numbered.items())]


def _read_proto(model: ir.Model, path: Path, name: str, position: int | None) -> tuple[str, Any]:
    required = required_inputs(model)
    if position is not None and position < len(required):
        name = required[position].name or ""
    kind = find_input(model, name).type if name else None
    data = path.read_bytes()
    if isinstance(kind, ir.SequenceType):
        sequence = onnx.SequenceProto.FromString(data)
        return name, [_embedded_array(tensor) for tensor in sequence.tensor_values]
    if isinstance(kind, ir.OptionalType):
        optional = onnx.OptionalProto.FromString(data)
        if optional.HasField("sequence_value"):
            return name, [_embedded_array(t) for t in optional.sequence_value.tensor_values]
        has_tensor = optional.HasField("tensor_value")
        return name, _embedded_array(optional.tensor_value) if has_tensor else None
    tensor = onnx.TensorProto.FromString(data)
    is_named = any(value.name == tensor.name for value in model.graph.inputs)
    prefers_own_name = is_named and (position is not None or not name)
    return tensor.name if prefers_own_name else name, _embedded_array(tensor)


def _embedded_array(tensor: onnx.TensorProto) -> Any:
    if tensor.data_location == tensor.EXTERNAL:
        raise ValueError("an input's data must be in the file itself")
    return onnx.numpy_helper.to_array(tensor)


def _checked(value: ir.Value, content: Any) -> Any:
    if not is_tensor(value) or value.dtype is None:
        return content
    wanted = np.dtype(value.dtype.numpy())
    is_plain = isinstance(content, list | tuple | int | float | str)
    try:
        array = np.asarray(content, wanted if is_plain else None)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {value.name!r} is not an array: {first_line(error)}") from error
    if value.dtype == ir.DataType.STRING and array.dtype.kind in "USO":
        texts = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    elif array.dtype.kind == "V" and not array.dtype.names and wanted.isbuiltin != 1:
        # NumPy's files keep the bytes of bfloat16 and the like, but not their type.
        array = array.view(wanted) if array.itemsize == wanted.itemsize else array
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype != wanted:
        name = "str" if value.dtype == ir.DataType.STRING else wanted.name
        raise InputError(
            f"input {value.name!r} takes {name}, not {array.dtype.name}; "
            f"convert it with `.astype({name!r})`"
        )
    check_shape(value, array.shape)
    return np.asarray(array, order="C")


def describe_missing(model: ir.Model, feed: Feed) -> str | None:
    """A note on the inputs that are generated because the user gave only some."""
    missing = [repr(value.name) for value in required_inputs(model) if value.name not in feed]
    if not feed or not missing:
        return None
    return f"generated {', '.join(missing)}, which the given inputs lack"
