"""The recipes of one model: which there are, what each builds, and the keys that name them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_memopt.emit.flat import written_out
from onnx_memopt.emit.folding import fold_weights_in
from onnx_memopt.emit.portability import make_portable, needs_portability
from onnx_memopt.emit.views import settle_views
from onnx_memopt.emit.wrap import apply_wrap, can_wrap
from onnx_memopt.errors import InputError
from onnx_memopt.graph.builder import restart_serials
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, Proposer
from onnx_memopt.search.recipe import Choice, Recipe, Rewrite
from onnx_memopt.search.rounds import Round, Selection
from onnx_memopt.search.small_path import SmallPath
from onnx_memopt.target.estimate import Wrap
from onnx_memopt.units import format_bytes

Watch = Callable[[str], contextlib.AbstractContextManager[object]]
"""Entered with the name of the pass whose work is about to run."""


class Recipes:
    """Builds each recipe once. Nothing here chooses."""

    def __init__(self, start: AnalysedModel, proposers: Sequence[Proposer], watch: Watch) -> None:
        self._proposers, self._watch = {each.name: each for each in proposers}, watch
        self._wrapper = next((each.name for each in proposers if each.offers_wrap), None)
        self.small_path = SmallPath(start, is_wanted=self._wrapper is not None)
        self.rounds: list[Round] = []
        self.selections: list[Selection] = []
        self._built: dict[Recipe, tuple[Recipe, AnalysedModel]] = {}
        self._options: dict[tuple[AnalysedModel, str], Sequence[Option]] = {}
        self._wraps: dict[AnalysedModel, list[Wrap]] = {}
        self.add_round(start, Recipe())

    def add_round(self, analysed: AnalysedModel, base: Recipe) -> Round:
        self.rounds.append(
            added := Round(len(self.rounds), analysed, base, self.small_path.covered)
        )
        bare = Recipe(added.number, rewrites=base.rewrites)
        self._built[bare] = bare, analysed
        if not base.offers:
            seconds = analysed.estimate.seconds
            self.selections.append(Selection(bare, analysed.timeline.peak_bytes, seconds))
        return added

    def built(self, recipe: Recipe) -> tuple[Recipe, AnalysedModel]:
        """The recipe with its rewrites and without idle choices, and its model before the wrap."""
        if (bare := replace(recipe, wrap=None)) not in self._built:
            self._built[bare] = self._with_choice(bare) if bare.choices else self._with_offers(bare)
        found, analysed = self._built[bare]
        if recipe.wrap is None or self._wrapper is None:
            return found, analysed
        text = "no memory pattern on the second run"
        if nbytes := recipe.wrap.reserved_bytes:
            text += f", and one region of {format_bytes(2 * (nbytes - 1))} for the arena"
        if recipe.wrap.has_small_path:
            text += "; small inputs run the original graph"
        elif analysed.estimate.wrapped_seconds > analysed.estimate.seconds:
            text += "; loops now pack their matrices on each call, which tiny inputs feel"
        rewrites = (*found.rewrites, Rewrite(self._wrapper, text))
        return replace(found, wrap=recipe.wrap, rewrites=rewrites), analysed

    def _with_offers(self, recipe: Recipe) -> tuple[Recipe, AnalysedModel]:
        source = self.rounds[recipe.round]
        with self._watch(source.pass_of(recipe.offers[0])):
            model, rewrites = source.with_offers(recipe.offers)
            analysed = AnalysedModel(model, source.analysed.goal)
        return replace(recipe, rewrites=source.base.rewrites + rewrites), analysed

    def _with_choice(self, recipe: Recipe) -> tuple[Recipe, AnalysedModel]:
        *others, (name, number) = recipe.choices
        earlier, analysed = self.built(replace(recipe, choices=tuple(others)))
        options = self.options(analysed, name)[:number]  # Under other offers there may be fewer.
        for option in options[-1:]:
            with self._watch(name), undone_afterwards(analysed.model):
                if summaries := option():
                    analysed.model.graph.sort()
                    rewrites = (*earlier.rewrites, *(Rewrite(name, text) for text in summaries))
                    choices = (*earlier.choices, Choice(name, len(options)))
                    chosen = AnalysedModel(working_copy(analysed.model), analysed.goal)
                    return replace(earlier, choices=choices, rewrites=rewrites), chosen
        return earlier, analysed

    def options(self, analysed: AnalysedModel, pass_name: str) -> Sequence[Option]:
        if (analysed, pass_name) not in self._options:
            with self._watch(pass_name):
                self._options[analysed, pass_name] = self._proposers[pass_name].options(analysed)
        return self._options[analysed, pass_name]

    def wraps(self, analysed: AnalysedModel) -> list[Wrap]:
        """From the least to the most reserved, and then the same with a small path."""
        if not (self._wrapper and can_wrap(analysed.model, analysed.shapes)):
            return []
        if analysed not in self._wraps:
            found = analysed.estimate.wraps()
            if self.small_path.suits(analysed):
                found += [replace(each, has_small_path=True) for each in found]
            self._wraps[analysed] = found
        return self._wraps[analysed]

    def emit(self, recipe: Recipe) -> ir.Model:
        """The model that the recipe stands for, as the file will hold it."""
        analysed = self.built(recipe)[1]
        model, goal = working_copy(analysed.model), analysed.goal
        restart_serials(model)
        model = written_out(model, goal)
        if recipe.wrap and self._wrapper:
            with self._watch(self._wrapper):
                small = self.small_path.small_inputs(analysed.estimate, recipe.wrap)
                apply_wrap(model, goal, recipe.wrap, small, self.small_path.original.model)
        fold_weights_in(model, external_data=goal.external_data)
        settle_views(model, goal.sizes)
        if needs_portability(analysed.model, analysed.shapes):
            make_portable(model, goal.sizes)
        return model

    def prefixes(self, recipe: Recipe) -> list[Recipe]:
        """The recipes that lead up to this one, each with one more choice than the one before."""
        number, base = recipe.round, self.rounds[recipe.round].base
        found = self.prefixes(base) if base.offers else [Recipe(number)] * bool(base.rewrites)
        found += [Recipe(number, recipe.offers[: n + 1]) for n in range(len(recipe.offers))]
        for count in range(len(recipe.choices)):
            found.append(Recipe(number, recipe.offers, recipe.choices[: count + 1]))
        return found + [recipe] * bool(recipe.wrap)

    def without_offer(self, recipe: Recipe, prefix: Recipe) -> Recipe:
        """Less the last offer of one of its prefixes, and any later round that builds on it."""
        kept = recipe
        while kept.round != prefix.round:
            kept = self.rounds[kept.round].base
        offers = tuple(each for each in kept.offers if each != prefix.offers[-1])
        return Recipe(kept.round, offers, recipe.choices, recipe.wrap)

    def key(self, recipe: Recipe) -> str | None:
        """What `--recipe` takes for it. None if its offers are not as the planner took them."""
        known = [each.recipe for each in self.selections]
        if (selected := Recipe(recipe.round, recipe.offers)) not in known:
            return None
        choices = list(recipe.choices)
        if recipe.wrap and self._wrapper:
            choices.append(
                Choice(self._wrapper, self.wraps(self.built(recipe)[1]).index(recipe.wrap) + 1)
            )
        return ",".join([str(known.index(selected)), *(f"{name}:{n}" for name, n in choices)])

    def named(self, key: str) -> Recipe:
        """The recipe with this key."""
        if found := re.fullmatch(r"(\d{1,9})((?:,[\w-]+:[1-9]\d{0,8})*)", key.strip(), re.ASCII):
            numbers = {name: int(n) for name, n in re.findall(r"([\w-]+):(\d+)", found[2])}
            with contextlib.suppress(IndexError):
                wrap = numbers.pop(self._wrapper, 0)
                choices = tuple(Choice(n, numbers[n]) for n in numbers if n in self._proposers)
                selected = self.selections[int(found[1])].recipe
                recipe, analysed = self.built(replace(selected, choices=choices))
                if dict(recipe.choices) == numbers:
                    return replace(recipe, wrap=self.wraps(analysed)[wrap - 1] if wrap else None)
        raise InputError(
            f"there is no recipe {key!r}: give one from the frontier of a run with the same model, "
            "sizes and passes"
        )
