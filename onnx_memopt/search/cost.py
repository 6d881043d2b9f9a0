"""The cost of a recipe, and how a goal ranks costs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from onnx_memopt.goal import DEFAULT_MAX_SLOWDOWN, SMALL_TIME_EXPONENT, Goal, Sizes
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.small_path import SmallPath
from onnx_memopt.target.estimate import Estimate, Wrap

_REQUEST_SECONDS = 1e-4
"""The least that a caller spends around a small call, beside which a microsecond is nothing."""


@dataclass(frozen=True)
class Cost:
    peak_bytes: int
    """On the stock runtime, over loading and several runs, slack included."""
    time_ratios: tuple[float, ...] = (1.0,)
    """Shares of the original's time: at the target size, and then at each further one."""
    small_time_ratio: float = 1.0
    """The same for a small call. The search prices it only where it could decide the pick."""


@dataclass(frozen=True)
class Miss:
    """A cost that the runtime did not bear out."""

    estimated: Cost
    measured: Cost
    least_bytes: int
    """The part of every peak that no tile changes."""

    def corrected(self, cost: Cost) -> Cost:
        """Another recipe's cost. Time is lost on each trip, so larger tiles lose less of it."""
        was, now = self.estimated, self.measured
        tile_bytes = (max(each.peak_bytes - self.least_bytes, 1) for each in (was, cost))
        share = min(operator.truediv(*tile_bytes), 1)
        errors = map(operator.sub, now.time_ratios, was.time_ratios)
        return Cost(
            int(cost.peak_bytes * max(now.peak_bytes / was.peak_bytes * (1 + RESOLUTION), 1)),
            tuple(
                ratio + share * max(e, 0)
                for ratio, e in zip(cost.time_ratios, errors, strict=False)
            ),
            cost.small_time_ratio,
        )


@dataclass(frozen=True)
class Objective:
    """Orders costs by a goal."""

    goal: Goal
    miss: Miss | None = None

    def rank(self, cost: Cost) -> tuple[float, ...]:
        """Lower is better. The limit on time comes first, and then the budget or the trade."""
        goal, cost = self.goal, self.miss.corrected(cost) if self.miss else cost
        excess = max(max(cost.time_ratios) - goal.max_slowdown, 0)
        # However slow small calls get, they do not cost the user a model that fits.
        small = min(max(cost.small_time_ratio / (1 + RESOLUTION), 1), DEFAULT_MAX_SLOWDOWN)
        time = math.prod(cost.time_ratios)
        if goal.budget_bytes is not None:
            return excess, max(cost.peak_bytes, goal.budget_bytes), time * small
        return excess, cost.peak_bytes * time**goal.time_exponent * small**SMALL_TIME_EXPONENT

    def is_met(self, cost: Cost) -> bool:
        """Whether the cost is within the limit and the budget."""
        excess, peak_bytes, *_ = self.rank(cost)
        return not excess and peak_bytes <= (self.goal.budget_bytes or math.inf)


def cost_of(
    analysed: AnalysedModel,
    original: AnalysedModel,
    wrap: Wrap | None = None,
    path: SmallPath | None = None,
    *,
    prices_small: bool = True,
) -> Cost:
    """The one cost function: of a rewritten model, in a wrap or not. `path` is for the wrap."""
    estimate, goal = analysed.estimate, analysed.goal
    path = path if wrap and wrap.has_small_path else None
    small = path.small_inputs(estimate, wrap) if path and wrap else None

    def ratio(sizes: Sizes, at: Callable[[AnalysedModel], Estimate], around: float = 0) -> float:
        now = at(path.original if path and small and small.includes(sizes) else analysed)
        was = at(original).seconds + around
        return ((now.wrapped_seconds if wrap else now.seconds) + around) / was if was else 1.0

    beside = path.original.estimate if path else None
    all_sizes = enumerate((goal.sizes, *goal.also_at))
    return Cost(
        estimate.wrapped_peak_bytes(wrap, beside) if wrap else estimate.peak_bytes,
        tuple(ratio(sizes, functools.partial(_estimate, index)) for index, sizes in all_sizes),
        ratio(goal.small, operator.attrgetter("small"), _REQUEST_SECONDS)
        if goal.small and prices_small
        else 1.0,
    )


def _estimate(index: int, analysed: AnalysedModel) -> Estimate:
    return analysed.estimates[index]
