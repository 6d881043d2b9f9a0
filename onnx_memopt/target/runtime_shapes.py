"""What the runtime itself knows of shapes when it loads a model, which is less than we do.

It decides where a kernel runs in place, which buffers are reused and whether patterns are on.
"""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from onnx_memopt.analysis.interface import declared_dims, is_tensor
from onnx_memopt.ops.facts import Shapes

NamedShape = tuple[int | str, ...]

# For each operator whose output shape follows from the contents of inputs: the first such input.
_FIRST_STEERING_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range", "NonZero", "Unique", "Compress"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Pad", "Resize", "Upsample", "Tile"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Split", "TopK"), 1),
}


class RuntimeShapes:
    """Filled node by node, in an order of execution."""

    def __init__(self, shapes: Shapes, constants: Container[ir.Value]) -> None:
        self._shapes = shapes
        self._constants = constants
        self._named: dict[ir.Value, NamedShape | None] = {}
        self._rankless: set[ir.Value] = set()

    def named_shape(self, value: ir.Value) -> NamedShape | None:
        """The shape, if the runtime has a number or a name for every axis."""
        if value in self._constants:
            return self._shapes.concrete(value)
        return self._named.get(value)

    def has_rank(self, value: ir.Value) -> bool:
        return value not in self._rankless

    def add_input(self, value: ir.Value, source: ir.Value | None = None) -> None:
        """Note a graph's input; that of a body takes its rank from `source`, where it has one."""
        if not self._add_declared(value) and (source is None or source in self._rankless):
            self._rankless.add(value)

    def add_node(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        names = self._axis_names(node, inputs)
        for output in node.outputs:
            has_declared_rank = self._add_declared(output)
            if not has_declared_rank and self._loses_rank(node, inputs, output):
                self._rankless.add(output)
                continue
            inferred = self._inferred(node, output, names)
            # A number that it can infer replaces a declared name.
            is_static = inferred is not None and all(isinstance(dim, int) for dim in inferred)
            if is_static or output not in self._named:
                self._named[output] = inferred

    def _add_declared(self, value: ir.Value) -> bool:
        dims = declared_dims(value) if is_tensor(value) else None
        if dims is not None and None not in dims:
            self._named[value] = tuple(dim for dim in dims if dim is not None)
        return dims is not None

    def _loses_rank(self, node: ir.Node, inputs: list[ir.Value], output: ir.Value) -> bool:
        if node.op_type in ("Shape", "Size"):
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
