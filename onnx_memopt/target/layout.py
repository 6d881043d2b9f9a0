"""The blocked channel layout (NCHWc) in which the runtime runs 2-D convolutions on x86 CPUs.

A tensor that crosses the edge of a blocked region exists twice, once in each layout.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.target.fusion import (
    ACTIVATIONS,
    Operation,
    OperationGraph,
    absorb_activation,
    absorb_next,
)
from onnx_memopt.target.runtime_shapes import RuntimeShapes

CHANNEL_BLOCK = 16
"""With AVX-512. Other processors use 8, which changes little."""
_CHANNEL_ALIGNMENT = 4
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"})
ACTIVATIONS_AFTER_A_SUM = ACTIVATIONS - {"LeakyRelu", "Clip"}
"""The others are fused only straight after a convolution, and alone they leave the layout."""
_FOLLOWERS = ACTIVATIONS_AFTER_A_SUM | {"Resize", "Upsample", "BatchNormalization"}
BLOCKED_OPERATORS = _POOLS | _FOLLOWERS | {"Conv", "Concat"}
_FUSED_FOLLOWERS = frozenset({"Gelu", "QuickGelu"})


@dataclass
class Layout:
    reads_blocked: set[Operation] = field(default_factory=set)
    writes_blocked: set[Operation] = field(default_factory=set)
    accumulators: dict[Operation, ir.Value] = field(default_factory=dict)
    """For a convolution fused with an Add: the summand, which it may add to in place."""


def choose_layout(
    graph: OperationGraph, local_constants: set[ir.Value], known: RuntimeShapes, *, is_main: bool
) -> Layout:
    """Only a convolution whose weights are in its own graph can have them reordered."""
    layout = Layout()
    blocked: dict[ir.Value, ir.Value] = {}  # each with the first value of its height and width
    for operation in graph.operations():
        variables = graph.variables(operation)
        shape = graph.shapes.concrete(variables[0]) if variables else None
        if operation not in graph or shape is None or len(shape) != 4:
            continue
        dtype = graph.shapes.dtype(variables[0])
        # Only in the main graph are float16 filters cast while the model loads.
        if dtype != ir.DataType.FLOAT and not (is_main and dtype == ir.DataType.FLOAT16):
            continue
        is_aligned = shape[1] % CHANNEL_BLOCK == 0
        if operation.kind == "Conv":
            if not _is_blockable(graph, operation, local_constants):
                continue
        elif operation.kind in _POOLS:
            if not is_aligned or (
                operation.kind.startswith("Global") and variables[0] not in blocked
            ):
                continue
        elif not (blocked.keys() >= {*variables} and _keeps_layout(graph, operation, is_aligned)):
            continue
        layout.writes_blocked.add(operation)
        if operation.kind != "Conv" or shape[1] >= CHANNEL_BLOCK or _groups(operation) > 1:
            layout.reads_blocked.add(operation)
        if operation.kind == "Add":
            first, second = operation.inputs
            shapes = [known.named_shape(first), known.named_shape(second)]
            if blocked[first] is blocked[second] or (shapes[0] and shapes[0] == shapes[1]):
                _accumulate(graph, operation, layout)
        for value in operation.outputs:
            keeps_size = (graph.shapes.concrete(value) or ())[2:] == shape[2:]
            blocked[value] = blocked.get(variables[0], value) if keeps_size else value
    return layout


def blocked_bytes(shape: tuple[int, ...], nbytes: int) -> int:
    """The size of a tensor once its channels are padded to whole blocks."""
    channels = shape[1] if len(shape) > 1 else 0
    return nbytes // channels * (channels + -channels % CHANNEL_BLOCK) if channels else nbytes


def _groups(conv: Operation) -> int:
    return conv.node.attributes.get_int("group", 1)


def _is_blockable(graph: OperationGraph, conv: Operation, local_constants: set[ir.Value]) -> bool:
    is_local = local_constants.issuperset(conv.inputs[1:3])
    weight = graph.shapes.concrete(conv.inputs[1]) if is_local else None
    if weight is None or len(weight) != 4:
        return False
    outputs, inputs, groups = weight[0], weight[1], _groups(conv)
    if groups == 1:
        return inputs < CHANNEL_BLOCK or inputs % _CHANNEL_ALIGNMENT == 0
    if inputs == 1 and outputs == groups:
        return outputs % _CHANNEL_ALIGNMENT == 0
    return inputs % CHANNEL_BLOCK == 0 and outputs % (groups * CHANNEL_BLOCK) == 0


def _keeps_layout(graph: OperationGraph, operation: Operation, is_aligned: bool) -> bool:
    if operation.kind in ("Add", "Sum", "Mul"):
        return len(graph.variables(operation)) == len(operation.inputs)
    if operation.kind == "Concat":
        return is_aligned and operation.node.attributes.get_int("axis", 0) == 1
    return operation.kind in _FOLLOWERS | _FUSED_FOLLOWERS


def _accumulate(graph: OperationGraph, add: Operation, layout: Layout) -> None:
    first, second = add.inputs
    if graph.shapes.concrete(first) != graph.shapes.concrete(second):
        return
    for result, summand in ((first, second), (second, first)):
        conv = graph.private_maker(result)
        if conv is None or conv.kind != "Conv" or conv.has_activation:
            continue
        if conv not in layout.accumulators and absorb_next(graph, conv, lambda op: op is add):
            layout.accumulators[conv] = summand
            absorb_activation(graph, conv)
            add.outputs = conv.outputs
            return
