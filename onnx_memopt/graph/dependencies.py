"""What a node reads, counting its subgraphs, and the order in which the runtime runs nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import onnx_ir as ir

from onnx_memopt.ops.kinds import reads_only_shape

_Operand = TypeVar("_Operand", ir.Value, ir.Value | None)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH and attribute.value is not None:
            yield attribute.value
        elif attribute.type is ir.AttributeType.GRAPHS and attribute.value is not None:
            yield from attribute.value


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """The nodes of its subgraphs, at any depth."""
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]


def captured(node: ir.Node) -> list[ir.Value]:
    """The values of enclosing scopes that the node's subgraphs use, at any depth."""
    found: dict[ir.Value, None] = {}
    for body in subgraphs(node):
        own = {*body.inputs, *body.initializers.values()}
        own.update(output for inner in body for output in inner.outputs)
        used = [value for inner in body for value in reads(inner)]
        found.update(dict.fromkeys(value for value in [*used, *body.outputs] if value not in own))
    return list(found)


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, then what it captures. A value may appear twice."""
    values = [value for value in node.inputs if value is not None]
    return (
        values + captured(node)
        if node.attributes and any(True for _ in subgraphs(node))
        else values
    )


def reads_bytes(node: ir.Node) -> bool:
    """Whether the node looks at the elements of its inputs, and not only at their shapes."""
    return not reads_only_shape(node)


def origin(value: _Operand, passes: Callable[[ir.Node], object]) -> _Operand:
    """The value that is reached by going back through the first input of each node that passes."""
    while value and (node := value.producer()) and passes(node) and node.inputs[0]:
        value = node.inputs[0]
    return value


def runtime_order(graph: ir.Graph) -> list[ir.Node]:
    """The runtime's default order: depth first from the sinks, latest in the file first."""
    position = {node: index for index, node in enumerate(graph)}
    producers: dict[ir.Node, list[ir.Node]] = {}
    has_consumer: set[ir.Node] = set()
    for node in position:
        makers = {value.producer() for value in reads(node)}
        own = [maker for maker in makers if maker is not None and maker in position]
        producers[node] = sorted(own, key=position.__getitem__)
        has_consumer.update(own)

    order: list[ir.Node] = []
    entered: set[ir.Node] = set()
    stack = [(node, False) for node in position if node not in has_consumer]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in entered:
            entered.add(node)
            stack.append((node, True))
            stack.extend((maker, False) for maker in producers[node] if maker not in entered)
    return order
