"""Canonicalises a model, searches for a recipe and emits it, leaving out a pass that breaks."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt import passes
from onnx_memopt.analysis.wanted import Wanted
from onnx_memopt.errors import InputError, describe_fault
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.modelio.carry import names_used_in_training
from onnx_memopt.passes.base import MemoryPass, SearchPass
from onnx_memopt.passes.canonicalise.narrowing import narrowed
from onnx_memopt.passes.canonicalise.quantisers import settled
from onnx_memopt.passes.inplace_inferer import GRANTS_KEY
from onnx_memopt.pipeline.catalogue import Entry
from onnx_memopt.plan.records import PLAN_KEY
from onnx_memopt.progress import Progress
from onnx_memopt.report.summary import PassReport
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.recipe import Recipe
from onnx_memopt.search.search import Candidate, Search

Choose = Callable[[Search], Candidate]


@dataclass(frozen=True)
class Compiled:
    """A rewritten model, and how it came about."""

    model: ir.Model
    passes: tuple[PassReport, ...] = ()
    candidate: Candidate | None = None
    """None if there was no search, or if its pick was undone."""

    @property
    def changed(self) -> bool:
        return any(report.changed for report in self.passes)


class _LostToTrainingError(Exception):
    """A pass removed a value that the model's training_info reads."""


