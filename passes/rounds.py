"""One round of the search: a model's offers over all its scopes, and the frontier of those."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.flat import written_out
from onnx_memopt.emit.portability import make_portable
from onnx_memopt.emit.skipping import skip_hidden_keys
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import drop_unproven_sizes, working_copy
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.search.further import Further, further_sizes
from onnx_memopt.search.offers import Edit, Proposal, Site
from onnx_memopt.solvers.planner import Offer, Problem, Shared, frontier
from onnx_memopt.target.control import trip_count
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.timeline import Timeline, timeline_of

RESOLUTION = 0.03
"""Peaks that are closer than this share count as equal."""
_TOLL, _STEPS_FOR_A_TOLL = 0.005, 100
"""An offer must gain this share of the time of so many steps, for what it costs small inputs."""

Proposers = Mapping[str, Callable[[Site], Proposal]]
Summaries = tuple[tuple[str, str], ...]
"""The pass and the summary of each edit."""


@dataclass(frozen=True)
class Plan:
    """Offers of one round, on top of the plan that the round began with."""

    round: Round
    offers: tuple[int, ...] = ()
    level_bytes: int = dataclasses.field(default=0, compare=False)
    seconds: float = dataclasses.field(default=0, compare=False)
    """Both as the planner has them."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[tuple[ir.Model, Summaries]]:
        """The round's model as the plan makes it, for as long as the block lasts."""
        model, summaries = self.round.model, list(self.round.summaries)
        # The last first, since an edit may copy earlier nodes that another one replaces.
        edits = [self.round.edit(index) for index in reversed(self.offers)]
        with undone_afterwards(model):
            for name, edit in edits:
                if edit and all(node.graph is not None for node in edit.copied):
                    edit.apply()
                    summaries.insert(len(self.round.summaries), (name, edit.summary))
            model.graph.sort()
            yield model, tuple(summaries)

    def build(self) -> ir.Model:
        with self.applied() as (model, _):
            built = written_out(working_copy(model), self.round.goal)
        skip_hidden_keys(built, self.round.goal)
        make_portable(built, self.round.goal.sizes)
        return built

    @property
    def passes(self) -> set[str]:
        """Those whose offers it takes."""
        earlier = self.round.base.passes if self.round.base else set()
        return earlier | {self.round.pass_of(index) for index in self.offers}

    @property
    def build_kind(self) -> tuple[Round, int]:
        """Equal for plans that likely differ only in the sizes of their tiles."""
        return self.round, len(self.offers)

    def without(self, prefix: Plan) -> Plan:
        """Less the last offer of one of its prefixes, and any later round that builds on it."""
        if prefix.round is not self.round and self.round.base:
            return self.round.base.without(prefix)
        offers = tuple(index for index in self.offers if index != prefix.offers[-1])
        return dataclasses.replace(self, offers=offers)

    def prefixes(self) -> list[Plan]:
        """The plans that lead up to this one, an offer at a time."""
        earlier = self.round.base.prefixes() if self.round.base else []
        return earlier + [Plan(self.round, self.offers[: n + 1]) for n in range(len(self.offers))]


