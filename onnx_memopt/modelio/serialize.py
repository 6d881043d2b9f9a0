"""Turns a model into a proto or a file without holding its weights another time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from onnx_memopt.modelio import carry
from onnx_memopt.modelio.external import FileWeight, is_bulky
from onnx_memopt.modelio.walk import replace_tensors
from onnx_memopt.modelio.wire import field_header

Piece = bytes | ir.TensorProtocol

_LENT = "\0lent to onnx_memopt\0"


def serialize_with(
    model: ir.Model, stand_in: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> onnx.ModelProto:
    """The model as a proto in which `stand_in(tensor)` takes the place of each dense tensor."""
    originals: dict[int, tuple[ir.TensorProtocol, ir.TensorProtocol]] = {}

    def swap(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, carry.SparseWeight):
            other: ir.TensorProtocol = ir.TensorProtoTensor(carry.sparse_placeholder(tensor.sparse))
        else:
            other = stand_in(tensor)
        originals[id(other)] = other, tensor
        return other

    try:
        replace_tensors(model, swap)
        return carry.from_ir(model)
    finally:
        replace_tensors(model, lambda tensor: originals.get(id(tensor), (tensor, tensor))[1])


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a self-contained proto: external weights are read into it."""

    def embedded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, name=tensor.name)

    return serialize_with(model, embedded)


def lend_tensors(model: ir.Model) -> tuple[onnx.ModelProto, list[ir.TensorProtocol]]:
    """A small proto whose large tensors are references, with an index into the list as offset."""
    lent: list[ir.TensorProtocol] = []

    def lend(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_bulky(tensor) and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        lent.append(tensor)
        return FileWeight(Path(_LENT), len(lent) - 1, tensor)

    return serialize_with(model, lend), lent


def embedded_pieces(model: ir.Model) -> list[Piece]:
    """The bytes of the model with embedded weights, in which each large tensor is still unread.

    Protobuf's own writer needs two more copies of all the weights.
    """
    proto, lent = lend_tensors(model)
    return _pieces(proto, lent)


def count_bytes(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def write_piece(piece: Piece, file: IO[bytes]) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
    elif hasattr(piece, "tofile"):
        piece.tofile(file)  # Streams external tensors from file to file.
    else:
        file.write(piece.tobytes())


def _pieces(message: Message, lent: Sequence[ir.TensorProtocol]) -> list[Piece]:
    whole = message.SerializeToString()
    if _LENT.encode() not in whole:
        return [whole]
    if isinstance(message, onnx.TensorProto) and message.external_data:
        tensor = lent[int(message.external_data[1].value)]
        message.ClearField("external_data")
        message.ClearField("data_location")
        header = field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        return [message.SerializeToString(), header, tensor]
    pieces: list[Piece] = []
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
            continue
        for item in [value] if isinstance(value, Message | str | bytes) else value:
            inner: list[Piece]
            if isinstance(item, Message):
                inner = _pieces(item, lent)
            else:
                inner = [item.encode() if isinstance(item, str) else item]
            pieces += [field_header(field.number, count_bytes(inner)), *inner]
    return pieces
