"""Groups of nodes that the runtime may fuse into one kernel, and that must not be pulled apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_memopt.ops.families import LAYER_NORMS, POOLS
from onnx_memopt.ops.nodes import operator_name

# What fusions append to a kernel: biases, scales, activations, and the parts of a spelled-out
# Gelu or normalisation.
_EPILOGUES = LAYER_NORMS | {
    "Add",
    "BatchNormalization",
    "Cast",
    "Clip",
    "Div",
    "Erf",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mul",
    "Pow",
    "QuantizeLinear",
    "ReduceMean",
    "Relu",
    "Sigmoid",
    "Sqrt",
    "Sub",
    "Tanh",
}
# What fusions fold into the node that follows, by that node's operator.
_PROLOGUES: dict[str, Collection[str]] = {
    "Cast": {"Mul"},
    "Not": {"Where"},
    "Pad": POOLS | {"Conv"},
    "Transpose": {"Gemm", "MatMul", "Transpose"},
}


def fusion_groups(nodes: Sequence[ir.Node], fixed: Collection[ir.Value]) -> list[list[ir.Node]]:
    """Cut sorted `nodes` into sorted groups, of which only the last node is read from outside.

    `fixed` are the weights and what is computed from them alone.
    """
    origin = _origins(nodes, fixed)
    groups: list[list[ir.Node]] = []
    group_of: dict[ir.Node, list[ir.Node]] = {}
    for node in reversed(nodes):
        readers = list(dict.fromkeys(r for value in node.outputs for r in value.consumers()))
        group = group_of.get(readers[0]) if readers else None
        joins = (
            not any(value.is_graph_output() for value in node.outputs)
            and all(group_of.get(reader) is group for reader in readers)
            and (
                all(origin.get(reader) is origin[node] for reader in readers)
                or (len(readers) == 1 and _is_prologue(node, readers[0], fixed))
            )
        )
        if group is None or not joins:
            group = []
            groups.append(group)
        group.append(node)
        group_of[node] = group
    return [group[::-1] for group in reversed(groups)]


def _origins(nodes: Sequence[ir.Node], fixed: Collection[ir.Value]) -> dict[ir.Node, object]:
    """For an epilogue that hangs on one node or input alone, that one. For others, themselves."""
    origin: dict[ir.Node, object] = {}
    for node in nodes:
        sources = {
            origin.get(value.producer() or node, value)
            for value in node.inputs
            if value is not None and value not in fixed
        }
        is_epilogue = len(sources) == 1 and operator_name(node) in _EPILOGUES
        origin[node] = sources.pop() if is_epilogue else node
    return origin


def _is_prologue(node: ir.Node, reader: ir.Node, fixed: Collection[ir.Value]) -> bool:
    name, reader_name = operator_name(node), operator_name(reader)
    if name in ("Mul", "Div") and reader_name == "MatMul":
        return any(value in fixed for value in node.inputs)
    return name == "DequantizeLinear" or reader_name in _PROLOGUES.get(name, ())
