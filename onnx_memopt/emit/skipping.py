"""A tile of attention reads only the keys that its mask leaves to one of its rows.

The span is read from the mask as the tile runs, so it follows windows, padding and a past alike.
A hidden key weighs exactly nothing if all numbers are moderate and each row sees a key, and a guard
against NaN cannot fire then. An If keeps the original nodes for any other tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import copy_node, is_no_op, replace_node
from onnx_memopt.graph.roles import expect_percent, is_added
from onnx_memopt.ops.nodes import attribute, operator_name, softmax_axes

# Operands whose squares sum to less than the first, scaled by at most the second, give scores
# that are lost beside the third.
_MOST_SQUARES, _MOST_SCALE, _HIDDEN = 1e24, 1e3, -1e30
_SEEN_PERCENT = 50  # of the keys, by the average tile under a causal mask: a triangle
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class _MaskedAttention:
    scoring: list[ir.Node]
    """From the product of queries and keys to the Softmax."""
    guard: list[ir.Node]
    product: ir.Node
    mask: ir.Value

    @property
    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        (queries, keys), values = self.scoring[0].inputs, self.product.inputs[1]
        keys = self.turning.inputs[0] if self.turning else keys
        assert queries and keys and values
        return queries, keys, values

    @property
    def turning(self) -> ir.Node | None:
        """The Transpose of the keys, if the loop holds it for the runtime to fuse."""
        node = _private_maker(self.scoring[0].inputs[1])
        is_turn = node and operator_name(node) == "Transpose" and "perm" in node.attributes
        return node if is_turn else None


def skip_hidden_keys(model: ir.Model, goal: Goal, shapes: Shapes) -> int:
    """Skip hidden keys in the added Scans. Returns how many layers of attention changed."""
    candidates = [
        (loop, node)
        for loop in model.graph.all_nodes()
        if loop.op_type == "Scan" and is_added(loop)
        for node in loop.attributes["body"].as_graph()
        if operator_name(node) == "Softmax"
    ]
    if not candidates or goal.flat or goal.device != "cpu":
        return 0
    found = [(loop, each) for loop, node in candidates if (each := _attention_at(node, shapes))]
    # The last first, since its queries may be the result of an earlier one.
    for loop, each in reversed(found):
        _rewrite(model, shapes, loop, each)
    return len(found)


def _attention_at(softmax: ir.Node, shapes: Shapes) -> _MaskedAttention | None:
    scores = softmax.outputs[0]
    rank, adding = len(shapes.dims(scores) or ()), _private_maker(softmax.inputs[0])
    is_last = rank and softmax_axes(softmax, shapes.opset, rank).start == rank - 1
    if adding is None or operator_name(adding) != "Add" or not is_last:
        return None
    guard, product = _guard_and_product(scores, shapes)
    for unmasked, mask in (adding.inputs, adding.inputs[::-1]):
        if mask and product and (scoring := _scoring(unmasked, shapes)):
            found = _MaskedAttention([*scoring, adding, softmax], guard, product, mask)
            return found if _is_worthwhile(found, shapes) else None
    return None


def _private_maker(value: ir.Value | None) -> ir.Node | None:
    if value is None or len(value.uses()) != 1 or value.is_graph_output():
        return None
    return value.producer() if value.consumers()[0].graph is value.graph else None


def _scoring(value: ir.Value | None, shapes: Shapes) -> list[ir.Node]:
    """The nodes that make the scores: a product, then any that only scale or cap it."""
    nodes: list[ir.Node] = []
    scale = 1.0
    while (node := _private_maker(value)) and scale <= _MOST_SCALE:
        nodes.insert(0, node)
        name, value = operator_name(node), node.inputs[0]
        if name == "MatMul":
            return nodes
        number = shapes.constant(node.inputs[-1]) if name in ("Mul", "Div") else None
        if number is not None and not number.ndim and number:
            scale *= max(abs(float(number)) ** (1 if name == "Mul" else -1), 1)
        elif name != "Tanh":
            break
    return []


def _guard_and_product(weights: ir.Value, shapes: Shapes) -> tuple[list[ir.Node], ir.Node | None]:
    """The nodes that change no weight but a NaN, and the product that they lead to."""
    guard: list[ir.Node] = []
    graph = weights.graph
    while not weights.is_graph_output() and all(n.graph is graph for n in weights.consumers()):
        readers = {(operator_name(node), index): node for node, index in weights.uses()}
        if len(readers) != len(weights.uses()):
            break
        if list(readers) == [("MatMul", 0)]:
            return guard, readers["MatMul", 0]
        if readers.keys() == {("IsNaN", 0), ("Where", 2)}:
            test, choice = readers["IsNaN", 0], readers["Where", 2]
            is_scalar = shapes.dims(choice.inputs[1]) in ((), (1,))
            if _private_maker(choice.inputs[0]) is not test or not is_scalar:
                break
            guard += [test, choice]
        elif list(readers) == [("Cast", 0)] and is_no_op(readers["Cast", 0], shapes):
            guard.append(readers["Cast", 0])
        else:
            break
        weights = guard[-1].outputs[0]
    return [], None


def _is_worthwhile(found: _MaskedAttention, shapes: Shapes) -> bool:
    """Whether it is a tile of queries whose heads share a mask that hides keys by position."""
    scores, (_, keys, values) = found.scoring[-1].outputs[0], found.operands
    ranks = [len(shapes.dims(value) or ()) for value in (*found.operands, found.mask)]
    return (
        min(ranks) >= 2
        and shapes.dtype(scores) == ir.DataType.FLOAT
        and scores.graph not in (keys.graph, values.graph)
        and (shapes.concrete(found.mask) or ())[-2:] == (shapes.concrete(scores) or (0,))[-2:]
        and (shapes.nbytes(found.mask) or 0) < (shapes.nbytes(scores) or 0)
        and any(_compares_positions(node, shapes) for node in _makers(found.mask))
    )


def _makers(value: ir.Value) -> Iterator[ir.Node]:
    pending, seen = [value], set[ir.Node]()
    while pending:
        if (node := pending.pop().producer()) and node not in seen and reads_bytes(node):
            seen.add(node)
            yield node
            pending += filter(None, node.inputs)


def _compares_positions(node: ir.Node, shapes: Shapes) -> bool:
    rows_and_keys = (shapes.concrete(node.outputs[0]) or ())[-2:]
    is_grid = len(rows_and_keys) == 2 and min(rows_and_keys) > 1
    return is_grid and node.op_type in ("Trilu", *_COMPARISONS)


def _squares(builder: Builder, *values: ir.Value) -> ir.Value:
    """The sum of all squares, which is NaN or infinite if any element is."""
    return builder.op("Sum", *(builder.op("ReduceSumSquare", v, keepdims=0) for v in values))


def _rewrite(model: ir.Model, shapes: Shapes, loop: ir.Node, found: _MaskedAttention) -> None:
    outer, body, mask = Builder(model), Builder(model), found.mask
    queries, keys, values = found.operands
    key_axis, value_axis, mask_axis = (
        len(shapes.dims(value) or ()) - back for value, back in ((keys, 1), (values, 2), (mask, 1))
    )
    scoring = [found.turning, *found.scoring] if found.turning else found.scoring
    key_axis = attribute(found.turning, "perm")[-1] if found.turning else key_axis
    count, width = body.length(keys, key_axis), body.length(mask, mask_axis)
    own = _squares(body, queries, body.reduce("ReduceMax", mask, [mask_axis]))
    squares = body.op("Add", own, _squares(outer, keys, values))
    is_moderate = body.op("Less", squares, body.constant(_MOST_SQUARES, np.float32))
    is_safe = body.op("And", is_moderate, body.op("Equal", body.dim(count), body.dim(width)))
    total = body.op("ReduceSum", mask, keepdims=0)  # which keeps a NaN that a maximum skips
    is_safe = body.op("And", is_safe, body.op("Less", total, body.constant(np.inf, np.float32)))

    fast, plain = body.nested(), body.nested()
    by_key = fast.reduce("ReduceMax", mask, range(mask_axis))
    is_seen = fast.op("Greater", by_key, fast.constant(_HIDDEN, np.float32))
    seen, places = fast.op("Cast", is_seen, to=int(ir.DataType.INT64)), fast.range(0, count)
    ends = fast.op("Mul", seen, fast.op("Add", places, fast.constant(1)))
    rests = fast.op("Mul", seen, fast.op("Sub", fast.dim(count), places))
    end, rest = (fast.reduce("ReduceMax", each, [0], keepdims=True) for each in (ends, rests))
    start = fast.op("Sub", fast.dim(count), rest)
    spans = {
        (node, value): fast.slice(value, axis, start, end)
        for node, value, axis in (
            (scoring[0], keys, key_axis),
            (found.scoring[-2], mask, mask_axis),
            (found.product, values, value_axis),
        )
    }
    for span in spans.values():
        expect_percent(span.producer(), _SEEN_PERCENT)
    weights = _copied(fast, scoring, spans)
    results = (
        fast.op("MatMul", weights, spans[found.product, values]),
        _copied(plain, [*scoring, *found.guard, found.product], {}),
    )
    for branch, result in zip((fast, plain), results, strict=True):
        branch.without_memory_pattern()
        result.dtype = ir.DataType.FLOAT
    then, otherwise = fast.graph([], results[:1]), plain.graph([], results[1:])
    chosen = body.op("If", is_safe, then_branch=then, else_branch=otherwise)
    assert loop.graph is not None
    loop.graph.insert_before(loop, outer.nodes)
    replace_node(found.product, body, chosen)


def _copied(
    builder: Builder, nodes: list[ir.Node], given: dict[tuple[ir.Node, ir.Value], ir.Value]
) -> ir.Value:
    """The last result of copies, in which `given` says what a node reads in a value's stead."""
    made: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        inputs = [v and (given.get((node, v)) or made.get(v, v)) for v in node.inputs]
        made[node.outputs[0]] = copy_node(builder, node, inputs).outputs[0]
    return made[nodes[-1].outputs[0]]
