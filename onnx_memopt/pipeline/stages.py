"""Runs passes on a copy of a model. A pass that breaks down is left out, with a note."""

from __future__ import annotations

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt import passes
from onnx_memopt.errors import describe_fault
from onnx_memopt.goal import Goal
from onnx_memopt.modelio.carry import names_used_in_training
from onnx_memopt.passes.inplace_inferer import GRANTS_KEY
from onnx_memopt.pipeline.catalogue import Entry
from onnx_memopt.plan.records import PLAN_KEY
from onnx_memopt.report.summary import PassReport

Progress = Callable[[str], None]
_OBJECTS_PER_COLLECTION = 200_000


@dataclass
class Draft:
    """A model after some passes, and what they said."""

    model: ir.Model
    passes: list[PassReport] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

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


@_rare_collections()
def run_passes(
    original: ir.Model, goal: Goal, entries: Sequence[Entry], progress: Progress
) -> Draft:
    """Apply the passes to a clone. After a breakdown the rest start again from a fresh one."""
    stages = [
        list(stage)
        for _, stage in itertools.groupby(entries, lambda e: e.kind == "search" or e.name)
    ]
    faults: dict[int, str] = {}
    while True:
        draft = Draft(original.clone())
        for index, stage in enumerate(stages):
            if index in faults:
                draft.passes += [
                    PassReport(e.name, notes=(faults[index],), failed=True) for e in stage
                ]
                continue
            progress(f"Running {' and '.join(entry.name for entry in stage)}")
            try:
                _run_stage(draft, goal, stage)
            except Exception as error:
                faults[index] = f"left out after {describe_fault(error)}"
                break
            if lost := _lost_to_training(original, draft.model):
                faults[index] = f"left out, because the model's training_info needs {lost!r}"
                break
        else:
            _restore_interface(original, draft.model)
            return draft


def _run_stage(draft: Draft, goal: Goal, stage: Sequence[Entry]) -> None:
    made = [getattr(passes, entry.class_name).for_goal(goal) for entry in stage]
    start = time.perf_counter()
    if stage[0].kind == "search":
        from onnx_memopt.passes.search import search

        changed = search(draft.model, goal, made)
        draft.obstacles += dict.fromkeys(text for one in made for text in one.obstacles)
    else:
        changed = made[0](draft.model).modified
    seconds = (time.perf_counter() - start) / len(made)
    if changed and stage[0].kind != "annotate":
        for key in (PLAN_KEY, GRANTS_KEY):  # An earlier plan describes another graph now.
            draft.model.metadata_props.pop(key, None)
    draft.passes += [
        PassReport(one.name, changed and getattr(one, "changed", True), tuple(one.notes), seconds)
        for one in made
    ]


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
