"""A model at the sizes, beside the target, at which it must stay fast."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.target.estimate import estimate_peak


@dataclass(frozen=True, eq=False)
class Further:
    shapes: Shapes
    running: frozenset[ir.Graph]
    """Without the branches that are not taken at this size."""
    seconds: float
    worth: float
    """The seconds at the target size that are the same share of a run as one second here."""


def further_sizes(model: ir.Model, goal: Goal, target_seconds: float) -> list[Further]:
    found = []
    for sizes in goal.also_at:
        shapes = infer_shapes(model, sizes)
        seconds = estimate_peak(model, replace(goal, sizes=sizes), shapes).seconds or 1e-9
        running = frozenset(running_graphs(model.graph, shapes))
        found.append(Further(shapes, running, seconds, target_seconds / seconds))
    return found


def running_graphs(graph: ir.Graph, shapes: Shapes) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        taken = shapes.taken(node)
        for body in subgraphs(node) if taken is None else [taken]:
            yield from running_graphs(body, shapes)
