"""Gates before weights, which keep the runtime from copying them while it loads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.gates import can_gate, gate
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import declare_shape, weight_of
from onnx_memopt.ops.cost import WorkKind, work_kind
from onnx_memopt.ops.nodes import is_dequantiser


def gate_trigger(model: ir.Model, shapes: Shapes) -> ir.Value | None:
    """An input that gates can wait for."""
    fed = (v for v in model.graph.inputs if not v.is_initializer() and can_gate(v, shapes))
    return next(fed, None)


def _readers(weight: ir.Value, shapes: Shapes) -> Iterator[ir.Node]:
    """The readers of the weight, and of the constants that are computed from it."""
    values = [weight]
    for value in values:
        for node in filter(reads_bytes, value.consumers()):
            yield node
            values += [v for v in node.outputs if v in shapes.fixed and v not in values]


def can_map(weight: ir.Value, shapes: Shapes) -> bool:
    """Whether a gate changes no result. Kernels for other types round otherwise behind one."""
    return (
        weight_of(weight) is not None
        and shapes.dtype(weight) == ir.DataType.FLOAT
        and not any(map(is_dequantiser, _readers(weight, shapes)))
    )


def is_filter(weight: ir.Value, shapes: Shapes) -> bool:
    return any(work_kind(node) is WorkKind.CONVOLUTION for node in _readers(weight, shapes))


def gate_all(model: ir.Model, weights: Iterable[ir.Value], trigger: ir.Value) -> None:
    builders: dict[ir.Graph, Builder] = {}
    for weight in weights:
        tensor, graph = weight_of(weight), weight.graph
        assert tensor is not None and isinstance(graph, ir.Graph)
        uses = [use for use in weight.uses() if reads_bytes(use.node)]
        view = gate(builders.setdefault(graph, Builder(model)), weight, len(tensor.shape), trigger)
        declare_shape(view, tensor.dtype, tensor.shape.numpy())  # Fusions need it.
        for use in uses:
            use.node.replace_input_with(use.idx, view)
    for graph, builder in builders.items():
        graph.extend(builder.nodes)
    model.graph.sort()
