"""A model with its shapes and its estimate, at the target size and at the further ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import drop_unproven_sizes
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.target.timeline import Timeline, timeline_of


@dataclass(frozen=True, eq=False)
class Further:
    """A model at one of the sizes, beside the target, at which it must stay fast."""

    shapes: Shapes
    running: frozenset[ir.Graph]
    """Without the branches that are not taken at this size."""
    estimate: Estimate
    worth: float
    """The seconds at the target size that are the same share of a run as one second here."""


class AnalysedModel:
    """Owns a sorted model. Every edit of that model is undone before a figure is read."""

    def __init__(self, model: ir.Model, goal: Goal) -> None:
        self.model, self.goal = model, goal
        self.shapes = infer_shapes(model, goal.sizes)
        drop_unproven_sizes(model.graph, self.shapes)
        self.estimate = estimate_peak(model, goal, self.shapes)

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.estimate.program, self.shapes)

    @cached_property
    def further(self) -> list[Further]:
        found = []
        for sizes in self.goal.also_at:
            shapes = infer_shapes(self.model, sizes)
            estimate = estimate_peak(self.model, replace(self.goal, sizes=sizes), shapes)
            running = frozenset(running_graphs(self.model.graph, shapes))
            worth = self.estimate.seconds / (estimate.seconds or 1)
            found.append(Further(shapes, running, estimate, worth))
        return found

    @cached_property
    def small(self) -> Estimate:
        """The estimate at the size of a small call."""
        sizes = self.goal.small
        return (
            estimate_peak(self.model, replace(self.goal, sizes=sizes)) if sizes else self.estimate
        )

    @property
    def estimates(self) -> list[Estimate]:
        """At the target size, and then at each further one."""
        return [self.estimate, *(each.estimate for each in self.further)]


def running_graphs(graph: ir.Graph, shapes: Shapes) -> Iterator[ir.Graph]:
    """The graph and its bodies, without the branches that the sizes rule out."""
    yield graph
    for node in graph:
        taken = shapes.taken(node)
        for body in subgraphs(node) if taken is None else [taken]:
            yield from running_graphs(body, shapes)
