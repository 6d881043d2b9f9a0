"""One round of the search: a model's offers over all its scopes, and the frontier of those."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Sizes
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.limits import LAYER_NODES, RESOLUTION
from onnx_memopt.ops.kinds import is_if
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Edit, Proposal, Site
from onnx_memopt.search.recipe import Recipe, Rewrite
from onnx_memopt.solvers.planner import Offer, OfferProblem, Shared, frontier
from onnx_memopt.target.control import trip_count
from onnx_memopt.target.timeline import Timeline

Proposers = Mapping[str, Callable[[Site], Proposal]]


@dataclass(frozen=True)
class Selection:
    """Offers that the planner takes together, with its own figures for them."""

    recipe: Recipe
    live_bytes: int
    """Alive at the fullest step, without the weights and the runtime's slack."""
    seconds: float


class Round:
    """The steps of a body stand before the step of the node that holds it."""

    def __init__(
        self, number: int, analysed: AnalysedModel, base: Recipe, covered: Sequence[Sizes]
    ) -> None:
        """`base` is the built recipe that gave the model. `covered` sizes need run no offer."""
        self.number, self.analysed, self.base, self._covered = number, analysed, base, covered
        self._step_bytes: list[int] = []
        self._outputs: list[tuple[int, int]] = []
        self._offers: list[Offer] = []
        self._edits: list[tuple[str, Callable[[], Edit | None]]] = []
        self._shared: list[tuple[dict[int, int], Shared]] = []

    def selections(self, proposers: Proposers, floor_bytes: int) -> list[Selection]:
        """Gather the offers, and give the planner's frontier, from the fastest to the leanest."""
        self._add_scope(proposers, self.analysed.timeline, floor_bytes, held_bytes=0, runs=1)
        if not self._offers:
            return []
        estimate, choices = self.analysed.estimate, frontier(self._problem(), RESOLUTION)
        excess = 0
        if self.base.offers:
            # Around a loop, the planner may count bytes that the runtime does not hold.
            known = min(estimate.peak_bytes, *map(estimate.wrapped_peak_bytes, estimate.wraps()))
            known -= estimate.weight_bytes + estimate.runtime_bytes
            known //= self.analysed.goal.concurrency
            excess = max([0, *(each.peak_bytes - known for each in choices if not each.offers)])
        return [
            Selection(
                Recipe(self.number, each.offers),
                max(each.peak_bytes - excess, 0),
                estimate.seconds + each.added_seconds,
            )
            for each in choices
            if each.offers
        ]

    def with_offers(self, offers: Sequence[int]) -> tuple[ir.Model, tuple[Rewrite, ...]]:
        """A copy of the model with these offers carried out, and what they did."""
        model, rewrites = self.analysed.model, []
        # The last first, since an edit may copy earlier nodes that another one replaces.
        edits = [(self._edits[index][0], self._edits[index][1]()) for index in reversed(offers)]
        with undone_afterwards(model):
            for name, edit in edits:
                if edit and all(node.graph is not None for node in edit.copied):
                    edit.apply()
                    rewrites.append(Rewrite(name, edit.summary))
            model.graph.sort()
            return working_copy(model), tuple(reversed(rewrites))

    def pass_of(self, offer: int) -> str:
        return self._edits[offer][0]

    def sites(self, floor_bytes: int) -> list[Site]:
        timelines = [self.analysed.timeline]
        for timeline in timelines:
            timelines += timeline.body_of.values()
        return [self._site(timeline, floor_bytes) for timeline in timelines]

    def _site(self, timeline: Timeline, floor_bytes: int) -> Site:
        each = self.analysed
        further = [one for one in each.further if one.estimate.goal.sizes not in self._covered]
        return Site(each.model, each.goal, each.shapes, timeline, floor_bytes, further)

    def _add_scope(
        self, proposers: Proposers, timeline: Timeline, floor_bytes: int, held_bytes: int, runs: int
    ) -> None:
        shapes = self.analysed.shapes
        starts: list[int] = []
        for step, node in enumerate(timeline.order):
            starts.append(len(self._step_bytes))
            alive = held_bytes + timeline.live_bytes[step]
            if (body := timeline.body_of.get(node)) and alive > floor_bytes:
                around = held_bytes + _bytes_around(timeline, step)
                trips = runs * trip_count(node, shapes)
                self._add_scope(proposers, body, floor_bytes, around, trips)
                alive -= timeline.scratch_bytes[step]
            self._step_bytes.append(alive - timeline.relaid_bytes[step])
        starts.append(len(self._step_bytes))
        if timeline is self.analysed.timeline:
            makers = ((value.producer(), value) for value in timeline.graph.outputs)
            self._outputs = [
                (starts[timeline.step_of[node]], shapes.nbytes(value) or 0)
                for node, value in makers
                if node is not None and value not in shapes.fixed
            ]

        floor = max(floor_bytes - held_bytes, int(RESOLUTION * held_bytes))
        if timeline.peak_bytes <= floor:
            return
        site = self._site(timeline, floor)
        for name, propose in proposers.items():
            proposal, known = propose(site), len(self._shared)
            for each in proposal.shared:
                spread = {
                    position: nbytes
                    for step, nbytes in enumerate(each.step_bytes)
                    for position in range(starts[step], starts[step + 1])
                }
                readers = [starts[step + 1] - 1 for step in each.readers]
                self._shared.append((spread, Shared((), readers, runs * each.seconds)))
            self._edits += [(name, edit) for edit in proposal.edits]
            self._offers += [
                Offer(
                    range(starts[offer.steps.start], starts[offer.steps.stop]),
                    held_bytes + offer.peak_bytes,
                    runs * offer.added_seconds,
                    frozenset(known + index for index in offer.replaces),
                )
                for offer in proposal.offers
            ]

    def _problem(self) -> OfferProblem:
        steps = range(len(self._step_bytes))
        shared: Sequence[Shared] = [
            dataclasses.replace(each, step_bytes=[spread.get(step, 0) for step in steps])
            for spread, each in self._shared
        ]
        # The arena cannot put a large output where smaller tensors were, so each counts throughout.
        later = [0] * len(steps)
        for position, nbytes in self._outputs:
            later[:position] = [each + nbytes for each in later[:position]]
        own = [
            self._step_bytes[step] + later[step] - sum(each.step_bytes[step] for each in shared)
            for step in steps
        ]
        # Of equal ways, the one with fewer loops: each must gain half the time of a mean step.
        margin = self.analysed.estimate.seconds / (2 * max(len(steps), LAYER_NODES))
        offers = [
            Offer(
                offer.steps,
                offer.peak_bytes + later[offer.steps[-1]],
                offer.added_seconds + margin,
                offer.replaces,
            )
            for offer in self._offers
        ]
        return OfferProblem(own, offers, shared)


def _bytes_around(timeline: Timeline, step: int) -> int:
    """The most bytes that are alive beside a body, while it runs or while its results are read."""
    node, live, scratch = timeline.order[step], timeline.live_bytes, timeline.scratch_bytes
    around = max(live[step] - timeline.body_of[node].peak_bytes, timeline.carried_bytes[step])
    results = filter(None, map(timeline.buffer_of.get, node.outputs))
    ends = [each.last_step for each in results if not is_if(node)]
    return max([around, *(live[end] - scratch[end] for end in ends)])
