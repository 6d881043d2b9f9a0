"""The one search over the passes that trade time for memory.

The planner turns their offers into a frontier of plans. The few that a goal points to are made and
put through the model of the runtime, which also knows the arena's waste and what loading costs.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import adopt, working_copy
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.canonicalise.quantisers import settled
from onnx_memopt.passes.no_pattern import is_worth_wrapping
from onnx_memopt.passes.rounds import RESOLUTION, Plan, Round, Summaries
from onnx_memopt.search.offers import Proposal, Refusal, Site
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.target.remaining import describe_obstacles
from onnx_memopt.units import MIB

_LEAST_GAIN_BYTES = 4 * MIB
_LEAST_PLANS_MADE, _MOST_PLANS_MADE = 3, 8
_NODES_TO_MAKE = 4000
"""A small graph is quick to make, so more of its plans are tried."""
_MOST_ROUNDS = 3
_WORTH_A_ROUND = 0.75
_NEARLY_FREE = 1.05
_NEIGHBOUR = 1.4
"""How many times more a plan holds that stands in for one that measured too slow."""
_MOST_NOTES = 3


class SearchPass(MemoryPass):
    """A pass that makes offers to the search. Alone, it is the search with only its own."""

    obstacles: Sequence[str] = ()
    """After a call: the largest tensors that are still alive at the peak."""
    changed = False
    """After a call: whether one of this pass's offers was taken."""

    @abc.abstractmethod
    def propose(self, site: Site) -> Proposal:
        """Ways to lower the bytes that are alive in one graph. Nothing is changed yet."""

    def declines(self, model: ir.Model) -> str | None:
        """Why the pass can do nothing for this model, if so."""
        return None

    def prepare(self, site: Site) -> list[str]:
        """Restate nodes in a form that it can make offers for, and say which."""
        return []

    def refusal(self, site: Site, value: ir.Value) -> Refusal | None:
        """Why it can make no offer that frees the value, if it cannot."""
        return None

    def run(self, model: ir.Model, goal: Goal) -> bool:
        search = Search(model, goal, [self])
        point = search.pick(goal)
        self.notes, self.changed = search.notes(point, self), point.plan is not None
        if point.plan is not None:
            adopt(model, point.plan.build())
        self.obstacles = describe_obstacles(estimate_peak(model, goal))
        return self.changed


@dataclass(frozen=True)
class Point:
    """A plan as the model of the runtime sees its result."""

    plan: Plan | None
    """None leaves the model as it is."""
    peak_bytes: int
    time_ratio: float
    """At the target size, or at a further one where that is clearly slower."""
    summaries: Summaries = ()


