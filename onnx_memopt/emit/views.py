"""Runs of views that end in a static shape, which the runtime fuses into one Reshape.

1.22 to 1.26 then fail to load if a node computes the first Reshape's lengths. And all versions
believe an output's declared shape, which may be that of the export's example alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import cast

import onnx_ir as ir

from onnx_memopt.analysis.interface import declared_dims
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import replace_node
from onnx_memopt.ops.kinds import fuses_with_reshape, is_constant, is_identity, is_reshape
from onnx_memopt.ops.nodes import operand
from onnx_memopt.target.partial_shapes import Operand, PartialShape, infer_partly, merged


def settle_views(model: ir.Model, sizes: Sizes) -> None:
    """Fuse each such run, or keep the runtime from it. Edits a sorted model in place."""
    shapes = functools.cache(lambda: infer_shapes(model, sizes))
    firsts = filter(_has_computed_lengths, model.graph.all_nodes())
    opset = Builder(model).opset
    runs = [(first, *end) for first in firsts if (end := _static_end(first, opset))]
    stale = {
        last
        for _, last, lengths in runs
        if (result := last.outputs[0]) in model.graph.outputs
        if tuple(size.value for size in shapes().dims(result) or ()) != lengths
    }
    for first, last, lengths in runs:
        builder = Builder(model)
        if last.graph is None or first.graph is None:  # it was part of a longer run
            continue
        if last in stale:
            builder.op("Shape", last.inputs[0])  # A second reader ends the run.
            last.graph.insert_after(last, builder.nodes)
        else:
            fused = builder.op("Reshape", first.inputs[0], builder.constant(lengths))
            replace_node(last, builder, fused)


def _static_end(first: ir.Node, opset: int) -> tuple[ir.Node, tuple[int, ...]] | None:
    """The nearest view after a Reshape of which the runtime has all lengths, and those."""
    shape = _declared(first)
    for view in _views_after(first):
        shape = merged(_declared(view), _inferred(view, shape, opset))
        is_static = shape is not None and all(isinstance(n, int) and n > 0 for n in shape)
        if is_static and not is_identity(view):
            return view, cast("tuple[int, ...]", shape)
    return None


def _has_computed_lengths(node: ir.Node) -> bool:
    lengths = operand(node, 1) if is_reshape(node) else None
    maker = None if lengths is None else lengths.producer()
    return maker is not None and maker.graph is node.graph and not is_constant(maker)


def _views_after(view: ir.Node) -> Iterator[ir.Node]:
    """The views in its graph that follow it, each the only reader of the one before."""
    while len(uses := view.outputs[0].uses()) == 1 and not view.outputs[0].is_graph_output():
        ((reader, index),) = uses
        is_view = fuses_with_reshape(reader) or is_identity(reader)
        if index or reader.graph is not view.graph or not is_view:
            return
        yield (view := reader)


def _declared(view: ir.Node) -> PartialShape | None:
    dims = declared_dims(view.outputs[0])
    return None if dims is None else tuple(dims)


def _inferred(view: ir.Node, source: PartialShape | None, opset: int) -> PartialShape | None:
    """The shape that the runtime infers for a view from that of its source."""
    if source is None and not is_reshape(view):
        return None
    operands = [Operand(ir.DataType.FLOAT, (None,) if source is None else source)]
    if (steering := operand(view, 1)) is not None:
        if (tensor := ir.convenience.get_const_tensor(steering)) is None:
            return None
        numbers = tensor.numpy()
        operands.append(Operand(tensor.dtype, numbers.shape, (*numbers.ravel().tolist(),)))
    return infer_partly(view, operands, opset)[0]
