"""The relative shift: four nodes that move each row one place further than the next.

    [N, W] -> Reshape [W, N] -> Slice off one row -> Reshape [N, W - 1] -> crop the columns

None of the first three can be cut by rows alone. Together they can: on a tile they move each row
by its distance from the tile's end, and the crop makes up for the rows after the tile.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, ZERO, Dim, dim, minimum
from onnx_memopt.ops.factors.records import Factor, Guard, one_axis
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families.slicing import slices
from onnx_memopt.ops.nodes import NotKnownError, operand, operator_name

_FORMS = [["Reshape", "Slice", "Reshape", crop] for crop in ("Slice", "Gather")]
_ROW_AXES = (-2, -1, -1, -2, -2)  # of the source, and of each node's result


def shift_factors(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """The factor along the rows, if the node is part of a relative shift."""
    first: ir.Node | None = node
    for position in range(len(_FORMS[0])):
        if first is None or first.op_type not in _FORMS[1]:
            break
        chain = _chain(first)
        if [*map(operator_name, chain)] in _FORMS and chain[position] is node:
            try:
                return [_factor(chain, position, shapes)]
            except NotKnownError:
                break
        first = first.inputs[0].producer() if first.inputs[0] else None
    return []


def _chain(first: ir.Node) -> list[ir.Node]:
    """The node and those that follow, as long as each is the only reader of the one before."""
    chain = [first]
    while len(chain) < len(_FORMS[0]) and not (value := chain[-1].outputs[0]).is_graph_output():
        uses = [use for use in value.uses() if use.node.op_type not in ("Shape", "Size")]
        if len(uses) != 1 or uses[0].idx or uses[0].node.graph is not first.graph:
            break
        chain.append(uses[0].node)
    return chain


def _factor(chain: list[ir.Node], position: int, shapes: Shapes) -> Factor:
    source, folded, unfolded = (
        shapes.dims(value) or ()
        for value in (chain[0].inputs[0], chain[1].inputs[0], chain[3].inputs[0])
    )
    rank = len(source)
    if rank < 2 or not rank == len(folded) == len(unfolded):
        raise NotKnownError("shape")
    *batch, rows, width = source
    start, _ = _bounds(chain[1], shapes, rank, rank - 2)
    left, right = _columns(chain[3], shapes, rank)
    guards: list[Guard] = [
        *zip(folded, (*batch, width, rows), strict=True),
        *zip(unfolded, (*batch, rows, width - 1), strict=True),
        (start, ONE),
        # Beyond these, a row would go on into its neighbour.
        (minimum(left, right, width - rows - right, 0), ZERO),
    ]
    targets = [shapes.elements(chain[index].inputs[1]) or () for index in (0, 2)]
    sizes = [size for group in (*guards, *targets) for size in group]
    if (
        not all(targets)
        or any(s.is_loose for s in sizes)
        or any(a.hint != b.hint for a, b in guards)
    ):
        raise NotKnownError("lengths")
    node, (before, after) = chain[position], (rank + a for a in _ROW_AXES[position : position + 2])
    is_stated = node.op_type == "Reshape" and targets[position // 2][after] != -1
    return Factor(
        one_axis(node, before),
        (after,),
        tuple((a, b) for a, b in guards if a != b),
        length_entry=(1, after) if is_stated else None,
        shift=tuple(chain),
    )


def _bounds(node: ir.Node, shapes: Shapes, rank: int, axis: int) -> tuple[Dim, Dim]:
    """The start and the end of a Slice along that axis alone."""
    named = slices(node, shapes, rank)
    bounds = named.get(axis)
    is_int64 = shapes.dtype(operand(node, 1)) == ir.DataType.INT64
    if bounds is None or len(named) > 1 or bounds[2] != 1 or not is_int64:
        raise NotKnownError("bounds")
    return bounds[:2]


def _columns(crop: ir.Node, shapes: Shapes, rank: int) -> tuple[Dim, Dim]:
    """The range that holds all the columns that the crop takes."""
    if crop.op_type == "Slice":
        return _bounds(crop, shapes, rank, rank - 1)
    indices = crop.inputs[1]
    is_vector = len(shapes.dims(indices) or ()) == 1 and shapes.dtype(indices) == ir.DataType.INT64
    if indices is not None and is_vector and crop.attributes.get_int("axis") in (-1, rank - 1):
        if indices in shapes.fixed and (tensor := ir.convenience.get_const_tensor(indices)):
            numbers = tensor.numpy()
            return dim(numbers.min(initial=0)), dim(numbers.max(initial=0) + 1)
        if (maker := indices.producer()) is not None and operator_name(maker) == "Range":
            start, limit, step = (shapes.elements(value) for value in maker.inputs)
            if start and limit and step == (ONE,):
                return start[0], limit[0]
    raise NotKnownError("indices")
