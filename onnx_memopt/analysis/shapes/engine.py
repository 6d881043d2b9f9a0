"""The walk over a model that applies the shape rules."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_memopt.analysis.shapes import control_flow, derived, library
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.roles import expected_percent
from onnx_memopt.ops import contents
from onnx_memopt.ops.dims import Dim, dim, maximum, symbol, unknown
from onnx_memopt.ops.facts import NOTHING, Fact, Shapes
from onnx_memopt.ops.families import record_of
from onnx_memopt.ops.nodes import NotKnownError, operand, operator_name, required
from onnx_memopt.ops.record import ShapeRule, Trait

# Rules index into shapes freely; a node that contradicts its schema just stays unknown.
_GAPS = (NotKnownError, LookupError, ValueError, TypeError, ArithmeticError)
_FIRST_IR_WITH_OVERRIDES = 4
_MAX_INPUT_CONTENTS = 4096
# Nested calls and loops are walked repeatedly; this stops a small file from taking for ever.
_MAX_VISITS = 2_000_000


Rules: TypeAlias = Mapping[str, ShapeRule]


def infer_shapes(model: ir.Model, sizes: Sizes, rules: Rules | None = None) -> Shapes:
    """Work out every value's type and shape. The model must be sorted, and is not changed.

    `rules`, by operator name, take precedence over the built-in ones.
    """
    inference = _Inference(model, sizes, rules or {})
    inference.walk(model.graph, [inference.input_fact(value) for value in model.graph.inputs])
    return inference.shapes


class _Inference:
    def __init__(self, model: ir.Model, sizes: Sizes, rules: Rules) -> None:
        self.model, self.sizes, self.rules = model, sizes, rules
        self.shapes = Shapes(model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1)))
        self._calls: list[ir.OperatorIdentifier] = []
        self._visits_left = _MAX_VISITS

    def input_fact(self, value: ir.Value) -> Fact:
        default = value.const_value
        if default is not None and self.model.ir_version < _FIRST_IR_WITH_OVERRIDES:
            self.shapes.fixed.add(value)
            return contents.tensor_fact(default)
        if not isinstance(value.type, ir.TensorType):
            return NOTHING
        given = self.sizes.shapes.get(value.name or "")
        if given is None and default is not None:
            given = tuple(default.shape.numpy())
        if value.shape is None:
            dims = None if given is None else tuple(map(unknown, given))
            return Fact(value.dtype, dims, guessed=True)
        hints = given if given is not None and len(given) == len(value.shape) else None
        dims = tuple(
            dim(size)
            if isinstance(size, int) and size >= 0
            else unknown(hints[axis] if hints else None)
            for axis, size in enumerate(value.shape)
        )
        numbers = self.sizes.values.get(value.name or "")
        shape = [size.hint or 0 for size in dims]
        if not numbers or len(numbers) != math.prod(shape) or len(numbers) > _MAX_INPUT_CONTENTS:
            return Fact(value.dtype, dims)
        return Fact(value.dtype, dims, contents.array(map(unknown, numbers), shape))

    def walk(self, graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self.shapes.record(value, contents.tensor_fact(value.const_value))
                self.shapes.fixed.add(value)
        for index, value in enumerate(graph.inputs):
            self._record(value, inputs[index] if index < len(inputs) else NOTHING)
        for node in graph:
            self._visit(node)
        return [self.shapes.fact(value) for value in graph.outputs]

    def _walk_body(self, graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        with self.shapes.scope():
            return self.walk(graph, inputs)

    def _visit(self, node: ir.Node) -> None:
        name, record = operator_name(node), record_of(node)
        self._visits_left -= 1
        try:
            facts = self._apply_rule(node, name) if self._visits_left > 0 else []
        except _GAPS:
            facts = []
        sources = range(len(node.inputs)) if record.rank_inputs is None else record.rank_inputs
        is_guess = any(self.shapes.fact(node.inputs[index]).guessed for index in sources)
        for index, value in enumerate(node.outputs):
            fact = facts[index] if index < len(facts) else NOTHING
            self._record(value, dataclasses.replace(fact, guessed=True) if is_guess else fact)
            with contextlib.suppress(*_GAPS):
                derived.anchor_elements(value, self.shapes, self.model.opset_imports)
        if (
            record.shape is not None
            and Trait.RANDOM not in record.traits
            and facts
            and all(value is None or value in self.shapes.fixed for value in node.inputs)
        ):
            self.shapes.fixed.update(node.outputs)

    def _apply_rule(self, node: ir.Node, name: str) -> list[Fact]:
        if name in self.rules:
            return self.rules[name](node, self.shapes)
        if node.op_identifier() in self.model.functions:
            return self._call(node)
        if name in control_flow.RULES:
            return control_flow.RULES[name](node, self.shapes, self._walk_body)
        record = record_of(node)
        try:
            facts = required(record.shape, "shape")(node, self.shapes)
        except _GAPS:
            stack = control_flow.stacked_list(node, self.shapes)
            return stack or library.infer(node, self.shapes, self.model.opset_imports)
        try:
            return contents.with_contents(node, record.contents, self.shapes, facts)
        except _GAPS:
            return facts

    def _call(self, node: ir.Node) -> list[Fact]:
        """The facts of a call's results. The function's own values keep those of the last call."""
        identifier = node.op_identifier()
        body = self.model.functions[identifier].graph
        if identifier in self._calls:
            return []
        self._calls.append(identifier)
        try:
            facts = self.walk(body, [self.shapes.fact(value) for value in node.inputs])
        finally:
            self._calls.pop()
        # Attributes that the call supplies are not looked up, so they may change any shape.
        is_guess = any(a.is_ref() for inner in body.all_nodes() for a in inner.attributes.values())
        facts = [control_flow.leaving(fact, body) for fact in facts]
        return [Fact(fact.dtype, fact.dims, guessed=True) for fact in facts] if is_guess else facts

    def _record(self, value: ir.Value, fact: Fact) -> None:
        """Give each length that cannot be computed a symbol that reads it from this value."""
        if fact.dtype is None and isinstance(value.type, ir.TensorType):
            fact = dataclasses.replace(fact, dtype=value.dtype)
        if fact.dims is None or fact.guessed or any(size.is_loose for size in fact.dims):
            fact = self._anchored(value, fact)
        if fact.dims and any(size.has_signed_element for size in fact.dims):
            # No length is negative, which what is computed from these needs to know.
            dims = tuple(maximum(s, 0) if s.has_signed_element else s for s in fact.dims)
            fact = dataclasses.replace(fact, dims=dims)
        self.shapes.record(value, fact)

    def _anchored(self, value: ir.Value, fact: Fact) -> Fact:
        seen = self.sizes.observed.get(value.name or "")
        if (percent := expected_percent(maker := value.producer())) and maker:
            whole = self.shapes.concrete(operand(maker, 0))
            seen = seen or (whole and tuple(-(-length * percent // 100) for length in whole))
        is_unsized = fact.dims is None or any(s.is_loose and s.hint is None for s in fact.dims)
        is_result = value.producer() is not None and value.graph is self.model.graph
        if is_unsized and seen is None and is_result and value.name and fact.dtype is not None:
            self.shapes.unsized.append(value)
        if fact.dims is None:
            if seen is None:
                return fact
            return Fact(fact.dtype, tuple(map(unknown, seen)), guessed=True)

        def hint(axis: int, size: Dim) -> int | None:
            is_seen = size.hint is None and seen is not None and len(seen) == len(fact.dims or ())
            return seen[axis] if is_seen and seen is not None else size.hint

        if fact.guessed:
            loose = tuple(unknown(hint(axis, size)) for axis, size in enumerate(fact.dims))
            return Fact(fact.dtype, loose, contents.loosened(fact.contents), guessed=True)
        dims = tuple(
            symbol(hint(axis, size), value, axis) if size.is_loose else size
            for axis, size in enumerate(fact.dims)
        )
        return dataclasses.replace(fact, dims=dims)
