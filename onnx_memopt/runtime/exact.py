"""Runs a stored plan to the letter, to prove it on the real kernels.

Each node of the main graph runs alone, unoptimised, at the stored offsets; and after each step
every byte that the plan calls dead is poisoned, so that a wrong plan gives wrong values.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.modelio import ModelSource, load_model, save_model
from onnx_memopt.plan.records import Scope, read_plan
from onnx_memopt.runtime.launcher import Launcher
from onnx_memopt.runtime.layout import Layout
from onnx_memopt.runtime.lowering import compute_every_output
from onnx_memopt.runtime.memory import HOST, Array, Tensor
from onnx_memopt.runtime.program import Program
from onnx_memopt.runtime.segments import cut
from onnx_memopt.runtime.source import temporary_folder
from onnx_memopt.runtime.static import run_layout
from onnx_memopt.runtime.steps import Stepper

_POISON = 0xFF  # Not a number as a float, and -1 as an integer.


def run_stored_plan(source: ModelSource, feed: Mapping[str, Array]) -> list[Array]:
    """The outputs, on the CPU. The feed must have the sizes that the plan is for."""
    with temporary_folder() as name:
        (path, *_) = save_model(load_model(source), Path(name, "model.onnx"), external_data=True)
        model = load_model(path)
        plan = read_plan(model)
        if plan is None or not plan.matches(model):
            raise InputError("the model has no plan, or one that no longer matches its graph")
        if plan.provider != "cpu":
            raise InputError(f"the plan is for {plan.provider}, and this runs on the CPU")
        for key, array in feed.items():
            if plan.sizes.shapes.get(key, array.shape) != array.shape:
                raise InputError(f"the plan is for {key!r} of shape {plan.sizes.shapes[key]}")

        scope, nodes = plan.scopes[0], list(model.graph)
        compute_every_output(model.graph)
        order = [*(nodes[index] for index in scope.order), *list(model.graph)[len(nodes) :]]
        program = Program(
            model, lambda _, shapes: cut(order, shapes, None), Launcher(None, None), {}, path.parent
        )
        if any(len(segment.nodes) > 1 for segment in program.segments):
            raise InputError("the graph has values that are no plain tensors")
        shapes = program.shapes_at(plan.sizes)
        known = {v: shape for v in program.dtypes if (shape := shapes.concrete(v)) is not None}
        placed = {name: buffer.offset for buffer in scope.buffers for name in buffer.values}
        offsets = {value: placed[value.name] for value in known if value.name in placed}
        layout = Layout(known, offsets, {}, [], scope.arena_bytes, scope.lower_bound_bytes)
        return _run_poisoned(program, layout, scope, order, feed)


def _run_poisoned(
    program: Program, layout: Layout, scope: Scope, order: list[ir.Node], feed: Mapping[str, Array]
) -> list[Array]:
    arena = HOST.allocate(scope.arena_bytes)
    arena_bytes = Tensor(
        arena.address, (arena.nbytes,), ir.DataType.UINT8, HOST, arena.owner
    ).view()
    arena_bytes[:] = _POISON
    step_of, last_step = {node: step for step, node in enumerate(order)}, len(scope.order) - 1

    def poison(segment: int) -> None:
        step = min(step_of[program.segments[segment].nodes[0]], last_step)
        lasting = (
            b for b in scope.buffers if b.first_step <= step < b.last_step + (step == last_step)
        )
        end = 0
        for buffer in sorted(lasting, key=lambda buffer: buffer.offset):
            arena_bytes[end : buffer.offset] = _POISON
            end = max(end, buffer.offset + buffer.size_bytes)
        arena_bytes[end:] = _POISON

    tensors = dict(program.constants)
    for value in program.model.graph.inputs:
        if value.name in feed:
            tensors[value] = Tensor.of_array(
                np.require(feed[value.name or ""], requirements=["C", "A"])
            )
    run_layout(program, Stepper(program), layout, arena, tensors, after_segment=poison)
    return [np.array(tensors[value].view()) for value in program.model.graph.outputs]
