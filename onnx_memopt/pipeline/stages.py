"""Runs passes on a copy of a model. A pass that breaks down is left out, with a note."""

from __future__ import annotations

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt import passes
from onnx_memopt.errors import describe_fault
from onnx_memopt.goal import Goal
from onnx_memopt.modelio.carry import names_used_in_training
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.inplace_inferer import GRANTS_KEY
from onnx_memopt.passes.search import Point, Search, SearchPass
from onnx_memopt.pipeline.catalogue import Entry
from onnx_memopt.plan.records import PLAN_KEY
from onnx_memopt.report.summary import PassReport

Progress = Callable[[str], None]
Choose = Callable[[Search], Point]
_OBJECTS_PER_COLLECTION = 200_000


@dataclass(frozen=True)
class Draft:
    """A model after some passes, and what they said."""

    model: ir.Model
    passes: tuple[PassReport, ...] = ()
    point: Point | None = None
    """What the search contributed, if it ran."""

    @property
    def changed(self) -> bool:
        return any(report.changed for report in self.passes)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A graph is many small objects that last. Collecting often costs a quarter of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_COLLECTION), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def run_passes(
    original: ir.Model, goal: Goal, entries: Sequence[Entry], progress: Progress
) -> Draft:
    return Drafter(original, goal, entries, progress).draft()


class Drafter:
    """Applies passes to clones of a model. Those up to the search run once for all drafts."""

    def __init__(
        self, original: ir.Model, goal: Goal, entries: Sequence[Entry], progress: Progress
    ) -> None:
        self._original, self._goal, self._progress = original, goal, progress
        self._stages = [
            list(stage)
            for _, stage in itertools.groupby(entries, lambda e: e.kind == "search" or e.name)
        ]
        self._drafts = [Draft(original)]
        self.search: Search | None = None

    @_rare_collections()
    def draft(self, choose: Choose | None = None, last_pass: str | None = None) -> Draft:
        """`choose` takes another point of the search than the goal's. `last_pass` stops early."""
        draft = self._drafts[0]
        for number, stage in enumerate(self._stages, 1):
            if number < len(self._drafts):
                draft = self._drafts[number]
            else:
                draft = self._guarded(draft, stage, choose)
                if (
                    draft.point is None
                    and number == len(self._drafts)
                    and stage[0].kind != "search"
                ):
                    self._drafts.append(draft)
            if any(entry.name == last_pass for entry in stage):
                break
        model = draft.model.clone() if draft.model is self._original else draft.model
        _restore_interface(self._original, model)
        return replace(draft, model=model)

    def _guarded(self, draft: Draft, stage: Sequence[Entry], choose: Choose | None) -> Draft:
        self._progress(f"Running {' and '.join(entry.name for entry in stage)}")
        start = time.perf_counter()
        try:
            made = [getattr(passes, entry.class_name).for_goal(self._goal) for entry in stage]
            is_search = stage[0].kind == "search"
            step = self._search(draft, made, choose) if is_search else _run(draft, made[0])
            lost = _lost_to_training(self._original, step.model)
            fault = lost and f"left out, because the model's training_info needs {lost!r}"
        except Exception as error:
            fault = f"left out after {describe_fault(error)}"
        if fault:
            reports = (PassReport(entry.name, notes=(fault,), failed=True) for entry in stage)
            return replace(draft, passes=(*draft.passes, *reports))
        if step.changed and stage[0].kind != "annotate":
            for key in (PLAN_KEY, GRANTS_KEY):  # An earlier plan describes another graph now.
                step.model.metadata_props.pop(key, None)
        seconds = (time.perf_counter() - start) / len(stage)
        reports = (replace(report, seconds=seconds) for report in step.passes)
        return replace(step, passes=(*draft.passes, *reports))

    def _search(self, draft: Draft, made: Sequence[SearchPass], choose: Choose | None) -> Draft:
        search = self.search = self.search or Search(draft.model, self._goal, made)
        point = choose(search) if choose else search.pick(self._goal)
        changed = {name for name, _ in point.summaries}
        reports = (PassReport(e.name, e.name in changed, (*search.notes(point, e),)) for e in made)
        return Draft(point.plan.build() if point.plan else draft.model, tuple(reports), point)


def _run(draft: Draft, one: MemoryPass) -> Draft:
    result = one(draft.model.clone())
    report = PassReport(one.name, result.modified, tuple(one.notes))
    return Draft(result.model if result.modified else draft.model, (report,), draft.point)


def _lost_to_training(original: ir.Model, model: ir.Model) -> str | None:
    needed = names_used_in_training(original)
    if not needed:
        return None

    def defined(graph: ir.Graph) -> set[str]:
        return {
            *graph.initializers,
            *(value.name or "" for node in graph for value in node.outputs),
        }

    return min(needed & defined(original.graph) - defined(model.graph), default=None)


def _restore_interface(original: ir.Model, model: ir.Model) -> None:
    """Passes give outputs new producers; what the file says of them stays as it was."""
    for was, now in zip(original.graph.outputs, model.graph.outputs, strict=True):
        now.type, now.shape, now.doc_string = (
            was.type,
            was.shape and was.shape.copy(),
            was.doc_string,
        )
        now.metadata_props.clear()
        now.metadata_props.update(was.metadata_props)
