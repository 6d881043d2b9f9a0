"""What every pass has in common."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import onnx_ir as ir

from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.analysis.small_size import small_size
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import adopt
from onnx_memopt.options import make_goal
from onnx_memopt.passes.canonicalise.quantisers import settled
from onnx_memopt.search.offers import Proposer
from onnx_memopt.search.search import Search


class MemoryPass(ir.passes.InPlacePass):
    """An onnx-ir pass that works towards a goal: input sizes, a provider and limits.

    Args:
        shapes: The shape to optimise for, by input name.
        dims: The size to optimise for, by dimension name. The rest get realistic sizes.
        provider: `cpu`, `cuda` or `cuda:N`.
        budget: The whole peak to stay under, in bytes or as text such as `512MiB`.
        max_slowdown: How many times the original's time the result may take. By default
            it takes as much as pays, up to 1.5.
    """

    name: ClassVar[str]
    """What the pass is called on the command line and in reports."""
    only_annotates: ClassVar[bool] = False

    def __init__(
        self,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
        provider: str = "cpu",
        budget: int | str | None = None,
        max_slowdown: float | None = None,
    ) -> None:
        super().__init__()
        self.notes: list[str] = []
        """Short lines on what the last call did, or what kept it from acting."""
        self._shapes = shapes
        self._dims = dims
        self._goal = make_goal(provider, budget, max_slowdown)
        self._has_sizes = False

    @classmethod
    def for_goal(cls, goal: Goal) -> Self:
        """The pass for a goal whose sizes are already resolved."""
        made = cls()
        made._goal, made._has_sizes = goal, True
        return made

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.notes = []
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
        goal = self._goal
        if not self._has_sizes:
            sizes = resolve_sizes(model, self._shapes, self._dims)
            small = small_size(model, sizes) if isinstance(self, SearchPass) else None
            goal = dataclasses.replace(goal, sizes=sizes, small=small)
        work = model if self.only_annotates else settled(model, goal.sizes)
        is_modified = self.run(work, goal)
        if is_modified and work is not model:
            adopt(model, work)
        return ir.passes.PassResult(model, is_modified)

    @abc.abstractmethod
    def run(self, model: ir.Model, goal: Goal) -> bool:
        """Change the sorted `model` in place, and say whether anything changed."""


class SearchPass(MemoryPass, Proposer):
    """A pass that makes offers to the search. Alone, it is the search with only its own."""

    def canonicalise(self, model: ir.Model, goal: Goal) -> bool:
        """Before the search: make the changes that involve no trade, and say whether there were."""
        return False

    def run(self, model: ir.Model, goal: Goal) -> bool:
        is_changed = self.canonicalise(model, goal)
        search = Search(model, goal, [self])
        recipe = search.pick(goal).recipe
        self.notes += search.notes(recipe, self.name)
        if recipe.rewrites:
            adopt(model, search.emit(recipe))
        return is_changed or bool(recipe.rewrites)
