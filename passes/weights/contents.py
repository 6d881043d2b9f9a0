"""Comparing the bytes of weights, a little at a time: external ones never come into memory."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

_CORNER = 8  # elements along each axis
_BAND_BYTES = 16 * 2**20
_MOST_BAND_ROWS = 1024

Bits = npt.NDArray[Any]


def digest(tensor: ir.TensorProtocol) -> bytes:
    if not isinstance(tensor, ir.ExternalTensor):
        return hashlib.sha256(tensor.tobytes()).digest()
    state = hashlib.sha256()
    tensor.tofile(SimpleNamespace(write=state.update))
    return state.digest()


def has_whole_bytes(tensor: ir.TensorProtocol) -> bool:
    """Whether each element is one to eight bytes, so that a part can be read without the rest."""
    return tensor.dtype.bitwidth in (8, 16, 32, 64)


def corner(tensor: ir.TensorProtocol) -> Bits:
    """The first few elements along the last two axes. They tell most weights apart."""
    rank = len(tensor.shape)
    return _reader(tensor)((slice(1),) * (rank - 2) + (slice(_CORNER),) * min(rank, 2))


def bands(tensor: ir.TensorProtocol) -> Iterator[Bits]:
    """All the elements in their stored order, a few at a time."""
    read, length = _reader(tensor, is_flat=True), int(_BAND_BYTES // tensor.dtype.itemsize)
    for start in range(0, tensor.size, length):
        yield read((slice(start, start + length),))


def is_transpose_of(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    """Whether two matrices of mirrored shapes hold the same bits."""
    rows, columns = first.shape.numpy()
    # A mapped file is read in whole pages and more, so both sides' bands must be narrow.
    height, width = (
        max(1, min(_MOST_BAND_ROWS, _BAND_BYTES * length // first.nbytes))
        for length in (rows, columns)
    )
    read_first, read_second = _reader(first), _reader(second)
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            tile = slice(top, top + height), slice(left, left + width)
            if not np.array_equal(read_first(tile), read_second(tile[::-1]).T):
                return False
    return True


def _reader(
    tensor: ir.TensorProtocol, *, is_flat: bool = False
) -> Callable[[tuple[slice, ...]], Bits]:
    """Reads parts as unsigned integers, so that NaN equals itself and -0 does not equal 0."""
    bits, shape = f"u{tensor.dtype.bitwidth // 8}", (-1,) if is_flat else tensor.shape.numpy()
    if not isinstance(tensor, ir.ExternalTensor):
        whole = tensor.numpy().reshape(shape).view(bits)
        return lambda part: whole[part].copy()
    # A copy maps the file afresh: pages stay resident for as long as their mapping lives.
    return lambda part: copy.copy(tensor).numpy().reshape(shape)[part].view(bits).copy()
