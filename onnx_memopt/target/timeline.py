"""The runtime's program by the nodes of the file: what each takes, and what is alive at it.

Weights and the scope's inputs are someone else's memory, and are not counted. Nor is the arena's
waste: `estimate` adds those.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.cost import WorkKind, work_kind
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.scratch import saved_scratch
from onnx_memopt.target.buffers import lifetimes
from onnx_memopt.target.control import held_bytes, stacked_bytes
from onnx_memopt.target.program import Kernel, Program, lower
from onnx_memopt.target.runtime_shapes import RuntimeShapes


@dataclass(eq=False)
class Buffer:
    """Memory that one value allocates, and that its views and overwriters then share."""

    values: list[ir.Value]
    nbytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True, eq=False)
class Timeline:
    graph: ir.Graph
    order: Sequence[ir.Node]
    step_of: dict[ir.Node, int]
    kernels_of: dict[ir.Node, list[Kernel]]
    """A fused kernel stands under its main node, with the changes of layout that it needs."""
    fused: set[ir.Node]
    """The nodes that lie within the kernel of another."""
    buffers: list[Buffer]
    buffer_of: dict[ir.Value, Buffer]
    scratch_bytes: list[int]
    """For each step: memory inside the kernel, or inside the node's body."""
    live_bytes: list[int]
    """For each step, scratch included."""
    carried_bytes: list[int]
    """For each step, and for the end: what it takes over from the steps before."""
    body_of: dict[ir.Node, Timeline]
    peak_bytes: int
    known: RuntimeShapes
    relaid_bytes: list[int]
    """For each step: what a change of layout frees of `live_bytes` before the rest comes."""

    @functools.cached_property
    def only_blocked(self) -> set[ir.Value]:
        """The values that exist only in the blocked layout of convolutions."""
        tensors = [t for kernels in self.kernels_of.values() for k in kernels for t in k.outputs]
        return {t.value for t in tensors} - {t.value for t in tensors if not t.is_blocked}

    @functools.cached_property
    def blocked_followers(self) -> set[ir.Node]:
        """Nodes that work in that layout and hand it on, but only if their inputs come in it."""
        return {
            node
            for kernels in self.kernels_of.values()
            for kernel in kernels
            if kernel.outputs and kernel.outputs[0].value in self.only_blocked
            for node in (kernel.node, *kernel.fused)
            if work_kind(node) not in (WorkKind.CONVOLUTION, WorkKind.POOL)
        }


def build_timeline(graph: ir.Graph, shapes: Shapes, device: str = "cpu") -> Timeline:
    """A value of unknown size counts as nothing."""
    return timeline_of(lower(graph, shapes, device)[0], shapes)


def timeline_of(program: Program, shapes: Shapes) -> Timeline:
    order, kernels = program.order, program.kernels
    buffers: list[Buffer] = []
    buffer_of: dict[ir.Value, Buffer] = {}
    changes = [0] * (len(kernels) + 1)
    for life in lifetimes(program):
        changes[life.first_step] += life.tensor.nbytes
        changes[life.last_step + 1] -= life.tensor.nbytes
        last_step = len(order) - 1 if life.is_output else kernels[life.last_step].step
        values = [tensor.value for tensor in (life.tensor, *life.sharers)]
        buffers.append(Buffer(values, life.tensor.nbytes, kernels[life.first_step].step, last_step))
        buffer_of.update((value, buffers[-1]) for value in values if value not in buffer_of)

    kernels_of: dict[ir.Node, list[Kernel]] = defaultdict(list)
    body_of: dict[ir.Node, Timeline] = {}
    scratch = [0] * len(order)
    for kernel in kernels:
        node, step = kernel.node, kernel.step
        kernels_of[node].append(kernel)
        scratch[step] += sum(kernel.scratch_bytes)
        for request in saved_scratch(node, shapes) if kernel.scratch_bytes else ():
            until = (s for s in range(step, len(order)) if order[s].name == request.until)
            buffers.append(Buffer([], request.nbytes or 0, step, next(until, len(order) - 1)))
            scratch[step] -= request.nbytes or 0
        if kernel.body:
            body_of[node] = timeline_of(kernel.body, shapes)
            scratch[step] += _body_bytes(node, shapes, body_of[node].peak_bytes)

    born, freed = [0] * len(order), [0] * (len(order) + 1)
    for buffer in buffers:
        born[buffer.first_step] += buffer.nbytes
        freed[buffer.last_step + 1] += buffer.nbytes
    held = list(itertools.accumulate(b - f for b, f in zip(born, freed, strict=False)))
    live = [nbytes + extra for nbytes, extra in zip(held, scratch, strict=True)]
    carried = [nbytes - new for nbytes, new in zip(held, born, strict=True)]
    carried.append(sum(tensor.nbytes for tensor in program.outputs))
    fullest: dict[int, int] = {}
    for kernel, nbytes in zip(kernels, itertools.accumulate(changes), strict=False):
        fullest[kernel.step] = max(fullest.get(kernel.step, 0), nbytes)
    is_relaid = {k.step for k in kernels if any(t.is_blocked for t in k.inputs + k.outputs)}
    relaid = [n - fullest[step] if step in is_relaid else 0 for step, n in enumerate(held)]
    step_of = {node: step for step, node in enumerate(order)}
    return Timeline(
        program.graph,
        order,
        step_of,
        dict(kernels_of),
        {node for kernel in kernels for node in kernel.fused},
        buffers,
        buffer_of,
        scratch,
        live,
        carried,
        body_of,
        max(live, default=0),
        program.known,
        relaid,
    )


def _body_bytes(node: ir.Node, shapes: Shapes, peak_bytes: int) -> int:
    if node.op_type == "If":  # a branch writes straight into the node's outputs
        return max(peak_bytes - sum(shapes.nbytes(value) or 0 for value in node.outputs), 0)
    return sum(held_bytes(node, shapes)) + max(peak_bytes, sum(stacked_bytes(node, shapes)))
