"""Operators that select or replace elements by position."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.contents import as_size, contents_of, each
from onnx_memopt.ops.dims import unknown
from onnx_memopt.ops.factors.positions import counts
from onnx_memopt.ops.factors.records import (
    Factor,
    Merge,
    accumulating,
    labels,
    output_rank,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.ops.record import Table, Trait, WorkKind, in_place, on_inputs
from onnx_memopt.ops.shaping import dims_of, element_count, like_input, same_shape


def _gather_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis = attribute(node, "axis", 0) % len(dims)
    return like_input(node, shapes, (*dims[:axis], *dims_of(node, shapes, 1), *dims[axis + 1 :]))


def _gather_nd_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    *outer, depth = dims_of(node, shapes, 1)
    inner = dims_of(node, shapes)[attribute(node, "batch_dims", 0) + depth.value :]
    return like_input(node, shapes, (*outer, *inner))


def _gather_contents(node: ir.Node, shapes: Shapes, _: list[int]) -> Any:
    indices = contents_of(node, shapes, 1)
    hints = np.array([item.hint for item in indices.flat], np.int64).reshape(indices.shape)
    taken = np.asarray(
        np.take(contents_of(node, shapes), hints, attribute(node, "axis", 0)), object
    )
    if all(item.value is not None for item in indices.flat):
        return taken
    return each(lambda item: unknown(as_size(item).hint), taken)


def _looked_up(node: ir.Node, shapes: Shapes, axis: int, **fields: int) -> list[Factor]:
    """An indexed axis of a computed table. What sizes alone select is better taken early."""
    table, indices = node.inputs
    is_large = element_count(shapes, table) > element_count(shapes, node.outputs[0])
    if not is_large or table in shapes.fixed or shapes.elements(indices) is not None:
        return []
    return accumulating(node, shapes, (axis, None), Merge.PICK, **fields)


def _gather(node: ir.Node, shapes: Shapes) -> list[Factor]:
    data = labels(len(proven_dims(node, shapes)))
    axis = attribute(node, "axis", 0) % len(data)
    indices = [f"index {i}" for i in range(len(proven_dims(node, shapes, 1)))]
    result = [*data[:axis], *indices, *data[axis + 1 :]]
    factors = parallel(node, shapes, [data, indices], [result])
    return factors + _looked_up(node, shapes, axis, inner_rank=len(data) - axis - 1)


def _gather_elements(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = output_rank(node, shapes)
    axis = attribute(node, "axis", 0) % rank
    factors = parallel(node, shapes, [labels(rank, [axis]), labels(rank)], [labels(rank)])
    return factors + _looked_up(node, shapes, axis)


def _gather_nd(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims, (*places, _) = proven_dims(node, shapes), proven_dims(node, shapes, 1)
    outer = labels(len(places))
    shared = outer[: attribute(node, "batch_dims", 0)]
    inner = [f"inner {i}" for i in range(output_rank(node, shapes) - len(outer))]
    data = [*shared, *[None] * (len(dims) - len(shared) - len(inner)), *inner]
    # With unequal batches the kernel deals the slices out evenly, whatever axis they are on.
    guards = tuple(zip(dims, places[: len(shared)], strict=False))
    factors = parallel(node, shapes, [data, [*outer, None]], [[*outer, *inner]])
    with_data = [] if shared else [c.factor(node, shapes, c.axis) for c in counts(node, shapes)]
    # The first that fits is taken, and data that is smaller than the result is not worth cutting.
    is_large = element_count(shapes, node.inputs[0]) > element_count(shapes, node.outputs[0])
    factors = [*with_data, *factors] if is_large else [*factors, *with_data]
    for coordinate, axis in enumerate(range(len(shared), len(dims) - len(inner))):
        factors += _looked_up(node, shapes, axis, coordinate=coordinate, inner_rank=len(inner))
    return [dataclasses.replace(factor, guards=factor.guards + guards) for factor in factors]


def _trilu(node: ir.Node, shapes: Shapes) -> list[Factor]:
    term = labels(output_rank(node, shapes))
    shifts: dict[int | None, int] = {len(term) - 2: 1, len(term) - 1: -1}
    return [
        dataclasses.replace(factor, diagonal_shift=shifts.get(factor.outputs[0], 0))
        for factor in parallel(node, shapes, [term], [term])
    ]


TABLE = Table()
TABLE.add(
    "Gather GatherElements GatherND", Trait.READS_IN_PART | Trait.HALF_KERNEL, work=WorkKind.SHUFFLE
)
TABLE.add(
    "Gather",
    Trait.CHEAP,
    shape=_gather_shape,
    contents=_gather_contents,
    factors=_gather,
    work=WorkKind.COPY,
)
TABLE.add(
    "GatherElements",
    shape=lambda node, shapes: like_input(node, shapes, dims_of(node, shapes, 1)),
    factors=_gather_elements,
)
TABLE.add("GatherND", Trait.CHEAP, shape=_gather_nd_shape, factors=_gather_nd)
TABLE.add("Trilu", Trait.CHEAP, shape=same_shape, factors=_trilu)
TABLE.add("Trilu", Trait.OVERWRITES, pairs=in_place(0, only="cpu"))
TABLE.add("Compress", Trait.HALF_KERNEL)
TABLE.add("Compress NonZero", Trait.COPIES_LENGTHS)
TABLE.add("Gather GatherElements GatherND", may_fail=on_inputs(1))
