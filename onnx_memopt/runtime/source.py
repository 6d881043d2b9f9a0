"""The model that a Session is given, as a file and as a graph whose weights stay in that file."""

from __future__ import annotations

import hashlib
import mmap
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_memopt.errors import InputError
from onnx_memopt.modelio import ModelSource, carry, load_model, save_model
from onnx_memopt.modelio.guards import check_model
from onnx_memopt.modelio.load import origin_of
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.modelio.wire import field_header, read_fields
from onnx_memopt.modelio.workspace import workspace_of


class Source:
    """A model's file and graph. A model in memory is written to a temporary folder first."""

    def __init__(self, model: ModelSource) -> None:
        self._is_temporary = False
        self.path = Path(model) if isinstance(model, str | os.PathLike) else self._write(model)
        self.model: ir.Model | None = None
        self.refusal: InputError | None = None
        """Why there is no graph. The runtime may still take the file, as it does its own format."""
        try:
            self.model = _read_without_weights(self.path)
        except InputError as error:
            self.refusal = error

    @property
    def has_data_files(self) -> bool:
        return bool(self._files() - {self.path.resolve()})

    def identity(self) -> Hashable:
        """Equal for two sources only if they hold the same model."""
        if self._is_temporary:
            return tuple(map(_digest, sorted(self.path.parent.glob("model.*"))))
        found = (path.stat() for path in sorted(self._files()) if path.exists())
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found)

    def _files(self) -> set[Path]:
        return {self.path.resolve(), *(origin_of(self.model).data_files if self.model else ())}

    def _write(self, model: bytes | onnx.ModelProto | ir.Model) -> Path:
        path, self._is_temporary = workspace_of(self) / "model.onnx", True
        if isinstance(model, bytes | onnx.ModelProto):
            path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        else:
            save_model(load_model(model), path)
        return path


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_without_weights(path: Path) -> ir.Model:
    """The model, with embedded weights as references into its own file, unread."""
    if not path.is_file():
        return load_model(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            stripped = _strip(data, 0, len(data), onnx.ModelProto.DESCRIPTOR, path.name)
        proto = onnx.ModelProto.FromString(stripped)
        check_model(proto)
        model = carry.to_ir(proto)
    except (OSError, ValueError, LookupError, RecursionError, DecodeError, ir.serde.SerdeError):
        return load_model(path)  # It names the cause.
    for tensor in tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = path.absolute().parent
    return load_model(model)


def _strip(data: mmap.mmap, start: int, end: int, message: Any, location: str) -> bytes:
    """The message of a descriptor, with each large `raw_data` replaced by where it lies."""
    parts, reference = [], onnx.TensorProto()
    for number, head, body, stop in read_fields(data, start, end):
        field = message.fields_by_number.get(number) if stop - body >= mmap.PAGESIZE else None
        inner = field and field.message_type
        if field and field.full_name == "onnx.TensorProto.raw_data":
            reference.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": body, "length": stop - body}.items():
                reference.external_data.add(key=key, value=str(value))
        elif inner and inner.name != "SparseTensorProto":
            stripped = _strip(data, body, stop, inner, location)
            parts += [field_header(number, len(stripped)), stripped]
        else:
            parts.append(data[head:stop])
    return b"".join(parts) + reference.SerializeToString()  # Last, since the last field wins.
