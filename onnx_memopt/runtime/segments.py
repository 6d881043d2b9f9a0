"""Where a graph is cut. The cuts hold for all input sizes.

A segment is one kernel that touches a large tensor, with the views and the small arithmetic that
come before it. Cutting around anything smaller would gain nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.dependencies import reads, reads_bytes
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.runtime.memory import PLAIN_TYPES

_LEAST_LARGE_ELEMENTS = 4096
# A GPU waits for the host at each cut, so only its largest tensors are worth one.
_LEAST_SHARE_ON_A_GPU = 1 / 8


@dataclass(frozen=True, eq=False)
class Segment:
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    """What it takes from the caller and from earlier segments; the runtime holds the weights."""
    outputs: tuple[ir.Value, ...]
    """What it hands to later segments and to the caller."""
    is_python: bool


def is_large_at_some_size(shapes: Shapes) -> Callable[[ir.Value], bool]:
    def is_large(value: ir.Value) -> bool:
        sizes = [size.value for size in shapes.dims(value) or ()]
        if shapes.dims(value) is None or None in sizes:
            return True
        return math.prod(size or 0 for size in sizes) >= _LEAST_LARGE_ELEMENTS

    return is_large


def is_among_the_largest(graph: ir.Graph, shapes: Shapes) -> Callable[[ir.Value], bool]:
    """At the sizes of `shapes`. One whose size is unknown could not be placed anyway."""
    largest = max((shapes.nbytes(v) or 0 for node in graph for v in node.outputs), default=0)
    return lambda value: (shapes.nbytes(value) or 0) > largest * _LEAST_SHARE_ON_A_GPU


def cut(
    order: Sequence[ir.Node],
    shapes: Shapes,
    is_large: Callable[[ir.Value], bool] | None,
    python_operators: Collection[str] = (),
) -> list[Segment]:
    """The segments of a graph's nodes; without `is_large`, one for each node."""
    last_use = {value: step for step, node in enumerate(order) for value in reads(node)}
    is_python = [operator_name(node) in python_operators for node in order]
    groups: list[list[ir.Node]] = [[]]
    inseparable_until = 0
    for step, node in enumerate(order):
        groups[-1].append(node)
        for value in node.outputs:
            if shapes.dtype(value) not in PLAIN_TYPES:  # It has no address to be handed over by.
                inseparable_until = max(inseparable_until, last_use.get(value, step))
        wants_cut = is_large is None or any(is_python[step : step + 2]) or _closes(node, is_large)
        if wants_cut and inseparable_until <= step:
            groups.append([])
    ends = itertools.accumulate(map(len, groups))
    return [
        _segment(nodes, lambda value, end=end: last_use.get(value, 0) >= end, python_operators)
        for nodes, end in zip(groups, ends, strict=True)
        if nodes
    ]


def _closes(node: ir.Node, is_large: Callable[[ir.Value], bool]) -> bool:
    is_free_view = runtime_reuse(node) == "view" and not node.outputs[0].is_graph_output()
    if is_free_view or not reads_bytes(node):
        return False
    return any(v.name and not is_weight(v) and is_large(v) for v in (*reads(node), *node.outputs))


def is_weight(value: ir.Value) -> bool:
    return value.is_initializer() and not value.is_graph_input()


def _segment(
    nodes: list[ir.Node], is_used_later: Callable[..., bool], python_operators: Collection[str]
) -> Segment:
    is_python = any(operator_name(node) in python_operators for node in nodes)
    made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
    inputs = dict.fromkeys(value for node in nodes for value in reads(node) if value not in made)
    return Segment(
        tuple(nodes),
        tuple(value for value in inputs if is_python or not is_weight(value)),
        tuple(v for v in made if is_python or v.is_graph_output() or is_used_later(v)),
        is_python,
    )
