"""Finds weights that are stored twice, as they are or transposed, and merges the equal ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused_weights, weight_of
from onnx_memopt.modelio.carry import SparseWeight, names_used_in_training
from onnx_memopt.ops.cost import WorkKind, work_kind
from onnx_memopt.ops.kinds import is_constant
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.passes.weights.contents import corner, digest, has_whole_bytes, is_transpose_of
from onnx_memopt.units import PAGE_BYTES


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """An initializer or a Constant node's result."""

    value: ir.Value
    tensor: ir.TensorProtocol


def replaceable_weights(model: ir.Model) -> list[StoredWeight]:
    """The weights that no caller can override, see or train, outer scopes first."""
    trained = names_used_in_training(model)
    weights = []
    for graph in model.graphs():
        constants = (node.outputs[0] for node in graph if is_constant(node))
        for value in (*graph.initializers.values(), *constants):
            if value.is_graph_input() or value.is_graph_output() or value.name in trained:
                continue
            tensor = weight_of(value)
            # A sparse tensor would be made whole by any look at it.
            if tensor is None or isinstance(tensor, SparseWeight) or not value.uses():
                continue
            if any(map(is_dequantiser, value.consumers())):  # Sharing one undoes its fusion.
                continue
            if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= PAGE_BYTES:
                weights.append(StoredWeight(value, tensor))
    return weights


def equal_weights(weights: Sequence[StoredWeight]) -> list[list[StoredWeight]]:
    """Sets of weights with the same bits. Only those that look alike are read to the end."""
    sets = [list(weights)]
    for key in (_form, _first_bytes, digest):
        sets = [alike for each in sets for alike in _alike(each, key)]
    return sets


def transposed_pairs(
    weights: Sequence[StoredWeight],
) -> Iterator[tuple[StoredWeight, StoredWeight]]:
    """Pairs of matrices of one graph of which the second is the first's transpose."""
    matrices = [w for w in weights if len(w.tensor.shape) == 2 and has_whole_bytes(w.tensor)]
    for candidates in _alike(
        matrices, lambda tensor: (tensor.dtype, *sorted(tensor.shape.numpy()))
    ):
        shapes = {each.tensor.shape.numpy() for each in candidates}
        if not any(shape[::-1] in shapes for shape in shapes):
            continue
        waiting: dict[Hashable, StoredWeight] = {}
        for weight in candidates:
            shape, start = weight.tensor.shape.numpy(), corner(weight.tensor)
            first = waiting.pop((weight.value.graph, shape[::-1], start.T.tobytes()), None)
            if first is not None and is_transpose_of(first.tensor, weight.tensor):
                yield first, weight
            else:
                waiting[weight.value.graph, shape, start.tobytes()] = weight


def _alike(
    weights: Iterable[StoredWeight], key: Callable[[ir.TensorProtocol], Hashable]
) -> list[list[StoredWeight]]:
    by_key: dict[Hashable, list[StoredWeight]] = {}
    for weight in weights:
        by_key.setdefault(key(weight.tensor), []).append(weight)
    return [alike for alike in by_key.values() if len(alike) > 1]


def _form(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _first_bytes(tensor: ir.TensorProtocol) -> bytes:
    return corner(tensor).tobytes() if has_whole_bytes(tensor) else b""


def merge_equal(model: ir.Model, weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    """Keep one of each set of equal weights. Returns those that were removed."""
    removed: list[StoredWeight] = []
    for equal in equal_weights(weights):
        by_home: dict[ir.Graph | None, list[StoredWeight]] = {}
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
    remove_unused_weights([old])


def _move_to_top(model: ir.Model, weight: StoredWeight) -> ir.Value:
    """The weight where every scope sees it, under a name that none of them hides."""
    builder = Builder(model)
    value = builder.weight(weight.tensor, weight.value.name)
    replace_weight(weight.value, value)
    model.graph.insert_before(model.graph[0], builder.nodes)
    for initializer in builder.initializers:
        model.graph.register_initializer(initializer)
    return value