class Search:
    """The frontier of one sorted model, which it leaves unchanged."""

    def __init__(self, model: ir.Model, goal: Goal, passes: Sequence[SearchPass]) -> None:
        self._goal, self._declined = goal, {each.name: each.declines(model) for each in passes}
        self._passes = [each for each in passes if self._declined[each.name] is None]
        first = Round(settled(working_copy(model, inlined=True), goal.sizes), goal)
        estimate = first.estimate
        self._seconds = max(estimate.seconds, 1e-9)
        self._fixed_bytes = estimate.weight_bytes + estimate.runtime_bytes
        self._floor_bytes = int(RESOLUTION * (self._fixed_bytes + estimate.output_bytes))
        self._further = [dataclasses.replace(goal, sizes=sizes) for sizes in goal.also_at]
        self._further_seconds = [each.seconds for each in first.further]
        self.untouched = self._point(None, first.model, estimate, ())
        count = _NODES_TO_MAKE // (len(first.shapes.facts) + 1)
        self._most_made = min(max(count, _LEAST_PLANS_MADE), _MOST_PLANS_MADE)
        self._points: dict[Plan, Point] = {}

        prepared = [
            (each.name, summary)
            for site in first.sites(self._floor_bytes)
            for each in self._passes
            for summary in each.prepare(site)
        ]
        if prepared:
            first.model.graph.sort()
            first = Round(first.model, goal, summaries=tuple(prepared))
        self._first = first
        self._plans = list(self._plans_from(first))

    def _plans_from(self, current: Round) -> Iterator[Plan]:
        """A later round begins with the best plan that is nearly free, and looks inside it."""
        proposers = {each.name: each.propose for each in self._passes}
        for number in range(1, _MOST_ROUNDS + 1):
            current.gather_offers(proposers, self._floor_bytes)
            yield from (plans := current.plans())
            cheap = [plan for plan in plans if self._ratio(plan) <= _NEARLY_FREE] or plans[:1]
            base = min(cheap, key=self._merit, default=None)
            if base is None or number == _MOST_ROUNDS:
                return
            if current.base and self._merit(base) > _WORTH_A_ROUND * self._merit(current.base):
                return
            # Further sizes make a round much slower, so it must have room to be worth it.
            least_bytes = self._fixed_bytes + current.estimate.output_bytes
            has_room = least_bytes < _WORTH_A_ROUND * self._merit(base)
            if self._further and not (has_room or self._goal.budget_bytes):
                return
            with base.applied() as (model, summaries):
                current = Round(working_copy(model), self._goal, base, summaries)
            self._points[base] = self._point(base, current.model, current.estimate, summaries)

    def _ratio(self, plan: Plan) -> float:
        return plan.seconds / self._seconds

    def _merit(self, plan: Plan) -> float:
        return (self._fixed_bytes + plan.level_bytes) * self._ratio(plan)

    def _point(
        self, plan: Plan | None, model: ir.Model, estimate: Estimate, summaries: Summaries
    ) -> Point:
        """With `no-pattern`, if that pass is going to act."""
        is_wrapped = is_worth_wrapping(estimate, self._goal)
        figures = estimate.wrapped if is_wrapped else estimate
        ratio = figures.seconds / self._seconds
        for goal, seconds in zip(
            self._further if plan else (), self._further_seconds, strict=False
        ):
            further = estimate_peak(model, goal)
            slower = (further.wrapped if is_wrapped else further).seconds / seconds
            ratio = max(ratio, slower) if slower > min(1 + RESOLUTION, goal.max_slowdown) else ratio
        return Point(plan, figures.peak_bytes, ratio, summaries)

    def made(self, plan: Plan) -> Point:
        if plan not in self._points:
            with plan.applied() as (model, summaries):
                estimate = estimate_peak(model, self._goal)
                self._points[plan] = self._point(plan, model, estimate, summaries)
        return self._points[plan]

    def pick(self, goal: Goal) -> Point:
        """Within the time: the fastest point that fits the budget, or else the leanest.

        Without a budget, no point is taken that adds a greater share of time than it saves of
        memory.
        """
        limit, budget_bytes = goal.max_slowdown, goal.budget_bytes
        if budget_bytes is None:
            points = self._lean_points(limit)
            worthwhile = self.untouched.peak_bytes - _LEAST_GAIN_BYTES
            points = [point for point in points if point.peak_bytes <= worthwhile]
            return min([self.untouched, *points], key=_merit)
        if self.untouched.peak_bytes <= budget_bytes:
            return self.untouched
        points = [self.untouched, *self._lean_points(limit)]
        points += self._fitting_points(limit, budget_bytes, points[-1])
        return min(points, key=lambda p: (max(p.peak_bytes, budget_bytes), p.time_ratio))

    def _lean_points(self, limit: float) -> list[Point]:
        """The likeliest plans within the limit. Each one corrects the time of the next."""
        points: list[Point] = []
        plans, delay = self._plans, 0.0
        for _ in range(self._most_made):
            timely = [plan for plan in plans if self._ratio(plan) + delay <= limit]
            # A delay at a further size comes from one kind of loop, and says little of the others.
            fastest = plans[: not points and (not delay or bool(self._further))]
            plan = min(timely or fastest, key=self._merit, default=None)
            if plan is None or any(_merit(point) <= self._merit(plan) for point in points):
                break
            point = self.made(plan)
            delay = point.time_ratio - self._ratio(plan)
            plans = [other for other in plans if other != plan]
            if point.time_ratio <= limit:
                points.append(point)
                # What the arena wastes depends more on the loops than on the size of their tiles.
                plans = [
                    other
                    for other in plans
                    if other.build_kind != plan.build_kind
                    or other.level_bytes < plan.level_bytes
                    or self._is_apart(other, point)
                ]
        return points

    def _fitting_points(self, limit: float, budget_bytes: int, known: Point) -> Iterator[Point]:
        """The fastest plans that likely fit. Each one corrects the waste of the next."""
        for _ in range(_LEAST_PLANS_MADE if known.plan else 0):
            assert known.plan is not None
            waste = max(known.peak_bytes - self._fixed_bytes, 1) / max(known.plan.level_bytes, 1)
            room = (budget_bytes - self._fixed_bytes) / waste
            delay = known.time_ratio - self._ratio(known.plan)
            timely = [plan for plan in self._plans if self._ratio(plan) + delay <= limit]
            best = min(timely, key=lambda p: (max(p.level_bytes, room), p.seconds), default=None)
            if best is not None and (known := self.made(best)).time_ratio <= limit:
                yield known

    def faster_than(self, point: Point, excess_ratio: float) -> Point:
        """The neighbour of a point that measured too slow, by so much of the original's time."""
        if (slow := point.plan) is None:
            return self.untouched
        # The likeliest cause is a cache that does less than priced.
        rounds = dict.fromkeys(plan.round for plan in self._plans)
        least_bytes = _NEIGHBOUR * slow.level_bytes
        doubted = [
            plan
            for each in rounds
            if each.base is None or each.base.level_bytes >= least_bytes  # or its loops stay
            for plan in each.plans(doubt=1)
        ]
        alike = [plan for plan in doubted if plan.level_bytes <= slow.level_bytes] or doubted[-1:]
        limit = min(map(self._ratio, alike), default=0) - excess_ratio
        roomier = [plan for plan in doubted if plan.level_bytes >= least_bytes]
        enough = [plan for plan in roomier if self._ratio(plan) <= limit]
        nearby = enough or [p for p in roomier if p.level_bytes >= _NEIGHBOUR * least_bytes]
        return self.made(min(nearby, key=self._merit)) if nearby else self.untouched

    def other_point(self, goal: Goal, known: Sequence[Point]) -> Point | None:
        """The pick for another goal, unless the planner shows that it is much like a known one."""
        timely = [plan for plan in self._plans if self._ratio(plan) <= goal.max_slowdown]
        best = min(timely, key=self._merit, default=None)
        is_new = best is not None and all(self._is_apart(best, point) for point in known)
        return self.pick(goal) if is_new else None

    def _is_apart(self, plan: Plan, point: Point) -> bool:
        level_bytes = point.plan.level_bytes if point.plan else self._first.timeline.peak_bytes
        low, high = sorted(self._fixed_bytes + n for n in (plan.level_bytes, level_bytes))
        return high - low > max(_LEAST_GAIN_BYTES, 3 * RESOLUTION * high)

    def refusal(self, tensor: str) -> Refusal | None:
        """For a tensor of the model as it was given."""
        found = (
            each.refusal(site, value)
            for site in self._first.sites(0)
            for node in site.timeline.order
            for value in node.outputs
            if value.name == tensor
            for each in self._passes
        )
        return next(filter(None, found), None)

    def notes(self, point: Point, each: SearchPass) -> list[str]:
        """What one pass did at the point, or what kept it from acting."""
        counts = collections.Counter(text for name, text in point.summaries if name == each.name)
        lines = [text if n == 1 else f"{text} ({n} times)" for text, n in counts.items()]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES - 1 :] = [f"and {len(lines) - _MOST_NOTES + 1} more"]
        leaner = (p for p in self._plans if self._is_apart(p, point) and each.name in p.passes)
        level_bytes = point.plan.level_bytes if point.plan else math.inf
        if any(2 * plan.level_bytes < level_bytes for plan in leaner) and not self._is_met(point):
            lines.append("a higher --max-slowdown may save much more")
        return lines or [*filter(None, [self._declined[each.name]])]

    def _is_met(self, point: Point) -> bool:
        return point.peak_bytes <= (self._goal.budget_bytes or 0)


def _merit(point: Point) -> float:
    return point.peak_bytes * point.time_ratio
