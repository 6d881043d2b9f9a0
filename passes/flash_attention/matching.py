"""Finding where a graph computes `softmax(scale * Q K) V`, however that is spelled.

The part that each axis plays follows from the factors of the two products: the keys are what the
Softmax normalises and the second product sums, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import is_no_op
from onnx_memopt.ops.dims import ONE, dim
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families.products import product_terms
from onnx_memopt.ops.nodes import attribute, is_used, operator_name, softmax_axes
from onnx_memopt.passes.flash_attention.axes import Label, Layout, carried, dims_of, layout_of
from onnx_memopt.passes.flash_attention.masks import only_element

ANCHORS = ("Softmax", "Attention")
"""Each match begins at one of these."""


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    layout: Layout


@dataclass(frozen=True)
class Attention:
    operands: Sequence[Operand]
    """Queries, keys and values. Each broadcasts to its layout."""
    result: Operand
    batch: Sequence[Label]
    rows: Sequence[Label]
    keys: Label
    depth: Label
    width: Label
    nodes: Sequence[ir.Node]
    """From the first product to the result. Nothing else reads the elements between them."""
    scale: float
    zeroes_nan_rows: bool = False
    """Whether a row of probabilities that is not a number counts as zeros."""


def attention_at(node: ir.Node, shapes: Shapes) -> Attention | None:
    """The attention at this node, with the nodes around it that only scale or rearrange."""
    name = operator_name(node)
    if name not in ANCHORS or shapes.dtype(node.inputs[0]) != ir.DataType.FLOAT:
        return None
    found = (_spelled_out if name == "Softmax" else _standard)(node, shapes)
    return found and _widened(found, shapes)


def _readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the value's elements; none if the value leaves its graph."""
    readers = [use.node for use in value.uses() if reads_bytes(use.node)]
    stays = not value.is_graph_output() and all(node.graph is value.graph for node in readers)
    return readers if stays else []


def _scaling(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, float] | None:
    """The input that the node only multiplies by a number, and that number."""
    name, dims = operator_name(node), shapes.dims(node.outputs[0])
    pairs = {"Mul": [(0, 1), (1, 0)], "Div": [(0, 1)], "Add": [(0, 1), (1, 0)], "Sub": [(0, 1)]}
    for kept, other in {**pairs, "Where": [(1, 0), (2, 0)]}.get(name, ()):
        source, number = node.inputs[kept], only_element(node.inputs[other], shapes)
        if source is None or number is None or dims is None or shapes.dims(source) != dims:
            continue
        if name in ("Mul", "Div") and number:
            return source, number if name == "Mul" else 1 / number
        if name not in ("Mul", "Div") and number == (name == "Where" and kept == 1):
            return source, 1.0
    source = node.inputs[0] if is_no_op(node, shapes) else None
    return (source, 1.0) if source else None


def _nan_guard(value: ir.Value, shapes: Shapes) -> list[ir.Node]:
    """The nodes of `Where(IsNaN(value), 0, value)`, if they are all that reads it."""
    nodes = sorted(_readers(value), key=operator_name)
    if list(map(operator_name, nodes)) != ["IsNaN", "Where"]:
        return []
    test, (flags, fill, kept) = nodes[0].outputs[0], nodes[1].inputs
    is_guard = (flags, kept) == (test, value) and _readers(test) == nodes[1:]
    is_guard &= shapes.dims(nodes[1].outputs[0]) == shapes.dims(value)
    return nodes if is_guard and only_element(fill, shapes) == 0 else []


def _spelled_out(softmax: ir.Node, shapes: Shapes) -> Attention | None:
    nodes, scale, scores = [softmax], 1.0, softmax.inputs[0]
    while True:
        if scores is None or (first := scores.producer()) is None or _readers(scores) != nodes[:1]:
            return None
        nodes.insert(0, first)
        if (scaling := _scaling(first, shapes)) is None:
            break
        scores, scale = scaling[0], scale * scaling[1]
    shares, is_guarded = softmax.outputs[0], False
    while True:
        guard, readers = _nan_guard(shares, shapes), _readers(shares)
        if not guard and len(readers) != 1:
            return None
        nodes += guard or readers
        if not guard and not is_no_op(readers[0], shapes):
            break
        shares, is_guarded = nodes[-1].outputs[0], is_guarded or bool(guard)

    axis, *later = softmax_axes(softmax, shapes.opset, len(shapes.dims(scores) or ()) or 1)
    if later:
        return None
    found = _by_factors(nodes, nodes[-1].inputs.index(shares), axis, shapes)
    scale *= attribute(first, "alpha", 1.0)
    return found and replace(found, scale=scale, zeroes_nan_rows=is_guarded)


