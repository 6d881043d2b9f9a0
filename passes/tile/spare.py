"""Which flat loops can give their spare trips an empty batch, on which kernels do no work."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import is_reshape, takes_empty_batch
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.tile.region import Stage

_PADDED_TYPES = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64}


def can_run_empty(stage: Stage, shapes: Shapes, device: str) -> bool:
    """Whether each node cuts only its first axis, and takes a length of zero there."""
    cuts = [*stage.made.values(), *(cut for _, cut in stage.sliced)]
    return (
        device == "cpu"
        and not (stage.reducers or stage.invariants or any(stage.halo))
        and all(cut.axis == 0 and cut.runs == 1 for cut in cuts)
        and all(shapes.dtype(value) in _PADDED_TYPES for value in stage.exports)
        and all(
            placement.factor.is_parallel
            and (has_trait(node, Trait.ELEMENTWISE) or takes_empty_batch(node))
            and inferred_lengths(node, shapes) is not None
            for node, placement in stage.placements.items()
        )
    )


def inferred_lengths(node: ir.Node, shapes: Shapes) -> dict[int, int] | None:
    """What a Reshape's -1 stands for, by its axis, since an empty input does not tell.

    None if that is not the same at every size.
    """
    if not is_reshape(node):
        return {}
    stated, dims = shapes.elements(node.inputs[1]), shapes.dims(node.outputs[0])
    if stated is None or dims is None:
        return None
    unknown = [axis for axis, size in enumerate(stated) if axis and not shapes.is_nonnegative(size)]
    found = {axis: dims[axis].value or 0 for axis in unknown if stated[axis] == -1}
    return found if len(found) == len(unknown) and all(found.values()) else None
