"""The whole pipeline: load, rewrite, validate, plan."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.sizes import SizeChanges
from onnx_memopt.analysis.wanted import read_wanted
from onnx_memopt.errors import InputError, ValidationError, describe_fault
from onnx_memopt.goal import Sizes
from onnx_memopt.limits import MAX_PROTO_BYTES
from onnx_memopt.modelio import ModelSource, has_external_data
from onnx_memopt.modelio.external import is_bulky
from onnx_memopt.modelio.load import protect
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.options import make_goal
from onnx_memopt.passes.canonicalise.narrowing import narrowed
from onnx_memopt.pipeline import trade
from onnx_memopt.pipeline.baseline import Original, observe_sizes, open_original, run_original
from onnx_memopt.pipeline.catalogue import select_passes
from onnx_memopt.pipeline.check import Checked, Checker
from onnx_memopt.pipeline.collector import rare_collections
from onnx_memopt.pipeline.compiler import Compiler
from onnx_memopt.pipeline.reporting import summarise
from onnx_memopt.pipeline.result import Result
from onnx_memopt.plan.records import read_plan
from onnx_memopt.progress import Progress
from onnx_memopt.report.summary import UNCHECKED, PlanFigures
from onnx_memopt.validate.bench import Bench, make_settings, open_bench
from onnx_memopt.validate.feed_files import FeedSource
from onnx_memopt.validate.numerics import Tolerance
from onnx_memopt.validate.plan_check import check_plan


@rare_collections()
def optimize(
    model: ModelSource,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: FeedSource | None = None,
    also_at: Iterable[SizeChanges] = (),
    concurrency: int = 1,
    budget: int | str | None = None,
    max_slowdown: float | None = None,
    recipe: str | None = None,
    provider: str = "cpu",
    passes: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    slice_outputs: str | Iterable[str] = (),
    drop_outputs: str | Iterable[str] = (),
    external_data: bool = False,
    map_weights: bool = False,
    runtime_ops: bool = False,
    flat: bool = False,
    verify: bool = True,
    measure: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    progress: Progress | None = None,
) -> Result:
    """Rewrite a model to need less memory, and check it on ONNX Runtime. `model` is not changed.

    Args:
        model: A path, a ModelProto, its bytes or an onnx_ir.Model.
        shapes: The shape to optimise for, by input name.
        dims: The size to optimise for, by dimension name. The rest get realistic sizes.
        inputs: Real inputs, as arrays by name or as the files that `--inputs` takes.
        also_at: Further sizes at which `max_slowdown` must hold, each as the dimensions or
            shapes that differ. For a model with a cache, the step of one token is such a size.
        concurrency: How many runs at once on one inference session the peaks and budget are for.
        budget: The whole peak to stay under, in bytes or as text such as `512MiB`.
            If it is missed, the best result is returned and `report.budget_met` is false.
        max_slowdown: How many times the original's time the result may take. By default the
            result has the least peak times the cube of its time, and takes at most 1.5.
        recipe: The key of a row of an earlier report's frontier, in place of the search's pick.
        provider: `cpu`, `cuda` or `cuda:N`.
        passes: The names of the passes to run; all by default.
        skip: The names of passes to leave out.
        slice_outputs: Parts of outputs to return in place of the whole, such as `logits[:, -1:]`.
        drop_outputs: The names of outputs to leave out, or patterns such as `attentions.*`.
        external_data: Optimise for, and later save with, weights in a file beside the model.
        map_weights: Leave the weights in that file, where the system can drop them. The peaks
            and the budget are then of private memory alone. Implies `external_data`.
        runtime_ops: Allow ONNX Runtime's own operators in the result, for its flash attention.
        flat: Add no Scan, Loop, If or sequence, for runtimes that lack them.
        verify: Compare the outputs with the original's, at several sizes.
        measure: Measure peak and time, and keep a rewrite only if it helps.
        rtol: The error allowed as a share of an output's largest magnitude.
        atol: The error allowed on top of that. Without both, type and noise decide.
        custom_ops: Libraries of custom operators that the model needs to run.
        progress: Called with a short text as each slow step begins.

    Raises:
        InputError: The model, an input or an option cannot be used.
        ValidationError: Not even the unchanged graph gives the original's outputs.
    """
    progress = progress or (lambda text: None)
    goal, tolerance = make_goal(provider, budget, max_slowdown, concurrency), Tolerance(rtol, atol)
    if map_weights and goal.device != "cpu":
        raise InputError("--map-weights is for the CPU: a GPU needs the weights in its own memory")
    goal = dataclasses.replace(goal, map_weights=map_weights, runtime_ops=runtime_ops)
    entries = select_passes(passes, skip, goal)
    if recipe is not None and not any(entry.kind == "search" for entry in entries):
        raise InputError("--recipe needs the passes that the recipe was made with")
    progress("Loading the model")
    original = open_original(model, shapes, dims, inputs, progress)
    original.wanted = read_wanted(original.model, original.sizes, slice_outputs, drop_outputs)
    original.also_at = [also_at] if isinstance(also_at, Mapping) else [*also_at]
    is_huge = _weight_bytes(original.model) > MAX_PROTO_BYTES
    external_data = external_data or map_weights or is_huge or has_external_data(original.model)

    # Without any checks, the sample run must work on a machine that lacks the device.
    settings = make_settings(
        goal.provider if verify or measure else "cpu", custom_ops, goal.concurrency
    )
    settings = dataclasses.replace(settings, counts_mapped_apart=map_weights)
    protect(original.model, settings.custom_ops)
    with open_bench(settings) as bench:
        reference = None
        if verify or measure:
            reference = run_original(
                original, bench, tolerance if verify else None, measure=measure, progress=progress
            )
            original.notes += reference.notes
        sizes = _observe(original, bench, progress) if entries else original.sizes
        further = original.further_sizes()
        if reference is not None:
            further = {trial.group: further[trial.group] for trial in reference.further}
        goal = dataclasses.replace(
            goal,
            sizes=sizes,
            external_data=external_data,
            flat=flat,
            also_at=(*further.values(),),
            small=original.small_size(),
        )
        choose = None if recipe is None else lambda s: s.candidate(s.recipes.named(recipe))
        for pushes_slices in (True, False):
            start = original.model
            if original.wanted:
                start = narrowed(start, original.wanted, goal.sizes, pushes=pushes_slices)
            compiler = Compiler(original.model, start, goal, entries, progress)
            checker = reference and Checker(compiler, goal, reference, bench, progress)
            try:
                checked = (
                    checker.confirmed(choose) if checker else Checked(compiler.compile(choose))
                )
                break
            except ValidationError as error:
                if not (pushes_slices and original.wanted.picks):
                    raise
                original.notes.append(
                    f"outputs are computed whole and then sliced, or else {error}"
                )
    original.notes += [*(checker.notes if checker else ()), *checked.check.notes]
    if verify and not checked.check.comparisons:
        original.notes.append(UNCHECKED)

    planned = compiler.annotated(checked.compiled)
    has_plan = any(one.name == "buffer-share" and not one.failed for one in planned.passes)
    plan = read_plan(planned.model) if has_plan else None
    if plan is not None:
        progress("Checking the plan")
        check_plan(planned.model, plan)
    progress("Estimating the frontier")
    flags = trade.goal_flags(goal) if recipe is None else ("--recipe", recipe)
    report = summarise(
        original,
        goal,
        compiler,
        checked,
        measured_before=reference.measurement if reference else None,
        rejected=checker.rejected if checker else None,
        goal_flags=flags,
        further_labels=[*further],
        search_flags=trade.search_flags(goal, entries, planned.passes),
    )
    report = dataclasses.replace(
        report,
        passes=planned.passes,
        plan=PlanFigures(plan.arena_bytes, plan.lower_bound_bytes) if plan else None,
    )
    return Result(planned.model, plan, report, original.model, goal)


def _weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in tensors(model) if is_bulky(tensor))


def _observe(original: Original, bench: Bench, progress: Progress) -> Sizes:
    progress("Working out shapes")
    try:
        return observe_sizes(original.model, original.sizes, original.given, bench)
    except InputError as error:
        original.notes.append(f"some lengths depend on the data, and a sample run failed: {error}")
    except Exception as error:
        original.notes.append(f"no sample run was made, after {describe_fault(error)}")
    return original.sizes
