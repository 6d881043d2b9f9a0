"""`shrink-memory`: recurrent layers and loops stop working on rows that have finished."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.portability import make_portable
from onnx_memopt.emit.views import settle_views
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import drop_unproven_sizes
from onnx_memopt.graph.roles import NodeRole, has_role
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import operator_name, reads_quantised_matrix
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.shrink_memory import prices
from onnx_memopt.passes.shrink_memory.groups import apply_groups
from onnx_memopt.passes.shrink_memory.kernels import plan_groups
from onnx_memopt.passes.shrink_memory.loop_view import LOOPS
from onnx_memopt.passes.shrink_memory.masked import plan_shrinking
from onnx_memopt.passes.shrink_memory.shrink import apply_shrinking
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Recurrence, describe
from onnx_memopt.passes.shrink_memory.trace import Trace, has_lengths

__all__ = ["ShrinkMemoryPass"]


class ShrinkMemoryPass(MemoryPass):
    """Sorts the rows of a padded batch by length at run time, and skips those that have finished.

    It rewrites LSTM, GRU and RNN nodes that are given lengths, and Loop and Scan nodes whose
    bodies keep the state of a finished row by a mask. `notes` says why any of those was left.
    """

    name = "shrink-memory"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        shapes: Shapes | None = None
        is_modified = False
        for node in _recurrences(model.graph):
            if node.graph is None:  # it joined the groups of an earlier kernel
                continue
            shapes = shapes or infer_shapes(model, goal.sizes)
            try:
                note = _rewrite(model, Recurrence(node, node.graph, shapes), goal)
            except DeclinedError as reason:
                self.notes.append(f"left {describe(node)} as it is: {reason}")
                continue
            if note is not None:
                self.notes.append(note)
                is_modified, shapes = True, None
        if is_modified:
            settle_views(model, goal.sizes)
            make_portable(model, goal.sizes)
        return is_modified


def _recurrences(graph: ir.Graph) -> list[ir.Node]:
    """The recurrences that are not rewritten yet: inner scopes first, each scope in order."""
    holders = (node for node in graph if not has_role(node, NodeRole.SHRUNK))
    inner = [found for node in holders for body in subgraphs(node) for found in _recurrences(body)]
    return inner + [node for node in graph if has_lengths(node) or operator_name(node) in LOOPS]


def _rewrite(model: ir.Model, site: Recurrence, goal: Goal) -> str | None:
    """Rewrite one recurrence and say how. None for a loop that has no masked state."""
    label = describe(site.node)
    if has_lengths(site.node):
        groups = plan_groups(site)
        _check(site, goal, groups.trace, groups.rows, prices.fewest_rows(goal.device))
        drop_unproven_sizes(model.graph, site.shapes)
        apply_groups(model, groups, goal.device)
        others = len(groups.kernels) - 1
        layers = f"{label} and {others} more" if others else label
        return f"{layers}: rows run in groups of similar length"
    shrinking = plan_shrinking(site)
    if shrinking is None:
        return None
    fewest_rows = prices.fewest_rows_of_loop(shrinking, goal)
    _check(site, goal, shrinking.trace, shrinking.rows, fewest_rows)
    drop_unproven_sizes(model.graph, site.shapes)
    apply_shrinking(model, shrinking, fewest_rows)
    return f"{label}: above {fewest_rows} rows, each step computes only those still running"


def _check(site: Recurrence, goal: Goal, trace: Trace, rows: Dim, fewest_rows: int) -> None:
    if goal.flat:
        raise DeclinedError("the rewrite needs loops, which --flat forbids")
    for route in trace.routes:
        if reads_quantised_matrix(route.node, site.shapes):
            raise DeclinedError(f"a copy of {describe(route.node)} would round differently")
    is_half = any(site.shapes.dtype(value) == ir.DataType.FLOAT16 for value in site.node.outputs)
    if is_half and goal.device == "cpu":
        raise DeclinedError("the CPU holds float16 in float32, which a new loop's edge would round")
    if site.shapes.opset < FIRST_OPSET:
        raise DeclinedError(f"the rewrite needs opset {FIRST_OPSET}, not {site.shapes.opset}")
    if (rows.hint or 0) < 2 or (rows.value is not None and rows.value <= fewest_rows):
        raise DeclinedError(f"a batch of {rows.hint or 'unknown size'} has too few rows to sort")
