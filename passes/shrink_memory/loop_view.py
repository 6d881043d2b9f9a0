"""One description of Loop and Scan."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.nodes import attribute, is_used, operator_name
from onnx_memopt.passes.shrink_memory.routes import Indices, Pick
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Site
from onnx_memopt.passes.shrink_memory.trace import Aliases

LOOPS = ("Loop", "Scan")


@dataclass(frozen=True)
class State:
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
    states: list[State]
    constants: list[State]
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
    while (node := value.producer()) is not None and operator_name(node) == "Identity":
        source = node.inputs[0]
        if source is None or source.graph is not value.graph:
            break
        value = source
    return value


def view_loop(site: Site) -> LoopView:
    node = site.node
    body: ir.Graph = attribute(node, "body")
    is_loop = node.op_type == "Loop"
    first_input, first_output = (2, 1) if is_loop else (0, 0)
    count = len(node.inputs) - first_input - attribute(node, "num_scan_inputs", 0)
    columns = (node.inputs[first_input:], body.inputs[first_input:], body.outputs[first_output:])
    carried = [
        State(initial, current, without_identities(following), final)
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
    site: Site,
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