class Compiler:
    """Compiles one model, which it leaves unchanged. `start` may lack outputs of `original`."""

    def __init__(
        self,
        original: ir.Model,
        start: ir.Model,
        goal: Goal,
        entries: Sequence[Entry],
        progress: Progress,
    ) -> None:
        self._original, self._start, self._goal, self._progress = original, start, goal, progress
        self._entries = [entry for entry in entries if entry.kind != "annotate"]
        self._annotations = [entry for entry in entries if entry.kind == "annotate"]
        self._faults: dict[str, str] = {}
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._running: str | None = None
        self._restates = True
        self._canonical: Compiled | None = None
        self.search: Search | None = None

    def without_outputs(self, names: frozenset[str]) -> Compiler:
        """A compiler with the same passes, for the model without these outputs."""
        start = narrowed(self._start, Wanted(dropped=names), self._goal.sizes)
        return Compiler(self._original, start, self._goal, self._entries, lambda text: None)

    def leave_out(self, *names: str) -> None:
        self._entries = [entry for entry in self._entries if entry.name not in names]
        self._canonical = self.search = None

    def leave_out_restatements(self) -> None:
        self._restates, self.search = False, None

    def compile(self, choose: Choose | None = None) -> Compiled:
        """With the search's pick for the goal, unless `choose` takes another."""
        while True:
            try:
                return self._compile(choose or (lambda search: search.pick(self._goal)))
            except Exception as error:
                searching = [entry.name for entry in self._entries if entry.kind == "search"]
                names, self._running = [self._running] if self._running else searching, None
                if not names or (isinstance(error, InputError) and names is searching):
                    raise
                self._faults |= dict.fromkeys(names, _describe(error))
                self.leave_out(*names)
                choose = None

    def _compile(self, choose: Choose) -> Compiled:
        canonical = self._canonical = self._canonical or self.canonicalised()
        if not (searching := [entry for entry in self._entries if entry.kind == "search"]):
            return self._finished(canonical.model.clone(), canonical.passes, None)
        self._progress("Searching for a recipe")
        changed = [e for e, p in zip(self._entries, canonical.passes, strict=True) if p.changed]
        is_baseline = not changed and self._start is self._original
        is_baseline |= any(entry.follows_data for entry in changed)
        search = self.search = self.search or Search(
            canonical.model,
            self._goal,
            [each for each in map(self._made, searching) if isinstance(each, SearchPass)],
            original=None if is_baseline else self._analysed,
            restates=self._restates,
            watch=self._watch,
        )
        candidate = choose(search)
        recipe = candidate.recipe
        model = search.emit(recipe) if recipe.rewrites else canonical.model.clone()
        if self._lost_to_training(model):
            for prefix in search.recipes.prefixes(recipe):
                with self._watch(search.recipes.built(prefix)[0].rewrites[-1].pass_name):
                    self._check_training(search.emit(prefix))
        names = {entry.name for entry in searching}
        reports = (
            _after(each, search, recipe) if each.name in names else each
            for each in canonical.passes
        )
        return self._finished(model, tuple(reports), candidate)

    def canonicalised(self, last_pass: str | None = None) -> Compiled:
        """The model after the rewrites that involve no choice, up to those of `last_pass`."""
        model, reports = self._start.clone(), []
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
        model = settled(model, self._goal.sizes) if self._entries else model
        for entry in self._entries:
            with self._watch(entry.name):
                each = self._made(entry)
                step = each.canonicalise if isinstance(each, SearchPass) else each.run
                if is_changed := step(model, self._goal):
                    model.graph.sort()
                    self._check_training(model)
            reports.append(PassReport(entry.name, is_changed, tuple(each.notes)))
            if entry.name == last_pass:
                break
        return Compiled(model, tuple(reports))

    @property
    def original(self) -> AnalysedModel:
        """The model as it was given, but stored as the result will be."""
        canonical = self._canonical
        if self.search and canonical and not canonical.changed and self._start is self._original:
            return self.search.start
        return self._analysed

    @functools.cached_property
    def _analysed(self) -> AnalysedModel:
        return AnalysedModel(working_copy(self._original, inlined=True), self._goal)

    def unchanged(self, tried: Compiled) -> Compiled:
        """The graph as it was, in place of a result that is not kept."""
        reports = (
            replace(each, changed=False, notes=("tried, and undone",)) if each.changed else each
            for each in tried.passes
        )
        return Compiled(self._start.clone(), tuple(reports))

    def _finished(
        self, model: ir.Model, reports: Sequence[PassReport], candidate: Candidate | None
    ) -> Compiled:
        timed = [replace(each, seconds=self._seconds[each.name]) for each in reports]
        timed += [
            PassReport(name, notes=(text,), failed=True) for name, text in self._faults.items()
        ]
        if not any(each.changed for each in reports):
            return Compiled(self._start.clone(), tuple(timed), candidate)
        for key in (PLAN_KEY, GRANTS_KEY):  # An earlier plan describes another graph now.
            model.metadata_props.pop(key, None)
        return Compiled(self.with_interface(model), tuple(timed), candidate)

    def annotated(self, compiled: Compiled) -> Compiled:
        """The same model, with the plan stored in it."""
        reports = list(compiled.passes)
        for entry in self._annotations:
            self._progress(f"Running {entry.name}")
            try:
                with self._watch(entry.name):
                    each = self._made(entry)
                    is_changed = each(compiled.model).modified
                seconds = self._seconds[entry.name]
                reports.append(PassReport(entry.name, is_changed, tuple(each.notes), seconds))
            except Exception as error:
                reports.append(PassReport(entry.name, notes=(_describe(error),), failed=True))
        return replace(compiled, passes=tuple(reports))

    def _made(self, entry: Entry) -> MemoryPass:
        made: MemoryPass = getattr(passes, entry.class_name).for_goal(self._goal)
        return made

    @contextlib.contextmanager
    def _watch(self, name: str) -> Iterator[None]:
        """Counts the seconds for this pass. After an error, it is still the one running."""
        start, self._running = time.perf_counter(), name
        yield
        self._seconds[name] += time.perf_counter() - start
        self._running = None

    def _lost_to_training(self, model: ir.Model) -> str | None:
        if not (needed := names_used_in_training(self._start)):
            return None
        return min(needed & _defined(self._start.graph) - _defined(model.graph), default=None)

    def _check_training(self, model: ir.Model) -> None:
        if lost := self._lost_to_training(model):
            raise _LostToTrainingError(lost)

    def with_interface(self, model: ir.Model) -> ir.Model:
        """Passes give outputs new producers; what the file says of them stays as it was."""
        for was, now in zip(self._start.graph.outputs, model.graph.outputs, strict=True):
            now.type, now.shape = was.type, was.shape and was.shape.copy()
            now.doc_string = was.doc_string
            now.metadata_props.clear()
            now.metadata_props.update(was.metadata_props)
        return model


def _after(report: PassReport, search: Search, recipe: Recipe) -> PassReport:
    """A pass's report, with its part of the recipe."""
    is_changed = report.changed or any(name == report.name for name, _ in recipe.rewrites)
    notes = (*report.notes, *search.notes(recipe, report.name))
    return replace(report, changed=is_changed, notes=notes)


def _describe(error: Exception) -> str:
    if isinstance(error, _LostToTrainingError):
        return f"left out, because the model's training_info needs {str(error)!r}"
    return f"left out after {describe_fault(error)}"


def _defined(graph: ir.Graph) -> set[str]:
    return {*graph.initializers, *(value.name or "" for node in graph for value in node.outputs)}
