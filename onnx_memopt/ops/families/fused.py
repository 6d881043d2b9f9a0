"""The runtime's fused layers of language models, apart from attention."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.factors.records import Factor, parallel, proven_dims
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NoRuleError, attribute, operand
from onnx_memopt.ops.record import KernelCall, Table, Trait, WorkKind, contrib, on_inputs
from onnx_memopt.ops.shaping import dims_of, element_count, same_shape
from onnx_memopt.ops.signature import letters, signature

_ROUTER_WEIGHTS = 14


def _experts(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """The router's rows are those of all the batch, so they are the tokens only in one sequence."""
    if operand(node, _ROUTER_WEIGHTS) is not None:
        raise NoRuleError("with separate router weights")
    guards = tuple((size, ONE) for size in proven_dims(node, shapes)[:-2])
    term = ("rows", None)
    factors = parallel(node, shapes, [term, term], [term])
    return [
        dataclasses.replace(factor, guards=factor.guards + guards)
        for factor in factors
        if factor.inputs[1] is not None and all(size.hint == 1 for size, _ in guards)
    ]


def _expert_flops(node: ir.Node, shapes: Shapes) -> float:
    width = (shapes.concrete(node.inputs[2]) or (0, 0))[1]
    return 4.0 * int(attribute(node, "k", 1)) * width * element_count(shapes, node.inputs[0])


def _expert_rows(call: KernelCall) -> int:
    """The summed result, and one expert's operands, if each gets an equal share of the rows."""
    *rows, width = call.shape()
    experts, inner = call.shape(2)[:2]
    share = attribute(call.node, "k", 1) / experts
    return int(math.prod(rows) * (width + share * (2 * width + 1.5 * inner)) * call.itemsize)


def _by_branch(node: ir.Node, _: Shapes) -> str:
    return "...D,*->...D" if attribute(node, "num_branches") else "...CD,*->...CD"


def _gathered_blocks(node: ir.Node, shapes: Shapes) -> str:
    """Bytes that hold several values each are unpacked along the last axis."""
    rank = len(dims_of(node, shapes))
    axis, data = attribute(node, "gather_axis", 0) % rank, letters(rank).upper()
    result = f"{data[:axis]}...{data[axis + 1 :]}"
    if shapes.dtype(node.inputs[0]) == ir.DataType.UINT8 and axis < rank - 1:
        result = result[:-1] + "{unpacked}"
    return f"{data},...,*,*->{result}"


TABLE = Table()
TABLE.add(
    contrib("MoE QMoE"),
    shape=same_shape,
    factors=_experts,
    work=WorkKind.PRODUCT,
    flops=_expert_flops,
    may_fail=on_inputs(1),  # a NaN picks no expert
)
TABLE.add(contrib("MoE"), matrices=(2, 4), scratch=lambda call: 2 * _expert_rows(call))
TABLE.add(contrib("QMoE"), matrices=(2, 5), scratch=_expert_rows)
TABLE.add(
    contrib("GatherBlockQuantized"),
    Trait.READS_IN_PART,
    **signature(
        _gathered_blocks,
        2,
        unpacked=lambda node, shapes: dims_of(node, shapes)[-1] * (8 // attribute(node, "bits", 4)),
    ),
)
TABLE.add(contrib("GatedAdd"), **signature("...C,...C,..._,*->...C"))
TABLE.add(contrib("ScaledSiLU"), **signature("...,*->..."))
TABLE.add(contrib("BranchwiseRMSNorm GatedRMSNorm"), work=WorkKind.NORMALISATION)
TABLE.add(contrib("GatedRMSNorm"), **signature("...C,_,...C->...C"))
TABLE.add(contrib("BranchwiseRMSNorm"), **signature(_by_branch))
TABLE.add(contrib("LinearAttentionGate"), **signature("...C,_,_,...C->...C,...C"))
TABLE.add(contrib("GatherBlockQuantized"), may_fail=on_inputs(1))
