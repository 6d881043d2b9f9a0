"""Join the granted pairs into buffers, and give each an offset in one arena."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.liveness import Liveness, analyse_liveness, scopes
from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.scratch import scratch_requests
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.inplace_inferer import GRANTS_KEY, Grants
from onnx_memopt.plan.fingerprint import fingerprint
from onnx_memopt.plan.records import (
    BODIES,
    PLAN_KEY,
    ArenaBuffer,
    ArenaScratch,
    Owner,
    Pair,
    Plan,
    ScopePlan,
)
from onnx_memopt.solvers.placement import ALIGNMENT_BYTES, Block, align, lower_bound, place
from onnx_memopt.units import format_bytes


def join_buffers(liveness: Liveness, pairs: Iterable[Pair]) -> dict[ir.Value, list[ir.Value]]:
    """The computed values that share memory, under the first value to hold it.

    That first value is not among them when it comes from outside, as a graph input does.
    """
    root: dict[ir.Value, ir.Value] = {}
    for pair in pairs:
        node = liveness.order[pair.node]
        source = node.inputs[pair.input]
        assert source is not None
        root[node.outputs[pair.output]] = root.get(source, source)
    buffers: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for value in liveness.born:
        buffers[root.get(value, value)].append(value)
    return buffers


def request_scratch(
    order: Sequence[ir.Node], shapes: Shapes
) -> tuple[list[ArenaScratch], list[int]]:
    """The scratch of the nodes, not yet placed, and the nodes whose scratch cannot be sized."""
    named = {node.name: step for step, node in enumerate(order)}
    sized, unsized = [], []
    for step, node in enumerate(order):
        for request in scratch_requests(node, shapes):
            last = step if request.until is None else named.get(request.until, -1)
            if last < step:
                last = len(order) - 1  # No such later node: the safe end is the graph's.
            if request.nbytes is None:
                unsized.append(step)
            elif request.nbytes:
                sized.append(ArenaScratch(step, request.name, 0, request.nbytes, step, last))
    return sized, unsized


class BufferSharePass(MemoryPass):
    """Store the plan. Without inplace-inferer before it, each value has a buffer of its own."""

    name = "buffer-share"
    only_annotates = True

    def run(self, model: ir.Model, goal: Goal) -> bool:
        shapes, graphs = planning_shapes(model, goal.sizes), scopes(model)
        plan = Plan(fingerprint(model), goal.provider, goal.sizes, ALIGNMENT_BYTES, ())
        granted = _granted_pairs(model, plan)
        planner = _Planner(model, shapes, goal.device)
        planned = [
            planner.plan_scope(index, *graphs[index], granted.get(index, ()))
            for index in reversed(range(len(graphs)))  # A body's arena is its owner's scratch.
        ]
        plan = dataclasses.replace(plan, scopes=tuple(reversed(planned)))
        self.notes.append(_summary(plan))

        earlier = dict(model.metadata_props)
        model.metadata_props.pop(GRANTS_KEY, None)
        model.metadata_props[PLAN_KEY] = plan.to_json()
        return model.metadata_props != earlier


def _granted_pairs(model: ir.Model, wanted: Plan) -> Mapping[int, Sequence[Pair]]:
    """The pairs of each scope, if inplace-inferer granted them for this graph and these sizes."""
    text = model.metadata_props.get(GRANTS_KEY) or model.metadata_props.get(PLAN_KEY)
    try:
        stored = Plan.from_json(text or "")
    except InputError:
        return {}
    if dataclasses.replace(stored, scopes=()).to_json() != wanted.to_json():
        return {}
    return {index: scope.pairs for index, scope in enumerate(stored.scopes)}


class _Planner:
    def __init__(self, model: ir.Model, shapes: Shapes, device: str) -> None:
        self._functions, self._shapes, self._device = model.functions, shapes, device
        self._bodies: dict[int, dict[int, list[ScopePlan]]] = defaultdict(lambda: defaultdict(list))

    def plan_scope(
        self, index: int, graph: ir.Graph, owner: Owner | None, pairs: Sequence[Pair]
    ) -> ScopePlan:
        liveness = analyse_liveness(graph)
        if pairs:
            # They come out of a file, so each counts only if it would be granted again.
            stored = set(pairs)
            pairs = [p for p in Grants(liveness, self._shapes, self._device).pairs if p in stored]
        buffers, unsized = self._buffers(liveness, pairs)
        scratch, unsized_scratch = request_scratch(liveness.order, self._shapes)
        calls = (s for s, node in enumerate(graph) if node.op_identifier() in self._functions)
        unsized_scratch.extend(calls)

        records: list[ArenaBuffer | ArenaScratch] = [*buffers, *scratch]
        blocks = [Block(align(r.size_bytes), r.first_step, r.last_step) for r in records]
        least = list(blocks)
        for step, bodies in sorted(self._bodies[index].items()):
            arena_bytes = max(body.arena_bytes for body in bodies)
            records.append(ArenaScratch(step, BODIES, 0, arena_bytes, step, step))
            blocks.append(Block(arena_bytes, step, step))
            least.append(Block(max(body.lower_bound_bytes for body in bodies), step, step))

        placement = place(blocks)
        offsets = zip(records, placement.offsets, strict=True)
        records = [dataclasses.replace(record, offset=offset) for record, offset in offsets]
        scope = ScopePlan(
            owner=owner,
            order=tuple(range(len(graph))),
            pairs=tuple(pairs),
            buffers=tuple(record for record in records if isinstance(record, ArenaBuffer)),
            scratch=tuple(record for record in records if isinstance(record, ArenaScratch)),
            unsized=tuple(unsized),
            unsized_scratch=tuple(sorted(set(unsized_scratch))),
            arena_bytes=placement.height,
            lower_bound_bytes=lower_bound(least),
        )
        if owner is not None:
            self._bodies[owner.scope][owner.node].append(scope)
        return scope

    def _buffers(
        self, liveness: Liveness, pairs: Sequence[Pair]
    ) -> tuple[list[ArenaBuffer], list[str]]:
        buffers: list[ArenaBuffer] = []
        unsized: list[str] = []
        for root, values in join_buffers(liveness, pairs).items():
            if root not in liveness.born:
                continue
            names = tuple(value.name or "" for value in values)
            nbytes = self._shapes.nbytes(root)
            if nbytes is None:
                unsized.extend(names)
            else:
                last = max(map(liveness.end, values))
                buffers.append(ArenaBuffer(names, 0, nbytes, liveness.born[root], last))
        return buffers, unsized


def _summary(plan: Plan) -> str:
    buffers = sum(len(scope.buffers) for scope in plan.scopes)
    return (
        f"{buffers} buffers in a planned arena of {format_bytes(plan.arena_bytes)} "
        f"(lower bound {format_bytes(plan.lower_bound_bytes)})"
    )
