"""`release-buffers`: makes the runtime free a dead buffer that it would keep across the peak."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_memopt.emit.hiding import hide_all_sizes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option
from onnx_memopt.target.buffers import waiting_bytes
from onnx_memopt.target.program import Program
from onnx_memopt.target.timeline import Timeline
from onnx_memopt.units import format_bytes


class ReleaseBuffersPass(SearchPass):
    """The runtime keeps a dead buffer for the next tensor of its shape, however far off.

    In each graph where such buffers raise the peak, the shapes are hidden from it.
    """

    name = "release-buffers"
    ranks_selections = True

    def declines(self, model: ir.Model, goal: Goal) -> str | None:
        if goal.flat:
            return "needs a sequence, which --flat forbids"
        opset = model.opset_imports.get("", 0)
        return f"needs opset {FIRST_OPSET}; the model has {opset}" if opset < FIRST_OPSET else None

    def options(self, analysed: AnalysedModel) -> list[Option]:
        estimate = analysed.estimate
        floor_bytes = estimate.weight_bytes + estimate.runtime_bytes + analysed.timeline.peak_bytes
        least_bytes = int(RESOLUTION * floor_bytes)
        wasteful = [
            (timeline, nbytes)
            for timeline, nbytes in _waste(estimate.program.as_branch(), analysed.timeline)
            if nbytes > least_bytes
        ]

        def release() -> list[str]:
            known = analysed.timeline.known.copy()
            for timeline, _ in wasteful:
                # Buffers so small that all of them together could not move the peak may wait.
                small_bytes = least_bytes // len(timeline.buffers)
                hide_all_sizes(analysed.model, timeline, analysed.shapes, known, small_bytes)
            nbytes = format_bytes(max(nbytes for _, nbytes in wasteful))
            return [f"dead buffers that no longer wait across the peak: {nbytes}"]

        return [release] if wasteful else []


def _waste(program: Program, timeline: Timeline) -> Iterator[tuple[Timeline, int]]:
    """For a graph and each of its bodies: how far waiting buffers raise its peak."""
    waiting = zip(program.kernels, waiting_bytes(program), strict=True)
    held = (timeline.live_bytes[kernel.step] + nbytes for kernel, nbytes in waiting)
    yield timeline, max(held, default=0) - timeline.peak_bytes
    for kernel in program.kernels:
        if kernel.body:
            yield from _waste(kernel.body, timeline.body_of[kernel.node])
