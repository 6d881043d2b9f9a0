"""Which weights a new subgraph gets for its own, and which it reads from outside."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import origin, subgraphs
from onnx_memopt.graph.editing import copy_node, is_no_op, weight_of
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.target.packing import needs_local_filters, needs_local_quantised
from onnx_memopt.units import PAGE_BYTES


class LocalWeights:
    """Gives a subgraph its own constants, which fusions and the blocked layout need.

    Matrices stay outside, where they are packed once for all subgraphs.
    """

    def __init__(self, body: Builder, shapes: Shapes, *, moves_filters: bool) -> None:
        self._body, self._shapes, self._moves_filters = body, shapes, moves_filters
        self._local: dict[ir.Value, ir.Value] = {}
        self._integers: dict[tuple[tuple[int, ...], bytes], ir.Value] = {}

    def local(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        """What `reader` should read for `value` inside the subgraph."""
        nbytes = self._shapes.nbytes(value) if value in self._shapes.fixed else None
        is_filter = self._moves_filters and needs_local_filters(reader, self._shapes)
        if nbytes is None or not (
            is_filter or needs_local_quantised(reader) or nbytes <= PAGE_BYTES
        ):
            return value
        source = origin(value, lambda node: is_no_op(node, self._shapes))
        if source not in self._local:
            dtype = self._shapes.dtype(source)
            if (tensor := weight_of(source)) is not None:
                self._local[source] = self._weight(tensor, value.name)
            elif dtype and dtype.is_floating_point() and self._folds(source):
                return self._computed(source)
        return self._local.get(source, value)

    def _weight(self, tensor: ir.TensorProtocol, stem: str | None) -> ir.Value:
        """Exporters write thousands of equal axes and lengths, and each costs as much as a node."""
        if tensor.dtype != ir.DataType.INT64 or tensor.nbytes > PAGE_BYTES:
            return self._body.weight(tensor, stem)
        if (key := (tuple(tensor.shape.numpy()), tensor.tobytes())) not in self._integers:
            self._integers[key] = self._body.weight(tensor, stem)
        return self._integers[key]

    def _folds(self, value: ir.Value) -> bool:
        maker = value.producer()
        if maker is None or weight_of(value) is not None:
            return True
        if maker.graph is None or is_dequantiser(maker) or any(subgraphs(maker)):
            return False  # one without a graph is moving in already
        return value in self._shapes.fixed and all(map(self._folds, filter(None, maker.inputs)))

    def _computed(self, value: ir.Value) -> ir.Value:
        """A copy in the subgraph of the nodes that make a constant, which the runtime folds."""
        maker = value.producer()
        if value not in self._local and maker is not None and weight_of(value) is None:
            inputs = [source and self._computed(source) for source in maker.inputs]
            copy = copy_node(self._body, maker, inputs)
            self._local.update(zip(maker.outputs, copy.outputs, strict=True))
        return self._local.get(value, value)
