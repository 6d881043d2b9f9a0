"""Decide which outputs take the memory of an input, as a view or by overwriting it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.liveness import Liveness, analyse_liveness, scopes
from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import captured
from onnx_memopt.ops.aliasing import declared_pairs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_constant
from onnx_memopt.ops.record import InplacePair
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.plan.fingerprint import fingerprint
from onnx_memopt.plan.records import PLAN_KEY, Pair, Plan, ScopePlan
from onnx_memopt.solvers.placement import ALIGNMENT_BYTES

GRANTS_KEY = "onnx_memopt.inplace"
"""Where the pairs wait for buffer-share: a plan in which nothing is placed yet."""


@dataclass(frozen=True)
class Verdict:
    """Whether a node may reuse one of its inputs, and why. It is true if it may."""

    allowed: bool
    reason: str

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(slots=True, eq=False)
class _Contents:
    """The bytes that a value and all its views show."""

    last_read: int
    protection: str | None
    """Why they may never be overwritten."""


class Grants:
    """The pairs of one graph that may share memory, and the reason for each refusal."""

    def __init__(
        self,
        liveness: Liveness,
        shapes: Shapes,
        device: str,
        *,
        donated: Collection[ir.Value] = (),
    ) -> None:
        self.pairs: list[Pair] = []
        self._verdicts: dict[tuple[ir.Node, int], Verdict] = {}
        self._liveness, self._shapes, self._device = liveness, shapes, device
        self._donated = donated
        self._contents: dict[ir.Value, _Contents] = {}
        declared = [(step, declared_pairs(node)) for step, node in enumerate(liveness.order)]
        # Views come first, since a view made later in the graph still keeps its source alive.
        for kind in ("view", "overwrite"):
            for step, pairs in declared:
                if pairs:
                    self._decide(step, [pair for pair in pairs if pair.kind == kind])
        self.pairs.sort(key=lambda pair: (pair.node, pair.output))

    def verdict(self, node: ir.Node, input_index: int) -> Verdict:
        undeclared = f"{node.op_type} declares no in-place pair for input {input_index}"
        return self._verdicts.get((node, input_index), Verdict(False, undeclared))

    def _decide(self, step: int, pairs: list[InplacePair]) -> None:
        node = self._liveness.order[step]
        taken: list[ir.Value | _Contents] = []
        for pair in pairs:
            source, target = node.inputs[pair.input], node.outputs[pair.output]
            assert source is not None
            contents = self._contents_of(source)
            if target in taken:
                refusal: str | None = f"output {pair.output} already reuses another input"
            elif pair.kind == "overwrite" and contents in taken:
                refusal = "another output already takes that buffer"
            else:
                refusal = self._refusal(step, pair, source, target)
            if refusal is None:
                taken += [target, contents]
                self._grant(step, pair, source, target)
            else:
                self._verdicts.setdefault((node, pair.input), Verdict(False, refusal))

    def _grant(self, step: int, pair: InplacePair, source: ir.Value, target: ir.Value) -> None:
        is_view = pair.kind == "view"
        dims = self._shapes.dims(source)
        guarded = not is_view and (dims is None or dims != self._shapes.dims(target))
        self.pairs.append(Pair(step, pair.input, pair.output, pair.kind, guarded))
        reason = f"output {pair.output} {'is a view of' if is_view else 'overwrites'} it"
        self._verdicts[self._liveness.order[step], pair.input] = Verdict(True, reason)
        if is_view:
            contents = self._contents[target] = self._contents_of(source)
            contents.last_read = max(contents.last_read, self._liveness.end(target))
            if target in self._liveness.outputs:
                contents.protection = f"its view {target.name!r} is a graph output"

    def _contents_of(self, value: ir.Value) -> _Contents:
        if value not in self._contents:
            self._contents[value] = _Contents(self._liveness.end(value), self._protection(value))
        return self._contents[value]

    def _protection(self, value: ir.Value) -> str | None:
        if value in self._liveness.outputs:
            return f"{value.name!r} is a graph output"
        if value in self._liveness.born or value in self._donated:
            return None
        if value.is_initializer() or is_constant(value.producer()):
            return f"{value.name!r} is a weight"
        if value.is_graph_input():
            return f"{value.name!r} is a graph input"
        return f"{value.name!r} belongs to an enclosing graph"

    def _refusal(
        self, step: int, pair: InplacePair, source: ir.Value, target: ir.Value
    ) -> str | None:
        node, contents = self._liveness.order[step], self._contents_of(source)
        if self._device not in pair.devices:
            return f"the {self._device} kernel of {node.op_type} is not known to be right in place"
        if pair.kind == "view":
            # Whoever receives an output may write to it, so it shares with nothing that lasts.
            if target in self._liveness.outputs and contents.protection:
                return f"a graph output needs memory of its own, and {contents.protection}"
            return self._size_refusal(source, target)
        if contents.protection:
            return contents.protection
        if contents.last_read > step:
            reader = self._liveness.order[contents.last_read]
            return f"its buffer is read later, by {reader.op_type} {reader.name or ''!r}"
        return self._size_refusal(source, target) or self._sharing_refusal(node, pair, source)

    def _size_refusal(self, source: ir.Value, target: ir.Value) -> str | None:
        sizes = [self._shapes.nbytes(value) for value in (source, target)]
        if None in sizes or target not in self._liveness.born:
            return f"the size of {(source if sizes[0] is None else target).name!r} is unknown"
        if sizes[0] != sizes[1]:
            return f"the output has {sizes[1]} bytes and the input {sizes[0]}"
        widths = {dtype.bitwidth for v in (source, target) if (dtype := self._shapes.dtype(v))}
        return "the elements differ in width" if len(widths) > 1 else None

    def _sharing_refusal(self, node: ir.Node, pair: InplacePair, source: ir.Value) -> str | None:
        """The node may be handed the same bytes twice, as in `Mul(x, x)`."""
        contents, shape = self._contents_of(source), self._shapes.concrete(source)
        if any(self._contents_of(value) is contents for value in captured(node)):
            return "a subgraph of the node reads the same buffer"
        for index, value in enumerate(node.inputs):
            if value is None or index == pair.input or self._contents_of(value) is not contents:
                continue
            twin = InplacePair(index, pair.output, pair.kind, pair.devices)
            if twin not in declared_pairs(node) or self._shapes.concrete(value) != shape:
                return f"input {index} reads the same buffer"
        return None


class InplaceInfererPass(MemoryPass):
    """Grant each declared pair whose input nothing needs afterwards. The graph does not change."""

    name = "inplace-inferer"
    only_annotates = True
    _grants: dict[ir.Graph, Grants] | None = None

    def run(self, model: ir.Model, goal: Goal) -> bool:
        shapes = planning_shapes(model, goal.sizes)
        self._grants = {}
        planned = []
        for graph, owner in scopes(model):
            grants = self._grants[graph] = Grants(analyse_liveness(graph), shapes, goal.device)
            planned.append(ScopePlan(owner, tuple(range(len(graph))), tuple(grants.pairs)))
        plan = Plan(fingerprint(model), goal.provider, goal.sizes, ALIGNMENT_BYTES, tuple(planned))
        counts = Counter(pair.kind for scope in planned for pair in scope.pairs)
        self.notes.append(f"{counts['overwrite']} overwrites and {counts['view']} views granted")

        earlier = dict(model.metadata_props)
        model.metadata_props.pop(PLAN_KEY, None)
        model.metadata_props[GRANTS_KEY] = plan.to_json()
        return model.metadata_props != earlier

    def may_reuse(self, node: ir.Node, input_index: int = 0) -> Verdict:
        """What the last call of the pass decided for an input of a node, and why."""
        if self._grants is None:
            raise InputError("run the pass on the model before asking about its nodes")
        if not isinstance(node.graph, ir.Graph) or node.graph not in self._grants:
            return Verdict(False, "the node is in a local function, or not in the planned model")
        return self._grants[node.graph].verdict(node, input_index)
