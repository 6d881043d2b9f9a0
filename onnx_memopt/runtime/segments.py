"""Where a graph is cut. The cuts hold for all input sizes.

A segment is one kernel that touches a large tensor, with the views and the small arithmetic that
come before it. Cutting around anything smaller would gain nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads, reads_bytes
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.runtime.memory import PLAIN_TYPES

Largeness = Callable[[ir.Value], float]
"""A tensor's size, where 1 is large enough to be worth a cut."""

LEAST_LARGE_BYTES = 16_384
"""A cut costs 22 us, which is already ten times what an elementwise kernel of this size takes."""
# A GPU waits for the host at each cut, so there only this share of the largest tensor is worth one.
_LARGE_SHARE_ON_GPU = 1 / 8
# Many small tensors add up, so a segment also ends once it has made this much.
_MOST_HELD = 3


@dataclass(frozen=True, eq=False)
class GraphSegment:
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    """What it takes from the caller and from earlier segments; the runtime holds the weights."""
    outputs: tuple[ir.Value, ...]
    """What it hands to later segments and to the caller."""
    is_python: bool


def fixed_bytes_of(value: ir.Value, shapes: Shapes) -> int | None:
    """The bytes of a value that has one size whatever the inputs are."""
    dims = shapes.dims(value)
    return None if dims is None or any(s.value is None for s in dims) else shapes.nbytes(value)


def largeness_on_host(shapes: Shapes) -> Largeness:
    """The measure of size on the CPU. A tensor whose size varies counts as large."""

    def largeness(value: ir.Value) -> float:
        nbytes = fixed_bytes_of(value, shapes)
        return 1.0 if nbytes is None else nbytes / LEAST_LARGE_BYTES

    return largeness


def largeness_on_gpu(graph: ir.Graph, shapes: Shapes) -> Largeness:
    """The measure of size on a GPU, at `shapes`. A tensor of unknown size counts as empty."""
    sizes = (shapes.nbytes(value) or 0 for node in graph for value in node.outputs)
    large_bytes = max(LEAST_LARGE_BYTES, max(sizes, default=0) * _LARGE_SHARE_ON_GPU)
    return lambda value: (shapes.nbytes(value) or 0) / large_bytes


def cut(
    order: Sequence[ir.Node],
    shapes: Shapes,
    largeness: Largeness,
    python_operators: Collection[str],
) -> list[GraphSegment]:
    """The segments of a graph's nodes."""
    last_use = {value: step for step, node in enumerate(order) for value in reads(node)}
    is_python = [operator_name(node) in python_operators for node in order]
    groups: list[list[ir.Node]] = [[]]
    inseparable_until, held = 0, 0.0
    for step, node in enumerate(order):
        groups[-1].append(node)
        for value in node.outputs:
            if shapes.dtype(value) not in PLAIN_TYPES:  # It has no address to be handed over by.
                inseparable_until = max(inseparable_until, last_use.get(value, step))
        wants_cut = any(is_python[step : step + 2])
        if not _is_free(node):
            made = [largeness(value) for value in node.outputs if value.name]
            read = [largeness(value) for value in reads(node) if not is_weight(value)]
            held += sum(made)
            wants_cut |= max([*made, *read], default=0) >= 1 or held >= _MOST_HELD
        if wants_cut and inseparable_until <= step:
            groups.append([])
            held = 0.0
    ends = itertools.accumulate(map(len, groups))
    return [
        _segment(nodes, lambda value, end=end: last_use.get(value, 0) >= end, python_operators)
        for nodes, end in zip(groups, ends, strict=True)
        if nodes
    ]


def _is_free(node: ir.Node) -> bool:
    """Whether it moves no bytes. A view that is a graph output may have to be a copy."""
    is_view = runtime_reuse(node) == "view" and not node.outputs[0].is_graph_output()
    return is_view or not reads_bytes(node)


def is_weight(value: ir.Value) -> bool:
    return value.is_initializer() and not value.is_graph_input()


def _segment(
    nodes: list[ir.Node], is_used_later: Callable[..., bool], python_operators: Collection[str]
) -> GraphSegment:
    is_python = any(operator_name(node) in python_operators for node in nodes)
    made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
    inputs = dict.fromkeys(value for node in nodes for value in reads(node) if value not in made)
    return GraphSegment(
        tuple(nodes),
        tuple(value for value in inputs if is_python or not is_weight(value)),
        tuple(v for v in made if is_python or v.is_graph_output() or is_used_later(v)),
        is_python,
    )
