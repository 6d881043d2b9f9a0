"""What the search asks of a pass, and what the pass answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.search.analysed import AnalysedModel, Further
from onnx_memopt.solvers.planner import Offer, Shared
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.timeline import Timeline

Option = Callable[[], Sequence[str]]
"""Edits an analysed model as a whole, and says what it did: nothing, if it found no use."""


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
    """The change of the graph that carries out an offer."""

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


class Proposer:
    """The search's side of a pass. Nothing here may depend on the goal's limit or budget."""

    name: ClassVar[str]
    offers_wrap: ClassVar[bool] = False
    yields_to_small_calls: ClassVar[bool] = False
    """Whether its option is left out where it costs a small call more than it saves."""
    ranks_selections: ClassVar[bool] = False
    """Whether its option can change which selection is best, and so is tried with each."""

    def declines(self, model: ir.Model, goal: Goal) -> str | None:
        """Why the pass can do nothing for this model, if so."""
        return None

    def restate(self, site: Site, estimate: Estimate) -> list[str]:
        """Put nodes into a form that offers can be made for, and say which."""
        return []

    def propose(self, site: Site) -> Proposal:
        """Ways to lower the bytes that are alive in one graph. Nothing is changed yet."""
        return Proposal()

    def options(self, analysed: AnalysedModel) -> Sequence[Option]:
        """Edits of a model that has its loops already, of which a recipe takes one at most."""
        return ()

    def refusal(self, site: Site, value: ir.Value) -> Refusal | None:
        """Why it can make no offer that frees the value, if it cannot."""
        return None


def prefix_lengths(saved_bytes: Sequence[int], estimate: Estimate) -> Iterator[int]:
    """How many savings each option takes: up to four steps, each of which could move the peak."""
    least_bytes = RESOLUTION * (estimate.weight_bytes + estimate.activation_bytes)
    step_bytes, pending = max(sum(saved_bytes) / 4, least_bytes), 0
    for count, nbytes in enumerate(saved_bytes, 1):
        pending += nbytes
        if pending >= step_bytes or (count == len(saved_bytes) and pending >= least_bytes):
            yield count
            pending = 0
