"""What the search asks of a pass, and what the pass answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.search.further import Further
from onnx_memopt.solvers.planner import Offer, Shared
from onnx_memopt.target.timeline import Timeline


@dataclass(frozen=True)
class Site:
    """One graph of a model, analysed."""

    model: ir.Model
    goal: Goal
    shapes: Shapes
    timeline: Timeline
    floor_bytes: int = 0
    """Nothing is gained by bringing a step below this."""
    further: Sequence[Further] = ()


@dataclass(frozen=True)
class Edit:
    summary: str
    apply: Callable[[], None]
    """Must still work after edits of later steps. The search then sorts the graph."""
    copied: Collection[ir.Node] = ()
    """It lapses if an edit of later steps has left one of these nodes without use."""


@dataclass
class Proposal:
    """A pass's offers for one site. Steps are the site's, and seconds those of one run of it."""

    offers: list[Offer] = field(default_factory=list)
    edits: list[Callable[[], Edit | None]] = field(default_factory=list)
    """For each offer: works out its edit, or that it cannot be made after all."""
    shared: Sequence[Shared] = ()

    def add(self, offer: Offer, edit: Callable[[], Edit | None]) -> None:
        self.offers.append(offer)
        self.edits.append(edit)


@dataclass(frozen=True)
class Refusal:
    """Why a pass leaves a tensor whole."""

    tensor: str
    operator: str
    reason: str
