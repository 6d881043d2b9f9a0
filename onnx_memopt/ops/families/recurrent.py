"""Recurrent kernels."""

from __future__ import annotations

import math
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.factors.records import Factor, Term, parallel
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NoRuleError, attribute, is_used
from onnx_memopt.ops.record import KernelCall, Scratch, Table, Trait, WorkKind, one_scratch
from onnx_memopt.ops.shaping import element_count


def _factors(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if attribute(node, "layout") or not node.outputs[0].name or not is_used(node.outputs[0]):
        raise NoRuleError("with the batch first, or without its first output")
    rows: Term = ("rows", None)
    return parallel(node, shapes, [rows, (), (), (), ["rows"], rows, rows], [rows] * 3)


def _projections(call: KernelCall) -> int:
    """The input projections of all steps, in one direction."""
    return math.prod(call.shape(0)[:2] + call.shape(1)[1:2]) * call.itemsize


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


def _examples(rows: int) -> dict[str, int]:
    return {
        f"<hidden_size=4> [H,B,8] [1,{rows},8] [1,{rows},4]{{| _ int32[B]| _ _ [1,B,4]}} ->xx": 1,
        f'<hidden_size=4, direction="bidirectional"> [H,B,8] [2,{rows},8] [2,{rows},4]': 1,
    }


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
)
TABLE.add("RNN", scratch=one_scratch(_projections), examples=_examples(4))
TABLE.add("GRU", scratch=_GATED, examples=_examples(12))
TABLE.add("LSTM", scratch=_GATED, examples=_examples(16))
