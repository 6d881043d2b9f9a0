"""A convolution of joined channels as the sum of one for each part, so the join never exists.

The runtime's blocked kernel adds to its output as it goes, so the sum costs no pass of its own.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value, weight_of
from onnx_memopt.ops.nodes import attribute, operator_name
from onnx_memopt.search.offers import Site
from onnx_memopt.target.layout import ACTIVATIONS_AFTER_A_SUM, CHANNEL_BLOCK


def can_split_readers(site: Site, concat: ir.Node) -> bool:
    """Whether the Concat joins known channels, and only convolutions read it."""
    shapes, joined = site.shapes, concat.outputs[0]
    dims = shapes.dims(joined)
    if operator_name(concat) != "Concat" or not dims or attribute(concat, "axis") % len(dims) != 1:
        return False
    widths = [(shapes.dims(part) or dims)[1].value for part in concat.inputs]
    return (
        all(widths)
        and sum(filter(None, widths)) == dims[1].value
        and not joined.is_graph_output()
        and not any(part in shapes.fixed for part in concat.inputs)
        and all(use.idx == 0 and _can_split(site, use.node) for use in joined.uses())
    )


def is_worth_splitting(site: Site, concat: ir.Node) -> bool:
    """Whether the sums move fewer bytes than the join does, and keep the blocked layout."""
    if not can_split_readers(site, concat):
        return False
    shapes, joined = site.shapes, concat.outputs[0]
    parts = [shapes.concrete(part) or (0, 0) for part in concat.inputs]
    sum_bytes = sum(shapes.nbytes(conv.outputs[0]) or 0 for conv in joined.consumers())
    is_aligned = all(len(shape) != 4 or shape[1] % CHANNEL_BLOCK == 0 for shape in parts)
    return is_aligned and 0 < sum_bytes * (len(parts) - 1) <= (shapes.nbytes(joined) or 0)


def _can_split(site: Site, conv: ir.Node) -> bool:
    if operator_name(conv) != "Conv" or conv not in site.timeline.kernels_of:
        return False
    filters = conv.inputs[1]
    fused = {node.op_type for kernel in site.timeline.kernels_of[conv] for node in kernel.fused}
    return (
        filters is not None
        and filters in site.shapes.fixed
        and weight_of(filters) is not None
        and site.shapes.dtype(filters) == ir.DataType.FLOAT
        and attribute(conv, "group", 1) == 1
        and fused <= ACTIVATIONS_AFTER_A_SUM
    )


def split_readers(site: Site, concat: ir.Node) -> None:
    for conv in concat.outputs[0].consumers():
        _split(site, conv, [part for part in concat.inputs if part is not None])


def _split(site: Site, conv: ir.Node, parts: list[ir.Value]) -> None:
    builder, shapes, result = Builder(site.model), site.shapes, conv.outputs[0]
    _, filters, *bias = conv.inputs
    tensor = weight_of(filters) if filters else None
    assert filters is not None and tensor is not None
    ends = np.cumsum([(shapes.concrete(part) or ())[1] for part in parts])
    pieces = np.split(tensor.numpy(), ends[:-1], axis=1)
    # The runtime fuses the sum only if it is told that the shapes are equal.
    shape = [size.value or builder.size_name() for size in shapes.dims(result) or ()]
    total = None
    for part, piece in zip(parts, pieces, strict=True):
        own = builder.weight(ir.tensor(np.ascontiguousarray(piece)), filters.name)
        term = copy_node(builder, conv, [part, own, *(bias if total is None else ())]).outputs[0]
        total = term if total is None else builder.op("Add", term, total)
        for value in (term, total):
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)
            shapes.record(value, shapes.fact(result))
    assert total is not None
    for value in builder.initializers:
        site.timeline.graph.register_initializer(value)
    site.timeline.graph.insert_after(conv, builder.nodes)
    replace_value(result, total)
    if not total.is_graph_output():
        total.shape = ir.Shape(shape)
    remove_unused([conv])
