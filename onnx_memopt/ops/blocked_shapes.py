"""Shape rules of the blocked layout's operators, which the runtime's optimiser puts in a graph."""

from __future__ import annotations

import copy
import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.ops.dims import ceil_div, dim
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.families import record_of
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.ops.record import BLOCKED_LAYOUT, ShapeRule
from onnx_memopt.ops.shaping import dims_of, like_input


@functools.cache
def _channel_block() -> int:
    """The blocked layout pads channels to a multiple of this, which depends on the processor."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13, "{BLOCKED_LAYOUT}": 1]>'
        "g (float[1, 4, 1, 1] x) => (float[1, ?, 1, 1] y)"
        f"{{ y = {BLOCKED_LAYOUT}.ReorderInput(x) }}"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _as_standard(node: ir.Node, shapes: Shapes) -> list[Fact]:
    standard = copy.copy(node)  # Shallow, so that the inputs gain no user.
    standard.domain = ""
    rule = record_of(standard).shape
    assert rule is not None
    return rule(standard, shapes)


def _reorder_input(node: ir.Node, shapes: Shapes) -> list[Fact]:
    batch, *rest = dims_of(node, shapes)
    channels = rest.pop(-1 if attribute(node, "channels_last") else 0)
    padded = ceil_div(channels, _channel_block()) * _channel_block()
    return like_input(node, shapes, (batch, padded, *rest))


def _reorder_output(node: ir.Node, shapes: Shapes) -> list[Fact]:
    batch, _, *rest = dims_of(node, shapes)
    rest.insert(
        len(rest) if attribute(node, "channels_last") else 0, dim(attribute(node, "channels"))
    )
    return like_input(node, shapes, (batch, *rest))


def _upsample(node: ir.Node, shapes: Shapes) -> list[Fact]:
    scaled = zip(dims_of(node, shapes), attribute(node, "scales"), strict=True)
    return like_input(node, shapes, [size * scale for size, scale in scaled])


_SAME_AS_STANDARD = ("Conv", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
BLOCKED_RULES: dict[str, ShapeRule] = {
    **{f"{BLOCKED_LAYOUT}.{op_type}": _as_standard for op_type in _SAME_AS_STANDARD},
    f"{BLOCKED_LAYOUT}.ReorderInput": _reorder_input,
    f"{BLOCKED_LAYOUT}.ReorderOutput": _reorder_output,
    f"{BLOCKED_LAYOUT}.Upsample": _upsample,
}