def _by_factors(nodes: Sequence[ir.Node], side: int, axis: int, shapes: Shapes) -> Attention | None:
    """The probabilities are input `side` of the last node, and are normalised along `axis`."""
    first, last = nodes[0], nodes[-1]
    before, after = product_terms(first, shapes), product_terms(last, shapes)
    if before is None or after is None or attribute(last, "alpha", 1.0) != 1:
        return None
    # The second product gets the first one's letters; what the scores lack is called "+".
    letters = dict(zip(after[side], before[2], strict=True))
    of_values, of_result = ("".join(letters.get(c, "+") for c in after[i]) for i in (1 - side, 2))
    keys = before[2][axis]
    asking = int(keys in before[0])
    terms = [before[asking], before[1 - asking], of_values, of_result]
    values = [first.inputs[asking], first.inputs[1 - asking], last.inputs[1 - side], *last.outputs]
    lengths = [
        dict(zip(t, shapes.dims(v) or (), strict=True)) for t, v in zip(terms, values, strict=True)
    ]
    labels = {c: Label(c, length) for each in lengths for c, length in each.items()}
    # An axis of length one is broadcast, so the operand does not have that factor.
    has = [{c for c in each if each[c] != ONE or labels[c].length == ONE} for each in lengths]
    roles: dict[str, list[Label]] = {}
    for letter in dict.fromkeys(of_result + "".join(terms)):
        holders = "".join(role for role, own in zip("qkvo", has, strict=True) if letter in own)
        roles.setdefault(holders, []).append(labels[letter])
    batch, rows = roles.pop("qkvo", []), roles.pop("qo", [])
    single = [each[0] for key in ("kv", "qk", "vo") if len(each := roles.pop(key, [])) == 1]
    if roles or len(single) != 3 or any(len(set(term)) != len(term) for term in terms):
        return None
    if single[0].name != keys or single[1].name in before[2] or single[2].name != "+":
        return None
    *operands, result = (
        Operand(value, layout_of(*([labels[c]] * (c in own) for c in term)))
        for value, term, own in zip(values, terms, has, strict=True)
        if value is not None
    )
    return Attention(operands, result, batch, rows, single[0], single[1], single[2], nodes, 1.0)


def _standard(node: ir.Node, shapes: Shapes) -> Attention | None:
    """The standard operator, whose kernel holds all the scores."""
    understood = {"scale", "q_num_heads", "kv_num_heads"}
    values = [value for value in (*node.inputs, node.outputs[0]) if value is not None]
    if (
        len(values) != 4
        or any(attribute(node, name) for name in node.attributes.keys() - understood)
        or any(map(is_used, node.outputs[1:]))
        or {len(shapes.dims(value) or ()) for value in values} not in ({3}, {4})
    ):
        return None
    query, key, value, _ = (shapes.dims(each) or () for each in values)
    is_split = len(query) == 4
    stated = (dim(attribute(node, f"{side}_num_heads", 0)) for side in ("q", "kv"))
    count, shared = (query[1], key[1]) if is_split else stated
    if not count.value or not shared.value:
        return None
    divisor = ONE if is_split else shared
    lengths = [query[0], shared, count // shared, query[-2], key[-2]]
    lengths += [key[-1] // divisor, value[-1] // divisor]
    b, h, g, q, k, d, w = map(Label, "bhgqkdw", lengths)
    if not d.length.value:
        return None
    *operands, result = (
        Operand(each, layout_of([b], *([heads, [t], [c]] if is_split else [[t], [*heads, c]])))
        for each, (heads, t, c) in zip(
            values, [([h, g], q, d), ([h], k, d), ([h], k, w), ([h, g], q, w)], strict=True
        )
    )
    scale = attribute(node, "scale", d.length.value**-0.5)
    return Attention(operands, result, [b, h], [g, q], k, d, w, [node], scale)


def _widened(found: Attention, shapes: Shapes) -> Attention:
    operands, scale, graph = [], found.scale, found.nodes[0].graph
    for operand, may_scale in zip(found.operands, (True, True, False), strict=True):
        while shapes.dims(operand.value) == dims_of(operand.layout):
            if (maker := operand.value.producer()) is None or maker.graph is not graph:
                break
            if may_scale and (scaling := _scaling(maker, shapes)):
                operand, scale = replace(operand, value=scaling[0]), scale * scaling[1]
            elif layout := carried(maker, shapes, operand.layout, forwards=False):
                operand = Operand(maker.inputs[0] or operand.value, layout)
            else:
                break
        operands.append(operand)
    result, nodes = found.result, list(found.nodes)
    while len(readers := _readers(result.value)) == 1 and readers[0].inputs[0] is result.value:
        if not (layout := carried(readers[0], shapes, result.layout, forwards=True)):
            break
        result, nodes = Operand(readers[0].outputs[0], layout), nodes + readers
    return replace(found, operands=operands, result=result, nodes=nodes, scale=scale)
