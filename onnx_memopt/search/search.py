"""The one search for a recipe.

The planner turns the passes' offers into selections. Those that a goal points to are built and
given their cost, which also knows the arena's slack and what loading takes. The best is then tried
with each pass's options. No clock takes part.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.limits import CLEAR_FACTOR, CLEAR_TIME_SHARE, LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.cost import Cost, Miss, Objective, cost_of
from onnx_memopt.search.offers import Proposal, Proposer, Refusal, Site
from onnx_memopt.search.recipe import Choice, Recipe, Rewrite
from onnx_memopt.search.recipes import Recipes, Watch
from onnx_memopt.search.rounds import Round, Selection
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.small_inputs import SHARE_OF_PEAK

_EFFORT_NODES, _MOST_TRIES = 6000, 8
"""Selections are built until so many nodes are analysed, which takes about three seconds."""


@dataclass(frozen=True)
class Candidate:
    """A recipe that has been built, with its cost."""

    recipe: Recipe
    cost: Cost
    estimate: Estimate
    """Of its model before the wrap."""


class Search:
    """The recipes of one sorted model, which it leaves unchanged."""

    def __init__(
        self,
        model: ir.Model,
        goal: Goal,
        proposers: Sequence[Proposer],
        *,
        original: AnalysedModel | None = None,
        restates: bool = True,
        watch: Watch = contextlib.nullcontext,
    ) -> None:
        """Times are shares of the `original`'s, if the model has been changed already."""
        self._declined = {each.name: each.declines(model, goal) for each in proposers}
        self._proposers = [each for each in proposers if self._declined[each.name] is None]
        self._goal, self._watch = goal, watch
        self.start = AnalysedModel(working_copy(model, inlined=True), goal)
        self.recipes = Recipes(self.start, self._proposers, watch)
        self._original = original or self.start
        nodes = sum(1 for _ in self.start.model.graph.all_nodes()) * (1 + len(goal.also_at))
        self._tries = min(max(_EFFORT_NODES // (nodes + 1), 1), _MOST_TRIES)
        self._candidates: dict[Recipe, Candidate] = {}
        self._tried: dict[Selection, Cost] = {}
        self._faster_choices: list[Choice] = []
        self._first = self.recipes.rounds[0]

        firsts = [self.recipes.rounds[0]]
        if restates and (restated := self._restated()):
            self._first = restated
            firsts = [restated, *firsts * (self._tries == _MOST_TRIES)]
        self._plan(firsts)
        for selection in self.recipes.selections:
            if not selection.recipe.offers:
                self._try(selection, Objective(goal))

    @property
    def least_bytes(self) -> int:
        """The part of the peak that no tile changes."""
        estimate = self._first.analysed.estimate
        return (
            estimate.weight_bytes
            + estimate.runtime_bytes
            + self._goal.concurrency * estimate.output_bytes
        )

    def _restated(self) -> Round | None:
        # The start's own model is restated, to spare an analysis where nothing is.
        first, rewrites = self.recipes.rounds[0], []
        with undone_afterwards(self.start.model):
            for site in first.sites(int(RESOLUTION * self.least_bytes)):
                for each in self._proposers:
                    with self._watch(each.name):
                        rewrites += [
                            Rewrite(each.name, text)
                            for text in each.restate(site, self.start.estimate)
                        ]
            if not rewrites:
                return None
            self.start.model.graph.sort()
            restated = AnalysedModel(working_copy(self.start.model), self._goal)
        return self.recipes.add_round(restated, Recipe(rewrites=tuple(rewrites)))

    def _plan(self, rounds: Sequence[Round]) -> None:
        """A later round begins with the best selection that is nearly free, and looks inside it."""
        proposers = {each.name: functools.partial(self._propose, each) for each in self._proposers}
        floor_bytes, earlier = int(RESOLUTION * self.least_bytes), math.inf
        while True:
            found = [each for one in rounds for each in one.selections(proposers, floor_bytes)]
            self.recipes.selections += found
            # Dearer loops would leave a tight limit no room for those inside them.
            most_seconds = (1 + CLEAR_TIME_SHARE / 2) * self.start.estimate.seconds
            cheap = [each for each in found if each.seconds <= most_seconds] or found[:1]
            if (base := min(cheap, key=self._product, default=None)) is None:
                return
            self._try(base, Objective(self._goal))
            peak_bytes = self._wrapped(base.recipe)[-1].cost.peak_bytes
            least_bytes = CLEAR_FACTOR * (self.least_bytes + LEAST_GAIN_BYTES)
            has_room = least_bytes < peak_bytes or self._tries == _MOST_TRIES
            if not has_room or self._product(base) > earlier / CLEAR_FACTOR:
                return
            recipe, analysed = self.recipes.built(base.recipe)
            rounds, earlier = [self.recipes.add_round(analysed, recipe)], self._product(base)

    def _propose(self, proposer: Proposer, site: Site) -> Proposal:
        with self._watch(proposer.name):
            return proposer.propose(site)

    def _planned(self, selection: Selection) -> Cost:
        """The planner's own figures. Its seconds include what the further sizes lose."""
        estimate = self.recipes.rounds[selection.recipe.round].analysed.estimate
        peak_bytes = (
            estimate.weight_bytes
            + estimate.runtime_bytes
            + self._goal.concurrency * selection.live_bytes
        )
        return Cost(peak_bytes, (selection.seconds / (self._original.estimate.seconds or 1),))

    def _product(self, selection: Selection) -> float:
        share = selection.seconds / (self.start.estimate.seconds or 1)
        return self._planned(selection).peak_bytes * share

    def pick(self, goal: Goal, miss: Miss | None = None) -> Candidate:
        """The best candidate for a goal, which differs from the search's at most in its limits."""
        objective = Objective(goal, miss)
        if goal.budget_bytes is not None:  # A model that fits needs no loops, even fast ones.
            plain = (each for each in self._candidates.values() if not each.recipe.round)
            best = _best([each for each in plain if not each.recipe.offers], objective)
            if objective.is_met(best.cost):
                return self.candidate(best.recipe)
        self._explore(objective, self._tries, ())
        for each in self._proposers:
            self._try_options(objective, each.name)
        if goal.budget_bytes:
            self._spend_room(objective)
        return self._best_with_small_calls(objective)

    def _alike(self, candidate: Candidate) -> list[Candidate]:
        """Those with the same offers, under any options."""
        selected = _selected(candidate.recipe)
        return [each for each in self._candidates.values() if _selected(each.recipe) == selected]

    def _spend_room(self, objective: Objective) -> None:
        """What the options save of a budget may leave room for faster options and offers."""
        order = [each.name for each in self._proposers]
        for choice in list(self._faster_choices):
            best = self._best(objective)
            if objective.is_met(best.cost) and choice.pass_name not in dict(best.recipe.choices):
                choices = sorted((*best.recipe.choices, choice), key=lambda c: order.index(c[0]))
                self._add(self._wrapped(replace(best.recipe, choices=tuple(choices))))
        best = self._best(objective)
        selected, alike = _selected(best.recipe), self._alike(best)
        fitting = [each for each in alike if objective.is_met(each.cost)] or alike
        lean = _best(fitting, Objective(replace(objective.goal, budget_bytes=None)))
        if lean.recipe.choices:
            self._tried = {each: lean.cost for each in self._tried if each.recipe == selected}
            self._explore(objective, self._tries // 2 + 1, lean.recipe.choices)

    def _best_with_small_calls(self, objective: Objective) -> Candidate:
        """Small calls choose the wrap, and undo no other saving but for a path around it.

        Their time can only worsen a rank, so few candidates need it worked out.
        """
        ranked = sorted(self._worthwhile(objective), key=lambda each: objective.rank(each.cost))
        yielding = {each.name for each in self._proposers if each.yields_to_small_calls}

        def kept(recipe: Recipe) -> Recipe:
            choices = (each for each in recipe.choices if each.pass_name not in yielding)
            return Recipe(recipe.round, recipe.offers, tuple(choices))

        priced: list[Candidate] = []
        for each in ranked:
            if any(objective.rank(one.cost) <= objective.rank(each.cost) for one in priced):
                break
            has_small_path = each.recipe.wrap and each.recipe.wrap.has_small_path
            if has_small_path or kept(each.recipe) == kept(ranked[0].recipe):
                priced.append(self.candidate(each.recipe))
        return _best(priced, objective)

    def _explore(self, objective: Objective, tries: int, choices: tuple[Choice, ...]) -> None:
        # Once the effort is spent, only a great promise or a missed goal is worth another try.
        for share in [1 - RESOLUTION] * (tries - 1) + [1 / CLEAR_FACTOR] * (_MOST_TRIES // 2):
            if not self._try_likeliest(objective, share, choices):
                break

    def _best(self, objective: Objective) -> Candidate:
        return _best(self._worthwhile(objective), objective)

    def _worthwhile(self, objective: Objective) -> list[Candidate]:
        most_bytes = self._priced(Recipe()).cost.peak_bytes - LEAST_GAIN_BYTES
        return [
            each
            for each in self._candidates.values()
            if objective.goal.budget_bytes
            or not each.recipe.offers
            or each.cost.peak_bytes <= most_bytes
        ]

    def _try_likeliest(
        self, objective: Objective, share: float, choices: tuple[Choice, ...]
    ) -> bool:
        """Build the selection that promises most, if that is below a `share` of the best's peak."""

        def promised_rank(selection: Selection) -> tuple[float, ...]:
            cost = self._predicted(selection, objective)
            return objective.rank(replace(cost, peak_bytes=int(cost.peak_bytes / share)))

        untried = (each for each in self.recipes.selections if each not in self._tried)
        if (selection := min(untried, key=promised_rank, default=None)) is None:
            return False
        best = self._best(objective).cost
        if promised_rank(selection) >= objective.rank(best) and objective.is_met(best):
            return False
        self._try(selection, objective, choices)
        return True

    def _predicted(self, selection: Selection, objective: Objective) -> Cost:
        """The planner's figures, corrected by what it missed of the nearest built selection."""
        planned, recipe = self._planned(selection), selection.recipe

        def distance(other: Selection) -> tuple[bool, float]:
            is_alike = (other.recipe.round, len(other.recipe.offers)) == (
                recipe.round,
                len(recipe.offers),
            )
            return not is_alike, abs(math.log((other.live_bytes + 1) / (selection.live_bytes + 1)))

        nearest = min((s for s in self._tried if s.recipe.offers), key=distance, default=None)
        if nearest is None:
            return planned
        was, found = self._planned(nearest), self._tried[nearest]
        added = planned.time_ratios[0] - was.time_ratios[0]
        ratios = (max(found.time_ratios[0] + added, 0), *found.time_ratios[1:])
        # The slack depends more on the loops than on their tiles, so other loops may have none.
        if distance(nearest)[0] and objective.goal.budget_bytes is None:
            return Cost(planned.peak_bytes, ratios[:1])
        share = min(selection.live_bytes / max(nearest.live_bytes, 1), 1)
        return Cost(planned.peak_bytes + int(share * (found.peak_bytes - was.peak_bytes)), ratios)

    def _try(
        self, selection: Selection, objective: Objective, choices: tuple[Choice, ...] = ()
    ) -> None:
        found = self._add(self._wrapped(replace(selection.recipe, choices=choices)))
        for each in self._proposers:
            recipe, analysed = self.recipes.built(found[0].recipe)
            is_open = each.ranks_selections and each.name not in dict(recipe.choices)
            if is_open and self.recipes.options(analysed, each.name):
                more = (*recipe.choices, Choice(each.name, 1))
                found += self._add(self._wrapped(replace(recipe, choices=more)))
        self._tried[selection] = _best(found, objective).cost

    def _try_options(self, objective: Objective, pass_name: str) -> None:
        """An option becomes a candidate if it gains more than the resolution, in peak or time.

        Each goes further than the one before. Once one is too dear, only the last is of interest.
        """
        recipe, is_too_dear = self._best(objective).recipe, False
        if any(choice.pass_name == pass_name for choice in recipe.choices):
            return
        was = self._wrapped(recipe)[-1]
        least_bytes = RESOLUTION * (was.cost.peak_bytes - was.estimate.runtime_bytes)
        count = len(self.recipes.options(self.recipes.built(recipe)[1], pass_name))
        for number in range(1, count + 1):
            if is_too_dear and number < count:
                continue
            found = self._wrapped(
                replace(recipe, choices=(*recipe.choices, Choice(pass_name, number)))
            )
            now = found[-1].cost
            is_faster = now.time_ratios[0] < (1 - RESOLUTION) * was.cost.time_ratios[0]
            self._faster_choices += [Choice(pass_name, number)] * is_faster
            if is_faster or was.cost.peak_bytes - now.peak_bytes > least_bytes:
                self._add(found)
                is_too_dear = objective.rank(now) > objective.rank(was.cost)

    def _add(self, wrapped: Sequence[Candidate]) -> list[Candidate]:
        """Make these candidates, and one with a small path, if there can be one.

        In a reserved region both paths share their memory, so middling inputs can take it too.
        """
        recipe, found = wrapped[-1].recipe, list(wrapped)
        wraps = [w for w in self.recipes.wraps(self.recipes.built(recipe)[1]) if w.has_small_path]
        forked = [self._priced(replace(recipe, wrap=wrap)) for wrap in wraps]
        if forked:
            plain, *reserving = forked
            best = min(reserving, key=lambda each: each.cost.peak_bytes, default=plain)
            is_dear = best.cost.peak_bytes > (1 + SHARE_OF_PEAK) * plain.cost.peak_bytes
            found += [plain, best] if self._goal.budget_bytes else [plain if is_dear else best]
        self._candidates.update((each.recipe, each) for each in found)
        return found

    def _wrapped(self, recipe: Recipe) -> list[Candidate]:
        """The recipe without a wrap, and then in each that lowers its peak further."""
        found = [self._priced(replace(recipe, wrap=None))]
        estimate = found[0].estimate
        floor_bytes = estimate.weight_bytes + estimate.activation_bytes + estimate.scratch_bytes
        for wrap in self.recipes.wraps(self.recipes.built(recipe)[1]):
            peak_bytes = found[-1].cost.peak_bytes
            most_bytes = peak_bytes - max(LEAST_GAIN_BYTES, RESOLUTION * peak_bytes)
            if most_bytes < floor_bytes or wrap.has_small_path:
                break
            wrapped = self._priced(replace(recipe, wrap=wrap))
            found += [wrapped] * (wrapped.cost.peak_bytes <= most_bytes)
        return found

    def _priced(self, recipe: Recipe) -> Candidate:
        """The candidate, as if it cost a small call nothing."""
        return self._candidates.get(recipe) or self.candidate(recipe, prices_small=False)

    def candidate(self, recipe: Recipe, *, prices_small: bool = True) -> Candidate:
        recipe, analysed = self.recipes.built(recipe)
        path = self.recipes.small_path
        cost = cost_of(analysed, self._original, recipe.wrap, path, prices_small=prices_small)
        return Candidate(recipe, cost, analysed.estimate)

    def alternatives(self, chosen: Candidate, limits: Sequence[float]) -> Iterator[Candidate]:
        """The best within each limit on time, the chosen loops at their leanest, and no loop."""
        spare_tries = self._tries // 2
        for limit in limits:
            goal = replace(self._goal, budget_bytes=None, max_slowdown=limit, is_limit_given=True)
            objective = Objective(goal)
            if spare_tries:
                spare_tries -= self._try_likeliest(
                    objective, 1 / CLEAR_FACTOR, chosen.recipe.choices
                )
            yield self._best(objective)
        yield min([chosen, *self._alike(chosen)], key=lambda each: each.cost.peak_bytes)
        yield self._wrapped(Recipe())[-1]

    def emit(self, recipe: Recipe) -> ir.Model:
        return self.recipes.emit(recipe)

    def refusal(self, tensor: str) -> Refusal | None:
        """Why no pass frees a tensor of the model as it was given, if one of them can tell."""
        found = (
            each.refusal(site, value)
            for site in self._first.sites(0)
            for node in site.timeline.order
            for value in node.outputs
            if value.name == tensor
            for each in self._proposers
        )
        return next(filter(None, found), None)

    def notes(self, recipe: Recipe, pass_name: str) -> list[str]:
        """What one pass does in a built recipe, or what kept it from acting."""
        counts = collections.Counter(text for name, text in recipe.rewrites if name == pass_name)
        lines = [text if n == 1 else f"{text} ({n} times)" for text, n in counts.items()]
        return lines or [*filter(None, [self._declined[pass_name]])]


def _selected(recipe: Recipe) -> Recipe:
    """The recipe of its offers alone."""
    return Recipe(recipe.round, recipe.offers)


def _best(candidates: Sequence[Candidate], objective: Objective) -> Candidate:
    return min(candidates, key=lambda each: objective.rank(each.cost))
