"""Finds the lists to which a Loop appends each step, and which are then stacked."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.graph.dependencies import origin
from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, operand, operator_name


class StackedList(NamedTuple):
    step: ir.Value
    append: ir.Node
    stack: ir.Node


def _only_reader(value: ir.Value, name: str) -> ir.Node | None:
    nodes = [use.node for use in value.uses()]
    is_alone = len(nodes) == 1 and nodes[0].graph is value.graph and not value.is_graph_output()
    return nodes[0] if is_alone and operator_name(nodes[0]) == name else None


def stacked_lists(loop: ir.Node) -> dict[int, StackedList]:
    """By their number among the states: those that begin empty, only grow, and are only stacked."""
    body, found = attribute(loop, "body"), {}
    states = zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=False)
    for number, (first, current, following, last) in enumerate(states):
        maker = first.producer() if first else None
        append = _only_reader(current, "SequenceInsert")
        stack = _only_reader(last, "ConcatFromSequence")
        if (
            (maker and append and stack)
            and operator_name(maker) == "SequenceEmpty"
            and (step := operand(append, 1)) is not None
            and operand(append, 2) is None
            and append.outputs[0] is following
            and not following.uses()
            and list(body.outputs).count(following) == 1
            and attribute(stack, "new_axis")
        ):
            found[number] = StackedList(step, append, stack)
    return found


def runs_to_its_limit(loop: ir.Node, shapes: Shapes) -> bool:
    """Whether a Loop's condition is always true."""
    body = attribute(loop, "body")
    condition = origin(body.outputs[0], lambda node: operator_name(node) == "Identity")
    conditions = [] if condition is body.inputs[1] else [condition]
    conditions += filter(None, [operand(loop, 1)])
    return all(shapes.elements(value) == (ONE,) for value in conditions)
