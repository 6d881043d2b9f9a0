"""Holding a matrix once where the runtime would also keep it transposed or packed.

Behind a gate the matrix is no constant. So no Transpose of it is folded and no product packs it:
each reads the one stored copy, with the Transpose fused into it as a flag.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from onnx_memopt.emit.gates import gate
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_matrix_product
from onnx_memopt.ops.nodes import Usage, attribute, operator_name
from onnx_memopt.passes.weights.duplicates import (
    StoredWeight,
    replace_weight,
    replaceable_weights,
    transposed_pairs,
)
from onnx_memopt.passes.weights.gating import gate_trigger
from onnx_memopt.passes.weights.savings import (
    LEAST_SAVING_BYTES,
    Saving,
    is_packed,
    packing_seconds,
)
from onnx_memopt.search.analysed import AnalysedModel


def tied_weights(analysed: AnalysedModel) -> Iterator[Saving]:
    """A saving for each matrix of the main graph that would be held in several layouts."""
    model, shapes, device = analysed.model, analysed.shapes, analysed.goal.device
    trigger = gate_trigger(model, shapes)
    matrices = [
        weight
        for weight in replaceable_weights(model)
        if weight.value.graph is model.graph
        and weight.tensor.dtype == ir.DataType.FLOAT
        and len(weight.tensor.shape) == 2
        and weight.tensor.nbytes >= LEAST_SAVING_BYTES
    ]
    if trigger is None:
        return
    twins: dict[StoredWeight, ir.Value] = {}
    for pair in transposed_pairs(matrices):
        kept, twin = pair if _feeds_only_products(pair[1].value) else pair[::-1]
        if _feeds_only_products(twin.value):
            twins[kept] = twin.value

    for weight in matrices:
        if weight.value in twins.values():
            continue
        transposes = [node.outputs[0] for node in weight.value.consumers() if is_flag(node)]
        transposes += [twins[weight]] if weight in twins else []
        direct = [use for use in weight.value.uses() if not is_flag(use.node)]
        turned = [use for value in transposes for use in value.uses()]
        saved_bytes = _spare_bytes(weight, direct, turned, shapes, device)
        if saved_bytes >= LEAST_SAVING_BYTES:
            seconds = sum(packing_seconds(use, shapes, device) for use in (*direct, *turned))
            apply = partial(_tie, model, weight.value, transposes, trigger)
            yield Saving("tied weights held once", saved_bytes, seconds, apply)


def _feeds_only_products(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        is_matrix_product(use.node) and use.idx < 2 for use in value.uses()
    )


def is_flag(node: ir.Node) -> bool:
    """Whether the node transposes a matrix for products that can do so themselves."""
    is_transpose = operator_name(node) == "Transpose" and tuple(
        attribute(node, "perm", (1, 0))
    ) == (1, 0)
    return is_transpose and _feeds_only_products(node.outputs[0])


def _spare_bytes(
    weight: StoredWeight,
    direct: Sequence[Usage],
    turned: Sequence[Usage],
    shapes: Shapes,
    device: str,
) -> int:
    """What the runtime would hold of the weight beyond one copy."""

    def layout(use: Usage) -> object:
        packs = is_packed(use, shapes, device)
        return (use.node.op_type, attribute(use.node, "transB", 0)) if packs else None

    if any(value in shapes.fixed for use in direct for value in use.node.outputs):
        return 0  # Something else is folded from it, which has its own price.
    layouts = len({layout(use) for use in direct}) + len({layout(use) for use in turned})
    return (layouts - 1) * weight.tensor.nbytes


def _tie(
    model: ir.Model, weight: ir.Value, transposes: Sequence[ir.Value], trigger: ir.Value
) -> None:
    products = [use for use in weight.uses() if is_matrix_product(use.node)]
    builder = Builder(model)
    view = gate(builder, weight, 2, trigger)
    for use in products:
        if use.idx == 1:
            use.node.replace_input_with(1, view)
    for value in transposes:
        for use in tuple(value.uses()):
            beside = Builder(model)  # It becomes a flag only in its reader's graph.
            use.node.replace_input_with(use.idx, beside.op("Transpose", view, perm=[1, 0]))
            assert use.node.graph is not None
            use.node.graph.insert_before(use.node, beside.nodes)
        if (transpose := value.producer()) is not None:
            remove_unused([transpose])
        else:
            replace_weight(value, view)
    model.graph.extend(builder.nodes)
