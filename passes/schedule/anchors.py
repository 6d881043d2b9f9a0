"""Making the runtime keep to an order.

By default it ignores the file's order, and works back from the nodes that nothing reads, the last
in the file first. So an unread `Size(v)` at the end of the file, an anchor, sends it to `v` first.
With `PRIORITY_BASED` it follows the file, and runs each `Size` as soon as it can.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_memopt.emit.gates import has_size
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_size
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.solvers.dataflow import Dataflow
from onnx_memopt.solvers.ordering_anchors import Anchoring

_SPARED_SHARE = 0.01
"""An anchor that saves less of the peak is left out, since it might block a fusion.

At 3%, an offer on a random model missed its promised peak by 2%.
"""


def is_anchor(node: ir.Node) -> bool:
    return is_size(node) and not is_used(node.outputs[0])


def are_anchors_sound(graph: ir.Graph) -> bool:
    """Whether there are none, or no later edit has put an unanchored end behind them."""
    anchors = [node for node in graph if is_anchor(node)]
    anchored = {node.inputs[0] for node in anchors}
    ends = (node for value in graph.outputs if (node := value.producer()) is not None)
    return not anchors or (
        anchors == list(graph)[-len(anchors) :]
        and all(not anchored.isdisjoint(node.outputs) for node in ends)
    )


def plan_anchors(
    flow: Dataflow,
    order: Sequence[int],
    peak_bytes: int,
    last_nodes: Sequence[ir.Node],
    shapes: Shapes,
    device: str,
) -> Anchoring | None:
    """How to hold the runtime to about `peak_bytes`, or None if it cannot be done.

    `last_nodes` has the last node of each block, or the node that it will be a copy of.
    """
    barred: Collection[int] = range(len(order))
    if not any(_escapes_anchor(v, shapes, device) for node in last_nodes for v in node.outputs):
        barred = {b for b in order if anchor_value(last_nodes[b], shapes) is None}
    anchoring = Anchoring(flow, order, int(peak_bytes * (1 + _SPARED_SHARE)), barred)
    return anchoring if anchoring.is_possible() else None


def anchor_value(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    """Which of the node's results can take an anchor; a graph output is preferred."""
    usable = [value for value in node.outputs if has_size(value, shapes)]
    return max(usable, key=ir.Value.is_graph_output, default=None)


def _escapes_anchor(value: ir.Value, shapes: Shapes, device: str) -> bool:
    """Whether a node that the runtime adds or fuses may make this output and not be anchored.

    Such a node counts as last in the file, so the whole graph would run before any anchor.
    """
    if not value.is_graph_output() or (dtype := shapes.dtype(value)) is None:
        return False
    return not has_size(value, shapes) or (device == "cpu" and dtype == ir.DataType.FLOAT16)


def impose(
    model: ir.Model, graph: ir.Graph, order: Sequence[ir.Node], anchored: Sequence[ir.Value]
) -> None:
    """Write `order`, which may hold new nodes, and anchors on `anchored` in place of any others.

    The nodes that `order` leaves out stay at the head of the file if they were there, and
    otherwise go before their first reader.
    """
    graph.remove([node for node in graph if is_anchor(node)], safe=True)
    listed = set(order)
    others = {node: None for node in graph if node not in listed}
    placed: list[ir.Node] = []
    for node in graph:
        if node in listed:
            break
        placed.append(node)
        del others[node]

    for wanted in [*order, *others]:
        stack = [wanted] if wanted in listed or wanted in others else []
        while stack:
            makers = (value.producer() for value in reads(stack[-1]))
            if missing := next((m for m in makers if m is not None and m in others), None):
                stack.append(missing)
            else:
                others.pop(stack[-1], None)
                placed.append(stack.pop())

    builder = Builder(model)
    for value in reversed(anchored):
        builder.op("Size", value)
    graph.extend([*placed, *builder.nodes])
