"""Where each tensor between segments lives, at one set of input sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.passes.buffer_share import join_buffers
from onnx_memopt.plan.records import ArenaScratch
from onnx_memopt.runtime.memory import Shape
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.sizing import Sizing
from onnx_memopt.solvers.placement import Block, place


@dataclass(frozen=True)
class ArenaLayout:
    """A value with neither an offset nor a host is allocated when it is made."""

    shapes: Mapping[ir.Value, Shape]
    offsets: Mapping[ir.Value, int]
    hosts: Mapping[ir.Value, ir.Value]
    """Values that live at the address of an input or an output, which each run has anew."""
    scratch: list[ArenaScratch]
    arena_bytes: int
    lower_bound_bytes: int


def lay_out(program: CutModel, sizing: Sizing) -> ArenaLayout:
    liveness, last_segment = program.liveness, len(program.segments) - 1
    hosts: dict[ir.Value, ir.Value] = {}
    members: list[list[ir.Value]] = []
    blocks: list[Block] = []
    for root, values in join_buffers(liveness, sizing.pairs).items():
        bound = [value for value in values if value in sizing.shapes]
        if not bound:
            continue
        outside = [root] if root not in liveness.born else [v for v in bound if v.is_graph_output()]
        if outside:
            hosts.update(dict.fromkeys(bound, outside[0]))
        elif program.device_of(bound[0]) == program.device:
            first = program.segment_of[liveness.order[liveness.born[bound[0]]]]
            ends = (liveness.order[liveness.end(value)] for value in values)
            last = max(program.segment_of.get(node, last_segment) for node in ends)
            members.append(bound)
            blocks.append(Block(sizing.nbytes[bound[0]], first, last))
    blocks += [Block(s.size_bytes, s.first_step, s.last_step) for s in sizing.scratch]
    placement = place(blocks)
    offsets = {v: at for bound, at in zip(members, placement.offsets, strict=False) for v in bound}
    scratch = [
        dataclasses.replace(request, offset=offset)
        for request, offset in zip(sizing.scratch, placement.offsets[len(members) :], strict=True)
    ]
    return ArenaLayout(
        sizing.shapes, offsets, hosts, scratch, placement.height, placement.lower_bound
    )
