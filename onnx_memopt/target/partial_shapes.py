"""ONNX's own shape inference for one node, on shapes of which only some lengths are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

PartialShape = tuple[int | str | None, ...]


class Operand(NamedTuple):
    dtype: ir.DataType
    shape: PartialShape
    contents: tuple[float, ...] | None = None
    """Of a small constant, flattened."""


def infer_partly(
    node: ir.Node, operands: Sequence[Operand | None], opset: int
) -> list[PartialShape | None]:
    """The shape of each output of a standard operator without subgraphs. None if it has none."""
    # Names become their numbers, so that like layers share one answer.
    lengths = (length for each in operands if each for length in each.shape)
    names = list(dict.fromkeys(length for length in lengths if isinstance(length, str)))
    numbers: dict[object, str] = {name: str(number) for number, name in enumerate(names)}
    numbered = tuple(
        each and each._replace(shape=tuple(numbers.get(n, n) for n in each.shape))
        for each in operands
    )
    attributes = tuple(
        ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()
    )
    return [
        shape and tuple(names[int(n)] if isinstance(n, str) else n for n in shape)
        for shape in _inferred(node.op_type, attributes, numbered, len(node.outputs), opset)
    ]


def merged(declared: PartialShape | None, inferred: PartialShape | None) -> PartialShape | None:
    """Axis by axis: a number that the runtime can infer replaces a declared name."""
    if declared is None or inferred is None or len(declared) != len(inferred):
        return inferred if declared is None else declared
    return tuple(
        found if isinstance(found, int) or stated is None else stated
        for stated, found in zip(declared, inferred, strict=True)
    )


@functools.lru_cache(2**12)
def _inferred(
    op_type: str,
    attributes: tuple[bytes, ...],
    operands: tuple[Operand | None, ...],
    output_count: int,
    opset: int,
) -> list[PartialShape | None]:
    inputs = [f"in{index}" if each else "" for index, each in enumerate(operands)]
    outputs = [f"out{index}" for index in range(output_count)]
    node = onnx.helper.make_node(op_type, inputs, outputs)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    given = {name: each for name, each in zip(inputs, operands, strict=True) if each}
    types = {n: onnx.helper.make_tensor_type_proto(v.dtype, v.shape) for n, v in given.items()}
    data = {
        name: onnx.helper.make_tensor(name, v.dtype, [int(n or 0) for n in v.shape], v.contents)
        for name, v in given.items()
        if v.contents is not None
    }
    try:
        schema = onnx.defs.get_schema(op_type, opset)
        imports = [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=imports
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        found = {}
    return [_shape(found.get(name, onnx.TypeProto()).tensor_type) for name in outputs]


def _shape(kind: onnx.TypeProto.Tensor) -> PartialShape | None:
    if not kind.HasField("shape"):
        return None
    return tuple(
        each.dim_value if each.HasField("dim_value") else each.dim_param or None
        for each in kind.shape.dim
    )
