"""Following the factors of a tensor through the nodes that only regroup or reorder its axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import is_no_op
from onnx_memopt.ops.dims import ONE, Dim, product
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import FIRST_OPSET_OF_ALLOWZERO, attribute, operator_name
from onnx_memopt.ops.record import Trait


@dataclass(frozen=True)
class Label:
    """A factor, as a letter of an einsum names one."""

    name: str
    length: Dim


Layout: TypeAlias = tuple[tuple[Label, ...], ...]
"""For each axis, the factors that are merged in it, the outermost first."""


def layout_of(*axes: Iterable[Label]) -> Layout:
    """A layout of these axes, without the factors of one element."""
    return tuple(tuple(label for label in axis if label.length != ONE) for axis in axes)


def dims_of(layout: Layout) -> Dims:
    return tuple(product(label.length for label in axis) for axis in layout)


def _flat(layout: Layout) -> list[Label]:
    return list(itertools.chain(*layout))


def carried(node: ir.Node, shapes: Shapes, layout: Layout, *, forwards: bool) -> Layout | None:
    """The layout on the node's other side, unless it computes something or splits a factor."""
    if is_no_op(node, shapes):
        return layout
    if operator_name(node) == "Transpose":
        order = list(attribute(node, "perm") or reversed(range(len(layout))))
        return tuple(layout[order[i] if forwards else order.index(i)] for i in range(len(layout)))
    if not has_trait(node, Trait.VIEW):
        return None
    dims = shapes.dims(node.outputs[0] if forwards else node.inputs[0])
    labels, axes = _flat(layout), []
    for length in dims or ():
        counts = range(len(labels) + 1)
        count = next((n for n in counts if product(x.length for x in labels[:n]) == length), None)
        if count is None:
            return None
        axes.append(tuple(labels[:count]))
        labels = labels[count:]
    return None if labels or dims is None else tuple(axes)


def _stages(source: Layout, target: Layout) -> Iterator[tuple[Layout, Layout, Sequence[int]]]:
    """Each stage's input and output, with a permutation unless it is a Reshape."""
    if _flat(source) != _flat(target):
        split, turned = (tuple((label,) for label in _flat(each)) for each in (source, target))
        if source != split:
            yield source, split, ()
        yield split, turned, [split.index(axis) for axis in turned]
        source = turned
    if source != target:
        yield source, target, ()


def can_rearrange(source: Layout, target: Layout, opset: int) -> bool:
    """In an old opset a length of zero copies the input's, which must then be zero as well."""
    return opset >= FIRST_OPSET_OF_ALLOWZERO or all(
        wanted.value or (given is not None and given.divided_exactly(wanted) is not None)
        for before, after, order in _stages(source, target)
        for given, wanted in itertools.zip_longest(dims_of(before), dims_of(after))
        if wanted is not None and not order
    )


def rearranged(builder: Builder, value: ir.Value, source: Layout, target: Layout) -> ir.Value:
    exact = {"allowzero": 1} if builder.opset >= FIRST_OPSET_OF_ALLOWZERO else {}
    for _, after, order in _stages(source, target):
        if order:
            value = builder.op("Transpose", value, perm=order)
        else:
            value = builder.op("Reshape", value, builder.vector(dims_of(after)), **exact)
    return value
