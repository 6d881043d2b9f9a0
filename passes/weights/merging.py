"""Keeping one of each set of equal weights."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused
from onnx_memopt.ops.cost import WorkKind, work_kind
from onnx_memopt.passes.weights.duplicates import Weight, equal_weights


def merge_equal(model: ir.Model, weights: Sequence[Weight]) -> list[Weight]:
    """Returns the weights that were removed."""
    removed: list[Weight] = []
    for equal in equal_weights(weights):
        by_home: dict[ir.Graph | None, list[Weight]] = {}
        for weight in equal:
            # The fast convolution layout needs the filters in the graph that uses them.
            is_filter = any(work_kind(n) is WorkKind.CONVOLUTION for n in weight.value.consumers())
            by_home.setdefault(weight.value.graph if is_filter else None, []).append(weight)
        for first, *others in by_home.values():
            if not others:
                continue
            kept = first.value
            if any(other.value.graph is not kept.graph for other in others):
                kept = _move_to_top(model, first)
            for other in others:
                replace_weight(other.value, kept)
            removed += others
    return removed


def replace_weight(old: ir.Value, new: ir.Value) -> None:
    """Hand the readers of a weight to `new`, and take the weight out of the model."""
    old.replace_all_uses_with(new)
    if (constant := old.producer()) is not None:
        remove_unused([constant])
    else:
        assert old.graph is not None and old.name is not None
        del old.graph.initializers[old.name]


def _move_to_top(model: ir.Model, weight: Weight) -> ir.Value:
    """The weight where every scope sees it, under a name that none of them hides."""
    builder = Builder(model)
    value = builder.weight(weight.tensor, weight.value.name)
    replace_weight(weight.value, value)
    model.graph.insert_before(model.graph[0], builder.nodes)
    for initializer in builder.initializers:
        model.graph.register_initializer(initializer)
    return value