class Round:
    """Owns `model`. The steps of a body stand before the step of the node that holds it."""

    def __init__(
        self, model: ir.Model, goal: Goal, base: Plan | None = None, summaries: Summaries = ()
    ) -> None:
        self.model, self.goal, self.base, self.summaries = model, goal, base, summaries
        self.shapes = infer_shapes(model, goal.sizes)
        drop_unproven_sizes(model.graph, self.shapes)
        self.estimate = estimate_peak(model, goal, self.shapes)
        self.timeline = timeline_of(self.estimate.program, self.shapes)
        self._step_bytes: list[int] = []
        self._outputs: list[tuple[int, int]] = []
        self._offers: list[Offer] = []
        self._edits: list[tuple[str, Callable[[], Edit | None]]] = []
        self._shared: list[tuple[dict[int, int], Shared]] = []

    @functools.cached_property
    def further(self) -> list[Further]:
        return further_sizes(self.model, self.goal, self.estimate.seconds)

    def gather_offers(self, proposers: Proposers, floor_bytes: int) -> None:
        self._add_scope(proposers, self.timeline, floor_bytes, held_bytes=0, runs=1)

    def plans(self, doubt: float = 0.0) -> list[Plan]:
        """The frontier, from the fastest plan to the leanest, with a share of the doubtful time."""
        estimate, choices = self.estimate, frontier(self._problem(doubt), RESOLUTION)
        # Around a loop, the planner may count bytes that the model of the runtime has not found.
        known_bytes = min(estimate.peak_bytes, estimate.wrapped.peak_bytes)
        known_bytes -= estimate.weight_bytes + estimate.runtime_bytes
        levels = (choice.peak_bytes for choice in choices if self.base and not choice.offers)
        excess = max(max(levels, default=0) - known_bytes, 0)
        return [
            Plan(self, each.offers, each.peak_bytes - excess, estimate.seconds + each.added_seconds)
            for each in choices
            if each.offers
        ]

    def edit(self, index: int) -> tuple[str, Edit | None]:
        name, make = self._edits[index]
        return name, make()

    def pass_of(self, index: int) -> str:
        return self._edits[index][0]

    def sites(self, floor_bytes: int) -> list[Site]:
        timelines = [self.timeline]
        for timeline in timelines:
            timelines += timeline.body_of.values()
        return [
            Site(self.model, self.goal, self.shapes, each, floor_bytes, self.further)
            for each in timelines
        ]

    def _add_scope(
        self, proposers: Proposers, timeline: Timeline, floor_bytes: int, held_bytes: int, runs: int
    ) -> None:
        starts: list[int] = []
        for step, node in enumerate(timeline.order):
            starts.append(len(self._step_bytes))
            alive = held_bytes + timeline.live_bytes[step]
            if (body := timeline.body_of.get(node)) and alive > floor_bytes:
                around = held_bytes + _bytes_around(timeline, step)
                trips = runs * trip_count(node, self.shapes)
                self._add_scope(proposers, body, floor_bytes, around, trips)
                alive -= timeline.scratch_bytes[step]
            self._step_bytes.append(alive)
        starts.append(len(self._step_bytes))
        if timeline is self.timeline:
            makers = ((value.producer(), value) for value in timeline.graph.outputs)
            self._outputs = [
                (starts[timeline.step_of[node]], self.shapes.nbytes(value) or 0)
                for node, value in makers
                if node is not None and value not in self.shapes.fixed
            ]

        floor = max(floor_bytes - held_bytes, int(RESOLUTION * held_bytes))
        if timeline.peak_bytes <= floor:
            return
        site = Site(self.model, self.goal, self.shapes, timeline, floor, self.further)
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
                    runs * offer.doubtful_seconds,
                )
                for offer in proposal.offers
            ]

    def _problem(self, doubt: float) -> Problem:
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
        toll = _TOLL * self.estimate.seconds / max(len(steps) / _STEPS_FOR_A_TOLL, 1)
        offers = [
            Offer(
                offer.steps,
                offer.peak_bytes + later[offer.steps[-1]],
                offer.added_seconds + doubt * offer.doubtful_seconds + toll,
                offer.replaces,
            )
            for offer in self._offers
        ]
        return Problem(own, offers, shared)


def _bytes_around(timeline: Timeline, step: int) -> int:
    """Beside a body: what is alive then, or as its results are read, which takes other memory."""
    node, live, scratch = timeline.order[step], timeline.live_bytes, timeline.scratch_bytes
    around = max(live[step] - timeline.body_of[node].peak_bytes, timeline.carried_bytes[step])
    results = filter(None, map(timeline.buffer_of.get, node.outputs))
    ends = [each.last_step for each in results if node.op_type != "If"]
    return max([around, *(live[end] - scratch[end] for end in ends)])
