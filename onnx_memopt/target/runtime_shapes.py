"""What the runtime itself knows of shapes when it loads a model, which is less than we do.

It decides where a kernel runs in place, which buffers are reused and whether patterns are on.
"""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import cast

import onnx_ir as ir

from onnx_memopt.analysis.interface import declared_dims, is_tensor
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.partial_shapes import Operand, PartialShape, infer_partly, merged

NamedShape = tuple[int | str, ...]

# For each operator whose output shape follows from the contents of inputs: the first such input.
_FIRST_STEERING_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range", "NonZero", "Unique", "Compress"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Pad", "Resize", "Upsample", "Tile"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Split", "TopK"), 1),
}
_STEERING_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT)


class RuntimeShapes:
    """Filled node by node, in an order of execution."""

    def __init__(self, shapes: Shapes, constants: Container[ir.Value]) -> None:
        self._shapes = shapes
        self._constants = constants
        self._known: dict[ir.Value, PartialShape | None] = {}
        self._rankless: set[ir.Value] = set()

    def copy(self) -> RuntimeShapes:
        """One to which nodes can be added again, after an edit."""
        other = copy.copy(self)
        other._known, other._rankless = dict(self._known), set(self._rankless)
        return other

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self._constants

    def named_shape(self, value: ir.Value) -> NamedShape | None:
        """The shape, if the runtime has a number or a name for every axis."""
        if value in self._constants:
            return self._shapes.concrete(value)
        shape = self._known.get(value)
        return None if shape is None or None in shape else cast("NamedShape", shape)

    def has_rank(self, value: ir.Value) -> bool:
        return value not in self._rankless

    def add_input(self, value: ir.Value, source: ir.Value | None = None) -> None:
        """Note a graph's input; that of a body takes its rank from `source`, where it has one."""
        if not self._add_declared(value) and (source is None or source in self._rankless):
            self._rankless.add(value)

    def add_node(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        for output in node.outputs:
            if not self._add_declared(output) and self._loses_rank(node, inputs, output):
                self._rankless.add(output)
            else:
                self._known[output] = merged(self._known[output], self.inferred(output))

    def inferred(self, value: ir.Value) -> PartialShape | None:
        """The shape that follows from those of its node's inputs, whatever is declared."""
        node, dims = value.producer(), self._shapes.dims(value)
        if node is None or dims is None:
            return None
        if not dims:
            return ()
        inputs = [each for each in node.inputs if each is not None]
        # Our own constant lengths do not tell which of them follow from what the runtime knows.
        if not node.domain and any(map(self._has_hidden_length, inputs)):
            return self._inferred_by_onnx(node, value)
        return self._inferred(node, value, self._axis_names(node, inputs))

    def _has_hidden_length(self, value: ir.Value) -> bool:
        """Whether one is the same in every run, and the runtime does not have its number."""
        if value in self._constants:
            return False
        dims = self._shapes.dims(value) or ()
        known = self._known.get(value) or [None] * len(dims)
        pairs = zip(dims, known, strict=False)
        return any(size.value is not None and not isinstance(n, int) for size, n in pairs)

    def _inferred_by_onnx(self, node: ir.Node, output: ir.Value) -> PartialShape | None:
        operands = [self._operand(value) if value else None for value in node.inputs]
        if any(subgraphs(node)) or operands.count(None) > node.inputs.count(None):
            return None
        return infer_partly(node, operands, self._shapes.opset)[output.index() or 0]

    def _operand(self, value: ir.Value) -> Operand | None:
        dtype, lengths = self._shapes.dtype(value), self._shapes.concrete(value)
        if dtype is None or lengths is None or value in self._rankless:
            return None
        if value not in self._constants:
            return Operand(dtype, self._known.get(value) or (None,) * len(lengths))
        contents = self._shapes.constant(value) if dtype in _STEERING_TYPES else None
        return Operand(dtype, lengths, None if contents is None else (*contents.ravel().tolist(),))

    def _add_declared(self, value: ir.Value) -> bool:
        dims = declared_dims(value) if is_tensor(value) else None
        self._known[value] = None if dims is None else tuple(dims)
        if dims is not None:
            self._rankless.discard(value)
        return dims is not None

    def _loses_rank(self, node: ir.Node, inputs: list[ir.Value], output: ir.Value) -> bool:
        if node.op_type in ("Shape", "Size", "SequenceLength"):
            return False
        if node.op_type in ("Loop", "If") or node.op_type.startswith(("Sequence", "Optional")):
            return node.op_type != "If" or self._shapes.dims(output) is None
        if node.op_type in ("Reshape", "Expand", "ConstantOfShape"):
            return not self.is_static(inputs[-1])
        if node.op_type in ("Squeeze", "Unsqueeze") and inputs:
            if len(inputs) > 1 and inputs[1] not in self._constants:
                return True
            if len(inputs) == 1 and "axes" not in node.attributes:
                return not self.is_static(inputs[0])
        return self._shapes.dims(output) is None or any(v in self._rankless for v in inputs[:2])

    def is_static(self, value: ir.Value) -> bool:
        shape = self.named_shape(value)
        return shape is not None and all(isinstance(dim, int) for dim in shape)

    def _axis_names(self, node: ir.Node, inputs: list[ir.Value]) -> dict[object, str] | None:
        """The runtime's name for each of our dimensions of the inputs; None if it lacks one."""
        names: dict[object, str] = {}
        for value in inputs:
            shape, dims = self.named_shape(value), self._shapes.dims(value)
            if shape is None or dims is None:
                return None
            names.update((d, n) for d, n in zip(dims, shape, strict=False) if isinstance(n, str))
        return names

    def _inferred(
        self, node: ir.Node, output: ir.Value, names: dict[object, str] | None
    ) -> NamedShape | None:
        dims = self._shapes.dims(output)
        if dims is None:
            return None
        if node.op_type in ("Shape", "Size"):
            names = None if node.inputs[0] in self._rankless else {}
        elif self._is_steered(node):
            return None
        elif node.op_type == "Reshape" and self._states_every_length(node):
            names = names or {}
        if names is None or not all(dim in names or dim.value is not None for dim in dims):
            return None
        return tuple(names.get(dim) or dim.value or 0 for dim in dims)

    def _is_steered(self, node: ir.Node) -> bool:
        """Whether the shape depends on values that are computed during a run."""
        first = _FIRST_STEERING_INPUT.get(node.op_type, len(node.inputs))
        if all(value is None or value in self._constants for value in node.inputs[first:]):
            return False
        return node.op_type != "Reshape" or not self._has_fixable_target(node)

    def _states_every_length(self, reshape: ir.Node) -> bool:
        """Then the runtime knows the result's shape, even if it has lost the input's."""
        target = reshape.inputs[-1]
        lengths = self._shapes.constant(target) if target in self._constants else None
        return lengths is not None and bool((lengths > 0).all())

    def _has_fixable_target(self, reshape: ir.Node) -> bool:
        """The optimiser replaces a joined target by a constant where 0 can stand for the rest."""
        data, target = reshape.inputs
        joiner = None if target is None else target.producer()
        if data is None or joiner is None or joiner.op_type != "Concat":
            return False
        before, after = self._shapes.dims(data) or (), self._shapes.dims(reshape.outputs[0]) or ()
        return all(
            dim.value is not None or before[i : i + 1] == (dim,) for i, dim in enumerate(after)
        )
