"""Reads a model into a private, sorted onnx-ir copy, or says in one line why it cannot."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.external_data import convert_tensors_from_external

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.limits import MAX_PROTO_BYTES
from onnx_memopt.modelio import carry
from onnx_memopt.modelio.external import FileWeight, is_bulky, locate
from onnx_memopt.modelio.guards import check_model, describe_cycle
from onnx_memopt.modelio.places import is_named_ort
from onnx_memopt.modelio.serialize import lend_tensors
from onnx_memopt.modelio.walk import attributes, replace_tensors, scopes

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model

_ORIGIN = "onnx_memopt.origin"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
    b"\x80\x02": "a Python pickle, such as a PyTorch checkpoint; export it to ONNX first",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras model; export it to ONNX first",
    b"GGUF": "a GGUF file",
    b"<!doctype": "a web page; the download went wrong",
    b"<html": "a web page; the download went wrong",
}
_OTHER_FORMATS_AT_4 = {
    b"ORTM": "in the runtime's own .ort format; give the .onnx file that it was made from",
    b"TFL3": "a TensorFlow Lite model",
}


@dataclass(frozen=True)
class Origin:
    """The files that a model was read from."""

    path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    other_files: frozenset[Path] = frozenset()
    """What else its run has read: real inputs and libraries."""


def origin_of(model: ir.Model) -> Origin:
    origin: Origin = model.graph.meta.get(_ORIGIN, Origin())
    return origin


def protect(model: ir.Model, files: Iterable[str | os.PathLike[str]]) -> None:
    """Keep `model` and its clones from being saved over `files`."""
    origin = origin_of(model)
    others = origin.other_files | {Path(file).absolute() for file in files}
    model.graph.meta[_ORIGIN] = replace(origin, other_files=others)


def data_files_of(path: Path) -> set[Path]:
    """The files that a stored model refers to, found without building its graph."""
    return {path.parent / place for place in data_offsets_of(path)}


def data_offsets_of(path: Path) -> dict[str, int]:
    """Those files as the model names them, each with the offset of its first tensor."""
    with _naming(path):
        graphs = scopes(_parse(_read(path)))
    held = [attribute.t for scope in graphs for attribute in attributes(scope)]
    held += (t for scope in graphs if isinstance(scope, onnx.GraphProto) for t in scope.initializer)
    found: dict[str, int] = {}
    for entries in ({entry.key: entry.value for entry in t.external_data} for t in held):
        name, offset = entries.get("location"), entries.get("offset", "0")
        if isinstance(name, str) and "\0" not in name:
            start = int(offset) if re.fullmatch("[0-9]{1,18}", str(offset)) else 0
            place = os.path.normpath(name)
            found[place] = min(start, found.get(place, start))
    return {place: at for place, at in found.items() if os.path.isfile(path.parent / place)}  # noqa: PTH113


def has_external_data(model: ir.Model) -> bool:
    """Whether a loaded model came with weights in files beside it."""
    return bool(origin_of(model).data_files)


def load_model(source: ModelSource) -> ir.Model:
    """A sorted copy of `source` for the passes to change. External weights stay on disk."""
    if isinstance(source, ir.Model):
        return _copy(source)
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return _adopt(proto, None)
    if isinstance(source, bytes):
        return _adopt(_parse(source), None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "a model is a path, bytes, a ModelProto or an onnx_ir.Model, "
            f"not {type(source).__name__}"
        )
    path = Path(source)
    with _naming(path):
        proto = _parse(_read(path))
        if is_named_ort(path):
            raise InputError("the runtime takes that suffix for its own format; rename it to .onnx")
        return _adopt(proto, path.absolute())


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read(path: Path) -> bytes:
    try:
        if path.is_dir():
            inside = ", ".join(sorted(map(str, [*path.glob("*.onnx"), *path.glob("*/*.onnx")]))[:5])
            raise InputError(f"a folder, not a model file{inside and '; it holds '}{inside}")
        if path.exists() and not path.is_file():
            raise InputError("not an ordinary file")
        if path.stat().st_size > MAX_PROTO_BYTES:
            raise InputError("over 2 GiB, which no ONNX file can be; is it a model's data file?")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise InputError("not an ONNX model: it is empty")
    head = data[:64]
    for start, formats in ((head.lstrip(), _OTHER_FORMATS), (head[4:], _OTHER_FORMATS_AT_4)):
        for magic, description in formats.items():
            if start.lower().startswith(magic.lower()):
                raise InputError(f"not an ONNX model: it is {description}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError(
            "not a readable ONNX model: it is cut short, damaged, nested too deeply or in another "
            "format"
        ) from error


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    check_model(proto)
    try:
        model = carry.to_ir(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"not a valid ONNX model: {first_line(cause)}") from error
    try:
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except ValueError as error:
        raise InputError(describe_cycle(proto)) from error
    return model


def _adopt(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    def find(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if path is None:
            raise InputError(
                f"tensor {tensor.name!r} is in a data file, and a model in memory has no folder "
                "to look in; give the model's path"
            )
        return locate(tensor, path.parent)

    return _bind(_deserialize(proto), Origin(path), find)


def _copy(source: ir.Model) -> ir.Model:
    """A copy that shares the weights. It goes through a proto, so that the guards apply."""
    proto, lent = lend_tensors(source)

    def find(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        weight = lent[tensor.offset or 0]
        if isinstance(weight, ir.ExternalTensor):
            folder = weight.file.parent if isinstance(weight, FileWeight) else weight.base_dir
            return locate(weight, Path(folder))
        # A wrapper of its own, because renaming a value renames its tensor.
        return ir.LazyTensor(lambda: weight, tensor.dtype, tensor.shape, name=tensor.name)

    return _bind(_deserialize(proto), origin_of(source), find)


def _bind(
    model: ir.Model, origin: Origin, find: Callable[[ir.ExternalTensor], ir.TensorProtocol]
) -> ir.Model:
    """Replace each reference with what `find` makes of it, and note the files that hold them."""
    data_files: set[Path] = set()

    def bind(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.TensorProtoTensor) and (sparse := carry.hidden_sparse(tensor.raw)):
            return carry.SparseWeight(sparse)
        weight = find(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
        if not isinstance(weight, FileWeight):
            return weight
        data_files.add(weight.file)
        return weight if is_bulky(weight) else convert_tensors_from_external([weight])[0]

    replace_tensors(model, bind)
    model.graph.meta[_ORIGIN] = replace(origin, data_files=frozenset(data_files))
    return model
