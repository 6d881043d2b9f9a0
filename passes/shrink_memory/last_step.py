"""Finding states that are stacked over all steps only for the last to be picked, as Keras does."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.families.layout import squeezed_axes
from onnx_memopt.ops.geometry import END_OF_AXIS, slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, operator_name
from onnx_memopt.passes.shrink_memory.loop_view import LoopView, State, StepOutput
from onnx_memopt.passes.shrink_memory.site import Site


def last_step_readers(
    site: Site, loop: LoopView, states: list[State]
) -> dict[StepOutput, dict[ir.Value, State]]:
    """For each per-step output that need not be stacked, the values that equal a final state."""
    by_next = {state.next: state for state in states}
    found = {}
    for output in loop.outputs:
        if output.value not in by_next or output.axis or output.is_reversed:
            continue
        try:
            picked = [_last_step(site, node) for node in output.stacked.consumers()]
        except NotKnownError:
            continue
        values = [value for value in picked if value is not None]
        if len(values) == len(picked) and not output.stacked.is_graph_output():
            found[output] = dict.fromkeys(values, by_next[output.value])
    return found


def _last_step(site: Site, node: ir.Node) -> ir.Value | None:
    """The value in which the node leaves the last step alone. With no steps, that is an error."""
    shapes, name, result = site.shapes, operator_name(node), node.outputs[0]
    if name == "Gather":
        index = shapes.constant(node.inputs[1])
        is_last = index is not None and index.shape == () and index == -1
        return result if is_last and attribute(node, "axis", 0) == 0 else None
    rank = len(shapes.dims(node.inputs[0]) or ())
    if name != "Slice" or not rank or result.is_graph_output() or len(result.consumers()) != 1:
        return None
    named, squeeze = slices(node, shapes, rank), result.consumers()[0]
    bounds = named.get(0)
    if len(named) != 1 or bounds is None or operator_name(squeeze) != "Squeeze":
        return None
    is_last = bounds[0] == -1 and (bounds[1].value or 0) >= END_OF_AXIS and bounds[2] == 1
    return squeeze.outputs[0] if is_last and squeezed_axes(squeeze, shapes, rank) == [0] else None
