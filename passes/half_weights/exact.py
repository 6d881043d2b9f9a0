"""Which float32 weights are exact in 16 bits. They are tested and written a band at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.passes.weights.contents import Bits, bands, corner
from onnx_memopt.passes.weights.duplicates import StoredWeight, replaceable_weights
from onnx_memopt.passes.weights.savings import LEAST_SAVING_BYTES

_FIRST_OPSET_OF_CAST = {ir.DataType.FLOAT16: 6, ir.DataType.BFLOAT16: 13}
_QUIET_BIT = 1 << 22


class HalfTensor(ir.LazyTensor):
    """A float32 tensor in a type of 16 bits. It holds no bytes of its own."""

    def __init__(self, source: ir.TensorProtocol, dtype: ir.DataType) -> None:
        shape = ir.Shape(source.shape.numpy())
        super().__init__(lambda: ir.Tensor(source.numpy().astype(dtype.numpy())), dtype, shape)
        self._source = source

    def tofile(self, file: Any) -> None:
        for bits in bands(self._source):
            file.write(bits.view(np.float32).astype(self.dtype.numpy()).tobytes())


def large_float_weights(model: ir.Model) -> list[StoredWeight]:
    return [
        weight
        for weight in replaceable_weights(model)
        if weight.tensor.dtype == ir.DataType.FLOAT
        and weight.tensor.nbytes // 2 >= LEAST_SAVING_BYTES
    ]


def halved(tensor: ir.TensorProtocol, opset: int) -> HalfTensor | None:
    """The float32 tensor in 16 bits, if a Cast of that opset gives every bit of it back."""
    for dtype, first_opset in _FIRST_OPSET_OF_CAST.items():
        is_likely = opset >= first_opset and _is_exact(corner(tensor), dtype)
        if is_likely and all(_is_exact(bits, dtype) for bits in bands(tensor)):
            return HalfTensor(tensor, dtype)
    return None


def exact_bytes(model: ir.Model) -> int:
    """The stored size of the large float32 weights that are exact in 16 bits."""
    opset = model.opset_imports.get("", 0)
    return sum(w.tensor.nbytes for w in large_float_weights(model) if halved(w.tensor, opset))


def _is_exact(bits: Bits, dtype: ir.DataType) -> bool:
    numbers = bits.view(np.float32)
    with np.errstate(all="ignore"):
        back = numbers.astype(dtype.numpy()).astype(np.float32)
    # A processor sets the quiet bit of a NaN that it widens.
    are_quiet = (bits[np.isnan(numbers)] & _QUIET_BIT).all()
    return bool(are_quiet) and np.array_equal(back.view(bits.dtype), bits)
