"""A Loop or a Scan in one form: its states, its per-step outputs and how those are read."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.dependencies import origin
from onnx_memopt.ops.dims import END_OF_AXIS, Dim
from onnx_memopt.ops.families.layout import squeezed_axes
from onnx_memopt.ops.families.slicing import slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, is_used, operator_name
from onnx_memopt.passes.shrink_memory.routes import Indices, Pick
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Recurrence
from onnx_memopt.passes.shrink_memory.trace import Aliases

LOOPS = ("Loop", "Scan")


@dataclass(frozen=True)
class LoopState:
    initial: ir.Value
    current: ir.Value
    next: ir.Value
    final: ir.Value


@dataclass(frozen=True)
class StepOutput:
    value: ir.Value
    stacked: ir.Value
    axis: int = 0
    is_reversed: bool = False


@dataclass(frozen=True)
class LoopView:
    node: ir.Node
    body: ir.Graph
    states: list[LoopState]
    constants: list[LoopState]
    """States that only pass through, as the weights of a TensorFlow loop do."""
    outputs: list[StepOutput]
    """Only those that something reads."""
    aliases: Aliases
    scan_steps: Dim | None
    """The length of a Scan. A Loop has none."""

    @property
    def condition(self) -> ir.Value | None:
        return self.body.outputs[0] if self.scan_steps is None else None


def without_identities(value: ir.Value) -> ir.Value:
    def is_inner_identity(node: ir.Node) -> bool:
        source = node.inputs[0] if operator_name(node) == "Identity" else None
        return source is not None and source.graph is node.graph

    return origin(value, is_inner_identity)


def view_loop(site: Recurrence) -> LoopView:
    node = site.node
    body: ir.Graph = attribute(node, "body")
    is_loop = node.op_type == "Loop"
    first_input, first_output = (2, 1) if is_loop else (0, 0)
    count = len(node.inputs) - first_input - attribute(node, "num_scan_inputs", 0)
    columns = (node.inputs[first_input:], body.inputs[first_input:], body.outputs[first_output:])
    carried = [
        LoopState(initial, current, without_identities(following), final)
        for initial, current, following, final in zip(*columns, node.outputs[:count], strict=False)
        if initial is not None
    ]
    if len(carried) != count or len(node.outputs) != len(body.outputs) - first_output:
        raise DeclinedError("it leaves out some of its body's inputs or outputs")
    constants = [state for state in carried if state.next is state.current]
    aliases: dict[ir.Value, tuple[ir.Value, Pick | None]] = {
        state.current: (state.initial, None) for state in constants
    }
    scan_steps = None if is_loop else _alias_scan_inputs(site, body, count, aliases)

    per_step = zip(body.outputs[first_output + count :], node.outputs[count:], strict=True)
    zeros = [0] * len(node.outputs)
    axes, directions = (attribute(node, f"scan_output_{n}", zeros) for n in ("axes", "directions"))
    outputs = [
        StepOutput(without_identities(value), stacked, axes[index], bool(directions[index]))
        for index, (value, stacked) in enumerate(per_step)
        if is_used(stacked)
    ]
    states = [state for state in carried if state.current not in aliases]
    return LoopView(node, body, states, constants, outputs, aliases, scan_steps)


def _alias_scan_inputs(
    site: Recurrence,
    body: ir.Graph,
    state_count: int,
    aliases: dict[ir.Value, tuple[ir.Value, Pick | None]],
) -> Dim:
    """Describe each scanned input as one step of its tensor. Returns the number of steps."""
    node = site.node
    zeros = [0] * len(node.inputs)
    axes, directions = (attribute(node, f"scan_input_{n}", zeros) for n in ("axes", "directions"))
    lengths: list[Dim] = []
    for index, source in enumerate(node.inputs[state_count:]):
        dims = site.dims(source)
        axis = axes[index] % len(dims)
        lengths.append(dims[axis])
        assert source is not None
        tables = (dims[axis],) if directions[index] else ()
        aliases[body.inputs[state_count + index]] = (source, Pick(axis, Indices.STEP, tables))
    return lengths[0]


def last_step_readers(
    site: Recurrence, loop: LoopView, states: list[LoopState]
) -> dict[StepOutput, dict[ir.Value, LoopState]]:
    """The values that equal a final state, for each per-step output that need not be stacked.

    Keras stacks a state over all steps only to pick the last.
    """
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


def _last_step(site: Recurrence, node: ir.Node) -> ir.Value | None:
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
