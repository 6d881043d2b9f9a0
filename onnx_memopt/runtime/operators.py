"""Operators that a user writes as Python functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.blocked_shapes import BLOCKED_RULES
from onnx_memopt.ops.dims import dim
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.record import KernelCall, ShapeRule
from onnx_memopt.ops.scratch import kernel_call
from onnx_memopt.runtime.memory import PLAIN_TYPES, Shape, TensorRef


@dataclass(frozen=True)
class OperatorCall:
    """What the function is handed: views of planned memory, valid until it returns."""

    node: ir.Node
    inputs: Sequence[Any]
    """Read-only arrays; None for an input that is left out."""
    outputs: Sequence[Any]
    """Arrays to fill. One may be at an input's address, if `register_inplace` allows it."""
    scratch: Mapping[str, Any]
    """Arrays of bytes, by name: this node's requests, and those that were kept until it."""


@dataclass(frozen=True)
class PythonOperator:
    function: Callable[[OperatorCall], object]
    output_shapes: Callable[[KernelCall], Sequence[Sequence[int]]] | None
    output_types: tuple[ir.DataType, ...] | None

    def types_of(self, node: ir.Node, first_type: ir.DataType | None) -> list[ir.DataType | None]:
        if self.output_types is None:
            return [first_type] * len(node.outputs)
        return list(_one_each(self.output_types, node, "types"))

    def shapes_of(self, call: KernelCall) -> list[Shape]:
        if self.output_shapes is None:
            return [call.shape()] * len(call.node.outputs)
        shapes = [tuple(map(int, shape)) for shape in self.output_shapes(call)]
        if any(min(shape, default=0) < 0 for shape in shapes):
            raise InputError(f"operator {call.node.op_type} gives a negative shape: {shapes}")
        return list(_one_each(shapes, call.node, "shapes"))

    def infer(self, node: ir.Node, shapes: Shapes) -> list[Fact]:
        """The types and shapes of the node's outputs."""
        first = shapes.fact(node.inputs[0] if node.inputs else None)
        types = self.types_of(node, first.dtype)
        if self.output_shapes is None:
            return [Fact(dtype, first.dims) for dtype in types]
        call = kernel_call(node, shapes)
        if call is None:
            return [Fact(dtype) for dtype in types]
        sized = zip(types, self.shapes_of(call), strict=True)
        return [Fact(dtype, tuple(map(dim, shape)), guessed=True) for dtype, shape in sized]

    def run(
        self,
        node: ir.Node,
        inputs: Sequence[TensorRef | None],
        outputs: Sequence[TensorRef],
        scratch: Mapping[str, TensorRef],
    ) -> None:
        call = OperatorCall(
            node,
            [tensor and tensor.view(writable=False) for tensor in inputs],
            [tensor.view() for tensor in outputs],
            {name: tensor.view() for name, tensor in scratch.items()},
        )
        self.function(call)


def _one_each(items: Sequence[Any], node: ir.Node, what: str) -> Sequence[Any]:
    if len(items) < len(node.outputs):
        raise InputError(
            f"operator {node.op_type} has {len(node.outputs)} outputs, and {len(items)} {what}"
        )
    return items[: len(node.outputs)]


_OPERATORS: dict[str, PythonOperator] = {}


def register_operator(
    op_type: str,
    function: Callable[[OperatorCall], object],
    *,
    domain: str,
    output_shapes: Callable[[KernelCall], Sequence[Sequence[int]]] | None = None,
    output_types: Sequence[npt.DTypeLike] | None = None,
) -> None:
    """Let each `Session` made from now on run an operator by calling `function`.

    By default every output has the shape and the type of the first input.
    """
    if domain in ("", "ai.onnx"):
        raise InputError("a Python operator needs a domain of its own, such as 'com.example'")
    if not callable(function) or not (output_shapes is None or callable(output_shapes)):
        raise InputError(f"operator {op_type} and its output shapes must be functions")
    types = None if output_types is None else tuple(map(_plain_type, output_types))
    _OPERATORS[f"{domain}.{op_type}"] = PythonOperator(function, output_shapes, types)


def _plain_type(name: npt.DTypeLike) -> ir.DataType:
    for dtype in PLAIN_TYPES:
        if dtype.numpy() == np.dtype(name):
            return dtype
    raise InputError(f"an output holds booleans, integers or floats, not {np.dtype(name)}")


def runtime_rules(operators: Mapping[str, PythonOperator]) -> dict[str, ShapeRule]:
    """The shape rules, by operator name, that a graph needs once the runtime has optimised it."""
    return BLOCKED_RULES | {name: operator.infer for name, operator in operators.items()}


def registered_operators() -> dict[str, PythonOperator]:
    """The registered operators, by name."""
    return dict(_OPERATORS)
