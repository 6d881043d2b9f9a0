"""The scale and bias after an exported group norm, folded into the norm's own.

PyTorch writes a Reshape into groups, an instance norm, a Reshape back, a Mul and an Add. Once a
loop has the statistics, a tile needs only the last two, with other constants.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.ops.factors import Combiner
from onnx_memopt.ops.kinds import is_addition, is_multiplication, is_reshape
from onnx_memopt.passes.tile.region import Stage


def affine_after(stage: Stage, norm: ir.Node, shapes: Shapes) -> tuple[ir.Node, ir.Node] | None:
    """The Mul and the Add, if they work by channel, and nothing else reads what comes between."""
    if stage.placements[norm].factor.combiner is not Combiner.MOMENTS:
        return None
    chain = [norm]
    for is_next in (is_reshape, is_multiplication, is_addition):
        value = chain[-1].outputs[0]
        uses = list(value.uses())
        if len(uses) != 1 or uses[0].idx or value in stage.exports or not is_next(uses[0].node):
            return None
        chain.append(uses[0].node)
    _, back, scaling, adding = chain
    grouped, dims = (shapes.dims(node.outputs[0]) or () for node in (norm, back))
    groups, channels = (each[1].value if len(each) > 2 else None for each in (grouped, dims))
    if not (groups and channels) or channels % groups or grouped[0] != dims[0]:
        return None
    by_channel = (channels, *[1] * (len(dims) - 2))
    is_foldable = all(node in stage.placements for node in chain) and all(
        each in shapes.fixed and shapes.concrete(each) in (by_channel, (1, *by_channel))
        for each in (scaling.inputs[1], adding.inputs[1])
    )
    return (scaling, adding) if is_foldable and len(grouped) == 3 else None


def folded_operands(
    outer: Builder,
    shapes: Shapes,
    norm: ir.Node,
    affine: tuple[ir.Node, ir.Node],
    statistics: Sequence[ir.Value],
) -> dict[ir.Node, ir.Value]:
    """The second operands with which the Mul and the Add also do the work of the norm."""
    scaling, adding = affine
    groups = (shapes.concrete(norm.outputs[0]) or ())[1]
    _, channels, *spatial = shapes.concrete(scaling.outputs[0]) or ()
    group_of = np.arange(channels) // (channels // groups)
    places = outer.constant(group_of.reshape(channels, *[1] * (len(spatial) - 1)))
    gain, shift = (
        outer.op("Mul", outer.op("Gather", each, places, axis=1), scaling.inputs[1])
        for each in statistics
    )
    return {scaling: gain, adding: outer.op("Add", shift, adding.inputs[1])}
