"""Recurrent kernels."""

from __future__ import annotations

import math
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.factors.records import (
    Carry,
    Combiner,
    Factor,
    Gap,
    Merge,
    State,
    first_output,
    one_axis,
    proven_dims,
)
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NoRuleError, attribute, is_used
from onnx_memopt.ops.record import KernelCall, Scratch, Table, Trait, WorkKind, on_inputs
from onnx_memopt.ops.shaping import element_count

LENGTHS_INPUT = 4
INPUT_BATCH_AXES = {0: 1, LENGTHS_INPUT: 0, 5: 1, 6: 1}  # the steps, their lengths, first states
OUTPUT_BATCH_AXES = (2, 1, 1)


def _factors(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    """The batch, and time. Any output may be left out, so the first does not tell its length."""
    if attribute(node, "layout"):
        raise NoRuleError("with the batch first")
    batch = proven_dims(node, shapes)[1]
    inputs = tuple(
        None if value is None else INPUT_BATCH_AXES.get(i) for i, value in enumerate(node.inputs)
    )
    sizes = [proven_dims(node, shapes, i)[a] for i, a in enumerate(inputs) if a is not None]
    named = zip(node.outputs, OUTPUT_BATCH_AXES, strict=False)
    outputs = tuple(axis if value.name else None for value, axis in named)
    guards = tuple((size, batch) for size in sizes if size != batch)
    return [Factor(inputs, outputs, guards)] * ((batch.hint or 0) > 1) + _time(node, shapes)


def _time(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    """A tile begins in the state that the one before it ended in."""
    if (direction := attribute(node, "direction", "forward")) != "forward":
        return [Gap(0, f"that is {direction}", "needs the last step before it can give the first")]
    if shapes.dtype(node.inputs[0]) != ir.DataType.FLOAT:
        return [Gap(0, "in float16", "would have its state rounded after each tile")]
    steps, batch, _ = proven_dims(node, shapes)
    dims = (ONE, batch, proven_dims(node, shapes, 2)[-1])
    # The hidden state, and an LSTM's cell: outputs 1 and 2, which begin as inputs 5 and 6.
    numbers = (1, 2) if node.op_type == "LSTM" else (1,)
    states = tuple(State(number, dims, LENGTHS_INPUT + number) for number in numbers)
    gives_steps = is_used(node.outputs[0])
    factor = Factor(
        one_axis(node, 0),
        first_output(node, 0 if gives_steps else None),
        combiner=None if gives_steps else Combiner.CARRIED,
        carry=Carry(Merge.RESUME, states, lengths=LENGTHS_INPUT),
    )
    return [factor] if (steps.hint or 0) > 1 else []


def _projections(call: KernelCall) -> int:
    """The input projections of all steps, in one direction."""
    return math.prod(call.shape(0)[:2] + call.shape(1)[1:2]) * call.itemsize


def _unreturned_steps(call: KernelCall) -> int:
    """The states of all steps are kept even if they are no output."""
    return 0 if call.node.outputs[0].name else _projections(call) * call.shape(1)[0]


def _second_direction(call: KernelCall) -> int:
    return _projections(call) if call.shape(1)[:1] == (2,) else 0


def _reversed_copy(call: KernelCall, widths: int) -> int:
    """A reverse direction turns its input (width from W) and its output (from R) around."""
    is_forward = call.node.attributes.get_string("direction", "forward") == "forward"
    return (
        0 if is_forward else math.prod(call.shape(0)[:2] + call.shape(widths)[2:]) * call.itemsize
    )


def _flops(node: ir.Node, shapes: Shapes) -> float:
    weights = sum(element_count(shapes, value) for value in node.inputs[1:3])
    return 2.0 * math.prod((shapes.concrete(node.inputs[0]) or (1,))[:2]) * weights


_GATED = {
    "scratch": Scratch(_projections),
    "second direction": Scratch(_second_direction),
    "reversed input": Scratch(partial(_reversed_copy, widths=1)),
    "reversed output": Scratch(partial(_reversed_copy, widths=2)),
}
TABLE = Table()
TABLE.add(
    "GRU LSTM RNN",
    Trait.RECURRENT | Trait.COPIES_LENGTHS,
    factors=_factors,
    work=WorkKind.PRODUCT,
    flops=_flops,
    matrices=(1, 2),
    may_fail=on_inputs(LENGTHS_INPUT),
)
TABLE.add("RNN", scratch={"scratch": Scratch(_projections), "steps": Scratch(_unreturned_steps)})
TABLE.add("GRU LSTM", scratch=_GATED)
