"""Finding weights that are stored twice, as they are or transposed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.editing import weight_of
from onnx_memopt.modelio.carry import SparseWeight, names_used_in_training
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.passes.weights.contents import corner, digest, has_whole_bytes, is_transpose_of
from onnx_memopt.units import KIB

_LEAST_BYTES = KIB  # The runtime merges scalars by itself.


@dataclass(frozen=True, eq=False)
class Weight:
    """An initializer or a Constant node's result."""

    value: ir.Value
    tensor: ir.TensorProtocol


def replaceable_weights(model: ir.Model) -> list[Weight]:
    """The weights that no caller can override, see or train, outer scopes first."""
    trained = names_used_in_training(model)
    weights = []
    for graph in model.graphs():
        constants = (node.outputs[0] for node in graph if node.op_type == "Constant")
        for value in (*graph.initializers.values(), *constants):
            if value.is_graph_input() or value.is_graph_output() or value.name in trained:
                continue
            tensor = weight_of(value)
            # A sparse tensor would be made whole by any look at it.
            if tensor is None or isinstance(tensor, SparseWeight) or not value.uses():
                continue
            if any(map(is_dequantiser, value.consumers())):  # Sharing one undoes its fusion.
                continue
            if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _LEAST_BYTES:
                weights.append(Weight(value, tensor))
    return weights


def equal_weights(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Sets of weights with the same bits. Only those that look alike are read to the end."""
    sets = [list(weights)]
    for key in (_form, _first_bytes, digest):
        sets = [alike for each in sets for alike in _alike(each, key)]
    return sets


def transposed_pairs(weights: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    """Pairs of matrices of one graph of which the second is the first's transpose."""
    matrices = [w for w in weights if len(w.tensor.shape) == 2 and has_whole_bytes(w.tensor)]
    for candidates in _alike(
        matrices, lambda tensor: (tensor.dtype, *sorted(tensor.shape.numpy()))
    ):
        shapes = {each.tensor.shape.numpy() for each in candidates}
        if not any(shape[::-1] in shapes for shape in shapes):
            continue
        waiting: dict[Hashable, Weight] = {}
        for weight in candidates:
            shape, start = weight.tensor.shape.numpy(), corner(weight.tensor)
            first = waiting.pop((weight.value.graph, shape[::-1], start.T.tobytes()), None)
            if first is not None and is_transpose_of(first.tensor, weight.tensor):
                yield first, weight
            else:
                waiting[weight.value.graph, shape, start.tobytes()] = weight


def _alike(
    weights: Iterable[Weight], key: Callable[[ir.TensorProtocol], Hashable]
) -> list[list[Weight]]:
    by_key: dict[Hashable, list[Weight]] = {}
    for weight in weights:
        by_key.setdefault(key(weight.tensor), []).append(weight)
    return [alike for alike in by_key.values() if len(alike) > 1]


def _form(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _first_bytes(tensor: ir.TensorProtocol) -> bytes:
    return corner(tensor).tobytes() if has_whole_bytes(tensor) else b""
