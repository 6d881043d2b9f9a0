"""Operators that write elements at given positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_memopt.ops.contents import contents_of, numbers_of
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.factors.positions import counts
from onnx_memopt.ops.factors.records import Factor, Gap, Merge, accumulating
from onnx_memopt.ops.facts import Contents, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute
from onnx_memopt.ops.record import KernelCall, Scratch, Table, Trait, WorkKind, in_place, on_inputs
from onnx_memopt.ops.shaping import dims_of, same_shape, stated_dims
from onnx_memopt.ops.signature import letters, signature


def _by_element(node: ir.Node, shapes: Shapes) -> str:
    axes = letters(len(dims_of(node, shapes)), attribute(node, "axis", 0))
    return f"{axes},{axes},{axes}->{axes}"


def _scatter_elements(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    axis = attribute(node, "axis", 0) % len(dims_of(node, shapes))
    updates = accumulating(node, shapes, (None, axis, axis), Merge.RESUME)
    return [*signature(_by_element)["factors"](node, shapes), *updates]


def _scattered_contents(node: ir.Node, shapes: Shapes, shape: Sequence[int]) -> Contents:
    """A vector with some entries replaced, such as a shape with one other length."""
    if len(shape) != 1 or attribute(node, "reduction", "none") != "none":
        raise NotKnownError("a general scatter")
    vector = contents_of(node, shapes).copy()
    vector[numbers_of(contents_of(node, shapes, 1))] = contents_of(node, shapes, 2)
    return vector


def _by_slice(node: ir.Node, shapes: Shapes) -> str:
    """The axes that no index addresses."""
    *outer, depth = dims_of(node, shapes, 1)
    if depth.value is None:
        raise NotKnownError("depth of indices")
    axes = letters(len(dims_of(node, shapes)), *range(depth.value))
    return f"{axes},*,{'_' * len(outer)}{axes[depth.value :]}->{axes}"


def _scatter_nd(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    counted = [count.factor(node, shapes, count.coordinate) for count in counts(node, shapes)]
    factors = [*counted, *signature(_by_slice)["factors"](node, shapes)]
    outer = dims_of(node, shapes, 1)[:-1]
    for axis in range(len(outer)):
        # Where the last update wins, tiles must keep their order.
        if attribute(node, "reduction", "none") != "none" or all(n == 1 for n in outer[:axis]):
            factors += accumulating(node, shapes, (None, axis, axis), Merge.RESUME)
    return factors


def _into_cache(node: ir.Node, shapes: Shapes) -> str:
    axes = letters(len(dims_of(node, shapes)), attribute(node, "axis", -2))
    return f"{axes},{axes},{axes[0]}->{axes}"


def _one_hot(node: ir.Node, shapes: Shapes) -> str:
    axes = letters(len(dims_of(node, shapes)))
    axis = attribute(node, "axis", -1) % (len(axes) + 1)
    return f"{axes},*,*->{axes[:axis]}{{depth}}{axes[axis:]}"


def _depth(node: ir.Node, shapes: Shapes) -> Dim | int:
    if (constant := shapes.constant(node.inputs[1])) is not None:
        return int(constant.item())
    return (shapes.elements(node.inputs[1]) or stated_dims(node, shapes, 1))[0]


def _copied_indices(call: KernelCall) -> int:
    """The kernel checks the indices, and keeps them in 64 bits."""
    return math.prod(call.shape(1)) * ir.DataType.INT64.numpy().itemsize


def _reversed(node: ir.Node, _: Shapes) -> str:
    return "Tn...,n->Tn..." if attribute(node, "batch_axis", 1) else "nT...,n->nT..."


TABLE = Table()
TABLE.add(
    "ReverseSequence ScatterElements ScatterND TensorScatter",
    Trait.HALF_KERNEL,
    shape=same_shape,
    work=WorkKind.SHUFFLE,
)
TABLE.add("ScatterElements TensorScatter", Trait.OVERWRITES, pairs=in_place(0, only="cpu"))
TABLE.add("ScatterElements ScatterND", Trait.WRITES_IN_PART)
TABLE.add(
    "ScatterElements",
    contents=_scattered_contents,
    factors=_scatter_elements,
    scratch={"scratch": Scratch(_copied_indices, is_in_arena=False, size_on_cuda=lambda _: 0)},
)
TABLE.add("ScatterND", factors=_scatter_nd)
TABLE.add("TensorScatter", factors=signature(_into_cache)["factors"], work=WorkKind.COPY)
TABLE.add("OneHot", Trait.CHEAP, **signature(_one_hot, 2, depth=_depth), work=WorkKind.SELECTION)
TABLE.add("ReverseSequence", factors=signature(_reversed)["factors"])
TABLE.add("ReverseSequence ScatterElements ScatterND", may_fail=on_inputs(1))
TABLE.add("TensorScatter", may_fail=on_inputs(2))
