"""The order of embedded weights in the file, which is their order in the runtime's heap."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.limits import LEAST_GAIN_BYTES
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.passes.weights.savings import is_packed

_LEAST_PACKED_SHARE = 1 / 3


def store_largest_first(graph: ir.Graph, shapes: Shapes, device: str) -> bool:
    """Sort the initializers if the runtime packs many of their bytes. Says whether it did.

    Packing frees each matrix. With small weights between them, the holes are never used again.
    """
    embedded_bytes = {
        value: 0 if isinstance(value.const_value, ir.ExternalTensor) else shapes.nbytes(value) or 0
        for value in graph.initializers.values()
    }
    packed_bytes = sum(
        nbytes
        for value, nbytes in embedded_bytes.items()
        if all(is_packed(use, shapes, device) for use in value.uses())
    )
    ordered = sorted(embedded_bytes, key=lambda value: -embedded_bytes[value])
    least_bytes = max(LEAST_GAIN_BYTES, _LEAST_PACKED_SHARE * sum(embedded_bytes.values()))
    if packed_bytes < least_bytes or ordered == list(embedded_bytes):
        return False
    graph.initializers.clear()
    for value in ordered:
        graph.initializers.add(value)
    return True
