"""A naive check of a plan, which shares no reasoning with the planner.

It plays the plan step by step: writing a block destroys whatever lay there, and reading a value
that was destroyed is a fault. The lifetimes that the plan states are compared, never trusted.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.liveness import owned_bodies
from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.errors import ValidationError
from onnx_memopt.graph.dependencies import reads, reads_bytes
from onnx_memopt.ops.aliasing import declared_pairs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_constant
from onnx_memopt.ops.scratch import scratch_requests
from onnx_memopt.plan.records import BODIES, ArenaBuffer, ArenaScratch, Pair, Plan, ScopePlan


def check_plan(model: ir.Model, plan: Plan) -> None:
    """Raise `ValidationError` if carrying out the plan on this model could go wrong."""
    _require(plan.matches(model), "it was made for another graph")
    shapes = planning_shapes(model, plan.sizes)
    planned = {scope.owner: index for index, scope in enumerate(plan.scopes)}
    graphs = [(0, model.graph)]
    for index, graph in graphs:
        body_bytes: dict[int, int] = defaultdict(int)
        for body, owner in owned_bodies(graph, index):
            _require(owner in planned, "a subgraph has no plan")
            graphs.append((planned[owner], body))
            needed = plan.scopes[planned[owner]].arena_bytes
            body_bytes[owner.node] = max(body_bytes[owner.node], needed)
        _PlanReplay(graph, plan.scopes[index], plan, shapes).run(body_bytes)
    _require(len(graphs) == len(plan.scopes), "a scope belongs to no subgraph")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValidationError(f"the memory plan is wrong: {fault}")


@dataclass(eq=False)
class _Write:
    """Bytes that were written once; a value and its views all point at the same record."""

    start: int
    end: int
    is_intact: bool = True


class _PlanReplay:
    def __init__(self, graph: ir.Graph, scope: ScopePlan, plan: Plan, shapes: Shapes) -> None:
        self.graph, self.nodes, self.scope, self.shapes = graph, list(graph), scope, shapes
        self.device, self.alignment = plan.provider.partition(":")[0], plan.alignment_bytes
        self.buffer_of = {name: buffer for buffer in scope.buffers for name in buffer.values}
        self.unsized = set(scope.unsized)
        self.unmade = {value for node in self.nodes for value in node.outputs}
        self.written: dict[ir.Value, _Write] = {}
        self.intact: list[_Write] = []

    def run(self, body_bytes: dict[int, int]) -> None:
        _require(sorted(self.scope.order) == list(range(len(self.nodes))), "the order is not whole")
        pairs: dict[int, list[Pair]] = defaultdict(list)
        for pair in self.scope.pairs:
            pairs[pair.node].append(pair)
        scratch = {(block.node, block.name): block for block in self.scope.scratch}
        held: dict[str, list[_Write]] = defaultdict(list)
        for step, position in enumerate(self.scope.order):
            node = self.nodes[position]
            _require(self.unmade.isdisjoint(reads(node)), f"{node.op_type} runs before its input")
            self.unmade.difference_update(node.outputs)
            needed = self._read(node, step) + held.pop(node.name or "", [])
            _require(all(write.is_intact for write in needed), "saved scratch was overwritten")
            needed = self._write_outputs(node, step, pairs[position], needed)

            requests = [(r.name, r.nbytes, r.until) for r in scratch_requests(node, self.shapes)]
            for name, nbytes, until in [*requests, (BODIES, body_bytes.get(position), None)]:
                if nbytes:
                    what = f"scratch {name!r} of {node.op_type}"
                    needed.append(self._write(scratch.get((position, name)), nbytes, step, what))
                    if until is not None:
                        held[until].append(needed[-1])
            _require(all(write.is_intact for write in needed), f"{_label(node)} overlaps itself")
        lasting = [self.written[value] for value in self.graph.outputs if value in self.written]
        lasting += [write for writes in held.values() for write in writes]
        _require(all(write.is_intact for write in lasting), "an output is overwritten")

    def _read(self, node: ir.Node, step: int) -> list[_Write]:
        values = [value for value in reads(node) if value in self.written and reads_bytes(node)]
        for value in values:
            _require(self.written[value].is_intact, f"{value.name!r} is overwritten, then read")
            buffer = self.buffer_of[value.name or ""]
            _require(step <= buffer.last_step, f"{value.name!r} is read after its stated end")
        return [self.written[value] for value in values]

    def _write_outputs(
        self, node: ir.Node, step: int, pairs: list[Pair], needed: list[_Write]
    ) -> list[_Write]:
        """Returns what must stay intact through the step: inputs not given up, and outputs."""
        shared = {pair.output: pair for pair in pairs}
        for pair in pairs:
            self._check_pair(node, pair)
        for index, value in enumerate(node.outputs):
            if not value.name or is_constant(node):
                continue
            nbytes, buffer = self.shapes.nbytes(value), self.buffer_of.get(value.name)
            if nbytes is None:
                _require(value.name in self.unsized and not buffer, f"{value.name!r} has no size")
                continue
            pair_here = shared.get(index)
            source = node.inputs[pair_here.input] if pair_here else None
            old = self.written.get(source) if source else None
            if pair_here and pair_here.kind == "view":
                if old is not None:
                    self.written[value] = old
                continue
            if old is not None:
                needed = [write for write in needed if write is not old]
            self.written[value] = self._write(buffer, nbytes, step, repr(value.name))
            needed.append(self.written[value])
        return needed

    def _check_pair(self, node: ir.Node, pair: Pair) -> None:
        safe = [other for other in declared_pairs(node) if self.device in other.devices]
        declared = {(other.input, other.output, other.kind) for other in safe}
        what = f"{_label(node)} reuses input {pair.input}"
        _require((pair.input, pair.output, pair.kind) in declared, f"{what}, which is not declared")
        source, target = node.inputs[pair.input], node.outputs[pair.output]
        assert source is not None
        nbytes = self.shapes.nbytes(source)
        _require(nbytes is not None and nbytes == self.shapes.nbytes(target), f"{what} unequally")
        old = self.written.get(source)
        ours = self.buffer_of.get(source.name or "") if old else None
        _require(ours is self.buffer_of.get(target.name or ""), f"{what} from another buffer")
        if pair.kind == "overwrite":
            _require(old, f"{what}, which this graph does not own")
            twins = [i for i, v in enumerate(node.inputs) if v and self.written.get(v) is old]
            is_safe = all((index, pair.output, pair.kind) in declared for index in twins)
            _require(is_safe, f"{what} while it reads the same bytes through another")

    def _write(
        self, block: ArenaBuffer | ArenaScratch | None, nbytes: int, step: int, what: str
    ) -> _Write:
        _require(block is not None and block.size_bytes >= nbytes, f"{what} has too little room")
        assert block is not None
        _require(block.offset % self.alignment == 0, f"{what} is not aligned")
        _require(0 <= block.offset <= self.scope.arena_bytes - nbytes, f"{what} leaves the arena")
        _require(block.first_step <= step <= block.last_step, f"{what} is outside its lifetime")
        new = _Write(block.offset, block.offset + nbytes)
        if nbytes:
            low = bisect.bisect_right(self.intact, new.start, key=lambda write: write.end)
            high = bisect.bisect_left(self.intact, new.end, key=lambda write: write.start)
            for write in self.intact[low:high]:
                write.is_intact = False
            self.intact[low:high] = [new]
        return new


def _label(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}" if node.outputs else node.op_type
