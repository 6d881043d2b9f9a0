"""What the search asks of a pass, and what the pass offers in return."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.target.timeline import Timeline


@dataclass(frozen=True)
class HotSpot:
    """At this step of `timeline.graph`, more than `level_bytes` are alive."""

    model: ir.Model
    goal: Goal
    shapes: Shapes
    timeline: Timeline
    step: int
    level_bytes: int


@dataclass(frozen=True)
class Candidate:
    """A rewrite of the steps from `first_step` to `last_step`, priced but not yet made."""

    summary: str
    first_step: int
    last_step: int
    peak_bytes: int
    """The most that will be alive over those steps."""
    added_seconds: float
    """For one run of the scope. Negative if the rewrite saves time too."""
    apply: Callable[[], None]
    """Must still work after candidates for other steps were applied. The search then sorts."""
    freed_byte_steps: int = 0
    """Its share of what goes outside its span, once other spots are treated alike."""
    copied: Collection[ir.Node] = ()
    """Nodes that it copies from outside its span. It lapses if another candidate removes one."""
