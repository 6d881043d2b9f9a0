"""When each value of one graph is made, and when its bytes are read for the last time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads, reads_bytes
from onnx_memopt.ops.kinds import is_constant
from onnx_memopt.plan.records import Owner


@dataclass(frozen=True)
class Liveness:
    """Lifetimes in steps, which are positions in `order`."""

    order: Sequence[ir.Node]
    born: dict[ir.Value, int]
    """The values that this graph computes; not its inputs, weights, constants or captures."""
    last_read: dict[ir.Value, int]
    """By a node or inside its subgraphs. Taking a value's shape is no read."""
    outputs: frozenset[ir.Value]

    def end(self, value: ir.Value) -> int:
        """The last step at which the value's bytes matter."""
        if value in self.outputs:
            return len(self.order) - 1
        return self.last_read.get(value, self.born.get(value, 0))


def analyse_liveness(graph: ir.Graph) -> Liveness:
    """The lifetimes when a sorted graph runs in the order of its nodes."""
    order = list(graph)
    born: dict[ir.Value, int] = {}
    last_read: dict[ir.Value, int] = {}
    for step, node in enumerate(order):
        if reads_bytes(node):
            last_read.update(dict.fromkeys(reads(node), step))
        if not is_constant(node):
            born.update((value, step) for value in node.outputs if value.name)
    return Liveness(order, born, last_read, frozenset(graph.outputs))


def scopes(model: ir.Model) -> list[tuple[ir.Graph, Owner | None]]:
    """The main graph and every subgraph, each after the graph that owns it."""
    found: list[tuple[ir.Graph, Owner | None]] = [(model.graph, None)]
    for index, (graph, _) in enumerate(found):
        found.extend(owned_bodies(graph, index))
    return found


def owned_bodies(graph: ir.Graph, scope: int) -> Iterator[tuple[ir.Graph, Owner]]:
    """The subgraphs of the graph's own nodes. `scope` is the graph's index in a plan."""
    for position, node in enumerate(graph):
        for name, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.GRAPH and attribute.value is not None:
                yield attribute.value, Owner(scope, position, name)
            elif attribute.type is ir.AttributeType.GRAPHS:
                for index, body in enumerate(attribute.value or ()):
                    yield body, Owner(scope, position, name, index)
