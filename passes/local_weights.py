"""Which weights a new subgraph gets for its own, and which it reads from outside."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import weight_of
from onnx_memopt.ops.nodes import is_dequantiser

COPIES_OF_EMBEDDED_FILTERS = 1.2
"""What the runtime holds more, while it loads, for embedded weights inside a subgraph."""

_SMALL_BYTES = 4096


class LocalWeights:
    """Fusions and the fast convolution layout only use constants of their node's own scope.

    Matrices stay outside, where they are packed once for all subgraphs.
    """

    def __init__(self, body: Builder, shapes: Shapes, *, moves_filters: bool) -> None:
        self._body, self._shapes, self._moves_filters = body, shapes, moves_filters
        self._local: dict[ir.Value, ir.Value] = {}

    def local(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        """What `reader` should read for `value` inside the subgraph."""
        source = value
        while (
            value in self._shapes.fixed
            and (maker := source.producer())
            and maker.op_type == "Identity"
        ):
            source = maker.inputs[0] or source
        tensor = weight_of(source) if value in self._shapes.fixed else None
        if tensor is None or not self._shapes.nbytes(value):
            return value
        is_filter = self._moves_filters and reader.op_type in ("Conv", "BatchNormalization")
        # The runtime fails to load a quantised matrix that lies outside the graph that fuses it.
        is_quantised_matrix = is_dequantiser(reader) and len(tensor.shape) <= 2
        if not (is_filter or is_quantised_matrix) and tensor.nbytes > _SMALL_BYTES:
            return value
        if value not in self._local:
            self._local[value] = self._body.weight(tensor, value.name)
        return self._local[value]
