"""Weights in files beside a model: where they may be, and that they are whole."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PureWindowsPath

import onnx_ir as ir

from onnx_memopt.errors import InputError

_LEAST_EXTERNAL_BYTES = 1024
_LEAST_EXTERNAL_INDEX_BYTES = 65_536


class FileWeight(ir.ExternalTensor):
    """The description of a tensor, with its bytes said to be at `offset` of a file.

    It has no base folder, within which onnx-ir would refuse the hard links that caches make.
    `locate` checks a path that comes from a model.
    """

    def __init__(self, path: Path, offset: int, like: ir.TensorProtocol) -> None:
        super().__init__(
            path.name,
            offset,
            like.nbytes,
            like.dtype,
            shape=ir.Shape(like.shape.numpy()),
            name=like.name or "",
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.file = path

    @property
    def path(self) -> str:
        return str(self.file)


def is_bulky(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor belongs in a data file. The runtime reads no shape constant from one."""
    if tensor.dtype == ir.DataType.STRING:
        return False
    could_be_shape = tensor.dtype == ir.DataType.INT64 and tensor.shape.rank() <= 1
    return tensor.nbytes >= (
        _LEAST_EXTERNAL_INDEX_BYTES if could_be_shape else _LEAST_EXTERNAL_BYTES
    )


def locate(tensor: ir.ExternalTensor, folder: Path) -> FileWeight:
    """Check a stored reference, and bind it to the file that it really means."""
    location = os.fspath(tensor.location)
    portable = PureWindowsPath(location)
    relative = Path(os.path.normpath(location))
    if portable.anchor or relative.parts[:1] in ((), ("..",)) or "\0" in location:
        raise InputError(
            f"the data of tensor {tensor.name!r} is at {location!r}, which is not a file "
            "inside the model's folder"
        )
    try:
        path = Path(os.path.realpath(folder / relative, strict=True))
        status = path.stat()
        is_readable = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
    except OSError as error:
        raise InputError(
            f"cannot read the data file {location!r} beside the model: {error.strerror}"
        ) from error
    if not is_readable:
        raise InputError(f"the data file {location!r} is not a readable, ordinary file")
    offset = tensor.offset or 0
    if tensor.dtype == ir.DataType.STRING or tensor.length not in (None, 0, tensor.nbytes):
        raise InputError(f"the data of tensor {tensor.name!r} does not fit its shape")
    if offset < 0 or offset + tensor.nbytes > status.st_size:
        raise InputError(
            f"the data file {location!r} is cut short: it has {status.st_size:,} bytes, and "
            f"tensor {tensor.name!r} ends at {offset + tensor.nbytes:,}"
        )
    return FileWeight(path, offset, tensor)
