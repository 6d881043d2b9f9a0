"""Putting a rewrite into the graph, behind an If that falls back on the original nodes.

The original runs where sizes that were equal at the target size differ, as when one operand is
broadcast, and where the batch is too small to gain.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_memopt.emit.edges import Edges
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import captured, inner_nodes, reads
from onnx_memopt.graph.editing import copy_node, redirect, remove_unused, replace_value
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.kinds import is_opaque_zero
from onnx_memopt.passes.shrink_memory.packing import keep_weights_packed
from onnx_memopt.passes.shrink_memory.replica import stated_value
from onnx_memopt.passes.shrink_memory.site import Recurrence
from onnx_memopt.passes.shrink_memory.trace import Trace


class GuardedRewrite:
    """Collects the two branches that replace `results`, and swaps them in."""

    def __init__(
        self, model: ir.Model, site: Recurrence, trace: Trace, results: Sequence[ir.Value]
    ) -> None:
        self.outer = Builder(model)
        self.shrunk = self.outer.nested()
        self._site, self._results = site, results
        self._tests: list[ir.Value] = []
        moved = {route.node for route in trace.routes}
        self._moved = [node for node in site.graph if node in moved]
        self._stale = self._detach_shape_readers(trace)

    def require(self, test: ir.Value) -> None:
        self._tests.append(test)

    def require_above(self, size: Dim, limit: int) -> None:
        if size.value is None or size.value <= limit:
            self.require(self.outer.op("Greater", self.outer.dim(size), self.outer.dim(limit)))

    def require_equal(self, guards: Iterable[Guard]) -> None:
        for left, right in {frozenset(guard): guard for guard in guards}.values():
            self.require(self.outer.op("Equal", self.outer.dim(left), self.outer.dim(right)))

    def install(self, outputs: Sequence[ir.Value]) -> None:
        """Finish the rewrite, given the new value for each result. No test, no If."""
        site, is_loop = self._site, self._site.node not in self._moved
        if self._tests or is_loop:
            outputs = self._choose(outputs)
            nodes = self.outer.nodes
        else:
            nodes = [*self.outer.nodes, *self.shrunk.nodes]
        site.graph.insert_before(site.node, nodes)
        for old, new in zip(self._results, outputs, strict=True):
            replace_value(old, new)
        if is_loop:  # its body now belongs to the fallback
            site.graph.remove(site.node, safe=True)
        keep_weights_packed(self.outer.model, site.shapes, site.graph, nodes)
        made = [inner for node in nodes for inner in inner_nodes(node)]
        # An unread opaque zero is what keeps a body free of memory patterns.
        remove_unused([*self._stale, *(n for n in nodes + made if not is_opaque_zero(n))])
        self._shield_captures(nodes)
        site.graph.sort()

    def _shield_captures(self, nodes: Sequence[ir.Node]) -> None:
        """Keep from the new subgraphs what makes the runtime warn or abort when it is captured."""
        graph, builder = self._site.graph, Builder(self.outer.model)
        edges = Edges(builder, self._site.shapes, "cpu")
        values = dict.fromkeys(v for node in nodes for v in captured(node) if v.graph is graph)
        shields = {value: edges.capturable(value) for value in values}
        redirect((inner for node in nodes for inner in inner_nodes(node)), shields)
        graph.extend(builder.nodes)

    def _choose(self, outputs: Sequence[ir.Value]) -> Sequence[ir.Value]:
        self.shrunk.without_memory_pattern()
        # The runtime inlines the branch of an If whose condition is constant.
        tests = self._tests or [self.outer.constant(True, bool)]
        condition = self.outer.fold("And", tests)
        branches = {
            "then_branch": self._branch(self.shrunk, outputs),
            "else_branch": self._fallback(),
        }
        results = self.outer.ops("If", [condition], len(outputs), **branches)
        set_role(results[0].producer(), NodeRole.SHRUNK)
        return results

    def _branch(self, builder: Builder, outputs: Sequence[ir.Value]) -> ir.Graph:
        branch = builder.graph([], outputs)
        for old, new in zip(self._results, branch.outputs, strict=True):
            dtype = self._site.shapes.dtype(old)
            new.type = old.type or (None if dtype is None else ir.TensorType(dtype))
        return branch

    def _fallback(self) -> ir.Graph:
        builder = self.outer.nested()
        copies: dict[ir.Value, ir.Value] = {}
        for node in dict.fromkeys([*self._moved, self._site.node]):
            copy = copy_node(builder, node, [v and copies.get(v, v) for v in node.inputs])
            redirect(inner_nodes(node), copies)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return self._branch(builder, [copies[value] for value in self._results])

    def _detach_shape_readers(self, trace: Trace) -> list[ir.Node]:
        """Work out the shapes of tensors that will be gone. Returns the nodes that may go."""
        site, affected = self._site, dict.fromkeys(self._moved)
        moved = set(affected)
        for node in list(site.graph):
            sources = [v.producer() for v in reads(node) if v.producer() in affected]
            if node is site.node or not sources:
                continue
            affected[node] = None
            if site.stated(node) is not None and (
                sources[0] in moved or sources[0] not in trace.kept
            ):
                builder = Builder(self.outer.model)
                value = stated_value(builder, site, node)
                assert value is not None
                site.graph.insert_before(node, builder.nodes)
                replace_value(node.outputs[0], value)
        return list(affected)
