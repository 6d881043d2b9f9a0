"""The HTML report's charts: the data that page.js draws, and the frontier as SVG."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.plan.records import BODIES, ArenaBuffer, ArenaScratch, Plan, ScopePlan
from onnx_memopt.report.findings import name_node
from onnx_memopt.report.summary import Report
from onnx_memopt.target.profile import Profile
from onnx_memopt.units import format_bytes

Json = dict[str, Any]
_WIDTH, _HEIGHT, _MARGIN, _LABEL_WIDTH = 720, 240, 30, 190


def profile_chart(profile: Profile) -> Json:
    scratch = [step.scratch_bytes for step in profile.steps]
    alive, peak = profile.activation_bytes, profile.peak_step
    tensors = []
    for life in sorted(profile.lifetimes, key=lambda life: -life.tensor.nbytes):
        value = life.tensor.value
        name = f"{value.name} ({format_shape(profile.shapes.concrete(value))})"
        tensors.append((life.first_step, life.last_step, life.tensor.nbytes, name))
    return {
        "nodes": [_label(step.node) + ", in a loop" * step.repeated for step in profile.steps],
        "alive": alive,
        "scratch": scratch,
        "top": 0 if peak is None else alive[peak] + scratch[peak],
        "tensors": tensors,
    }


def arena_charts(model: ir.Model, plan: Plan) -> list[Json]:
    """A chart for each scope of the plan that has anything in its arena."""
    graphs: list[list[ir.Node]] = []
    charts = []
    for scope in plan.scopes:
        graph, title = model.graph, "main graph"
        if owner := scope.owner:
            holder = graphs[owner.scope][owner.node]
            bodies = holder.attributes[owner.attribute].value
            graph = bodies if isinstance(bodies, ir.Graph) else bodies[owner.index]
            title = f"{owner.attribute} of {_label(holder)}"
        graphs.append(nodes := list(graph))
        if scope.arena_bytes:
            charts.append({"title": title, **_arena_chart(scope, nodes)})
    return charts


def _arena_chart(scope: ScopePlan, nodes: list[ir.Node]) -> Json:
    steps = {value.name: step for step, i in enumerate(scope.order) for value in nodes[i].outputs}
    kinds = {nodes[pair.node].outputs[pair.output].name: pair.kind for pair in scope.pairs}
    blocks: list[tuple[ArenaBuffer | ArenaScratch, str, list[tuple[int, str, str]]]] = []
    for buffer in scope.buffers:
        values = sorted(
            (steps.get(n, buffer.first_step), n, kinds.get(n, "")) for n in buffer.values
        )
        is_chain = any(how == "overwrite" for _, _, how in values)
        blocks.append((buffer, "chain" if is_chain else "buffer", values))
    for request in scope.scratch:
        name = f"{request.name} of {_label(nodes[request.node])}"
        kind = "body" if request.name == BODIES else "scratch"
        blocks.append((request, kind, [(request.first_step, name, "")]))
    return {
        "arena_bytes": scope.arena_bytes,
        "lower_bound_bytes": scope.lower_bound_bytes,
        "nodes": [_label(nodes[index]) for index in scope.order],
        "blocks": [
            {
                "kind": kind,
                "values": values,
                "offset": block.offset,
                "size": block.size_bytes,
                "first": block.first_step,
                "last": block.last_step,
            }
            for block, kind, values in blocks
        ],
    }


def _label(node: ir.Node) -> str:
    return str(name_node(node))


def frontier_plot(report: Report) -> str:
    """The frontier as an SVG picture: time across, and the peak up a logarithmic scale."""
    rows = report.frontier
    xs = _spread([row.time_ratio for row in rows], 2 * _MARGIN, _WIDTH - _LABEL_WIDTH)
    ys = _spread([math.log(row.peak_bytes or 1) for row in rows], _HEIGHT - 1.5 * _MARGIN, _MARGIN)
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))
    marks = (
        f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" class="{"chosen" * is_chosen}"/>'
        f'<text x="{x + 10:.0f}" y="{y + 4:.0f}">{format_bytes(row.peak_bytes)}, '
        f"{row.time_ratio:.2f}x{', written' * is_chosen}</text>"
        for index, (row, x, y) in enumerate(zip(rows, xs, ys, strict=True))
        for is_chosen in [index == report.chosen_row]
    )
    floor = _HEIGHT - _MARGIN + 5
    return (
        f'<svg id="frontier" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        'aria-label="Peak memory against time">'
        f'<polyline class="axes" points="{_MARGIN},10 {_MARGIN},{floor} {_WIDTH},{floor}"/>'
        f'<text x="{_WIDTH / 2:.0f}" y="{_HEIGHT - 6}">time</text>'
        f'<text transform="translate(20,{_HEIGHT * 0.7:.0f}) rotate(-90)">peak (logarithmic)</text>'
        f'<polyline points="{line}"/>{"".join(marks)}</svg>'
    )


def _spread(numbers: list[float], first: float, last: float) -> list[float]:
    low, extent = min(numbers), max(numbers) - min(numbers)
    return [first + (last - first) * (number - low) / (extent or 1) for number in numbers]
