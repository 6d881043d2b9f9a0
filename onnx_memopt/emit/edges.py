"""Passes values into and out of a new subgraph, without changing how float16 is rounded.

The CPU has few float16 kernels. The runtime runs the other operators in float32, and a value
between two of them is never rounded, nor can it overflow. At an edge it would be. So it crosses
as float32: the runtime drops a Cast beside such an operator together with its own.
A Sum of one input has no such kernel either, and serves where a neighbour of that kind is needed.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import origin
from onnx_memopt.graph.editing import is_no_op
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import (
    is_cast,
    is_quantiser,
    is_shape,
    is_sum,
    is_transpose,
    starts_with_cast,
)
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.ops.record import Trait

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def is_requantised(value: ir.Value | None) -> bool:
    """Whether the runtime adds quantisers after it, and aborts if a subgraph captures it."""
    source = origin(
        value, lambda n: has_trait(n, Trait.PASSES_QUANTISATION | Trait.DROPPED_IF_IDLE)
    )
    maker = source.producer() if source and source is not value else None
    return maker is not None and is_dequantiser(maker)


class Edges:
    """The subgraph boundaries of one rewrite. It reads the graph as it was before the rewrite."""

    def __init__(self, outer: Builder, shapes: Shapes, device: str) -> None:
        self._outer, self._shapes, self._is_cpu = outer, shapes, device == "cpu"
        self._crossing: dict[ir.Value, ir.Value] = {}
        self._before_narrowing: dict[ir.Value, ir.Value] = {}

    def crossing(self, value: ir.Value) -> ir.Value:
        """What a subgraph reads in the place of a value of the outer scope."""
        if value not in self._crossing:
            wide = self.widened(self._outer, value, value)
            self._crossing[value] = self.capturable(value) if wide is value else wide
        return self._crossing[value]

    def leave(self, value: ir.Value, crossed: ir.Value) -> ir.Value:
        """What stands for `value` in the outer scope, given what came out of a subgraph."""
        if not self._is_wide(value):
            return crossed
        self._crossing[value] = crossed
        result = self.narrowed(self._outer, value, crossed)
        return self.handed(self._outer, value, result, *self._readers(value))

    def widened(self, builder: Builder, value: ir.Value, part: ir.Value) -> ir.Value:
        """All or a part of `value`, in float32 if the runtime held it so."""
        maker = self._source(value).producer()
        if maker is None or not self._is_wide(value):
            return part
        if part in self._before_narrowing:  # The runtime would round between two Casts.
            return self._before_narrowing[part]
        source = maker.inputs[0]
        if is_cast(maker) and part is value and source is not None:
            return source
        if maker is not value.producer() or not self._lacks_kernel(maker):
            part = builder.op("Sum", part)
        return _cast(builder, part, _SINGLE)

    def narrowed(self, builder: Builder, value: ir.Value, crossed: ir.Value) -> ir.Value:
        """All or a part of `value`, in its own type again."""
        if not self._is_wide(value):
            return crossed
        crossed.dtype = _SINGLE
        result = _cast(builder, crossed, _HALF)
        self._before_narrowing[result] = crossed
        return result

    def handed(
        self, builder: Builder, value: ir.Value, part: ir.Value, *readers: ir.Node
    ) -> ir.Value:
        """`part`, behind a Sum if a reader needs a float32 neighbour to stay in float32."""
        is_needed = self._is_half(value) and any(
            self._is_isolated(reader) or (starts_with_cast(reader) and self._is_wide(value))
            for reader in self._beyond_no_ops(readers)
        )
        return builder.op("Sum", part) if is_needed else part

    def rounded(
        self, builder: Builder, value: ir.Value, part: ir.Value, reader: ir.Node
    ) -> ir.Value:
        """`part`, behind a view if that is needed to keep it rounded to float16."""
        dims = self._shapes.dims(value)
        if not (dims and self._is_half(value) and self._is_rounded(value)):
            return part
        would_widen = self._lacks_kernel(reader) and not self._is_wide(value)
        is_needed = would_widen or (is_cast(reader) and not self._casts_back(reader))
        return builder.reshape(part, [0] * len(dims)) if is_needed else part

    def runs_wide(self, node: ir.Node) -> bool:
        """Whether the runtime computes a float16 node in float32."""
        return self._lacks_kernel(node) or self._is_isolated(node)

    def capturable(self, value: ir.Value) -> ir.Value:
        """`value`, or a view of it if the runtime would warn or abort on its capture."""
        if is_requantised(value) and self._dtype(value) in (_HALF, _SINGLE):
            return self._outer.op("Sum", value)
        maker, dims = value.producer(), self._shapes.dims(value)
        if maker is None or dims is None:
            return value
        # It aborts if it drops a quantiser, with the dequantiser before it, that a subgraph reads.
        may_go = has_trait(maker, Trait.DROPPED_IF_IDLE) or is_quantiser(maker)
        return self._outer.reshape(value, [0] * len(dims)) if may_go else value

    def _dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self._shapes.dtype(value) or value.dtype

    def _is_half(self, value: ir.Value | None) -> bool:
        return self._is_cpu and self._dtype(value) == _HALF

    def _readers(self, value: ir.Value) -> list[ir.Node]:
        return self._beyond_no_ops(n for n in value.consumers() if n.graph is value.graph)

    def _beyond_no_ops(self, readers: Iterable[ir.Node]) -> list[ir.Node]:
        return [
            node
            for reader in readers
            for node in (
                self._readers(reader.outputs[0]) if is_no_op(reader, self._shapes) else [reader]
            )
        ]

    def _source(self, value: ir.Value) -> ir.Value:
        return origin(value, lambda node: is_no_op(node, self._shapes))

    def _lacks_kernel(self, node: ir.Node) -> bool:
        is_missing = not has_trait(node, Trait.HALF_KERNEL)
        return is_missing and (is_sum(node) or any(map(self._is_half, node.inputs)))

    def _is_isolated(self, node: ir.Node) -> bool:
        """Whether it has a float16 kernel, but all its float16 neighbours have none."""
        if self._lacks_kernel(node) or any(value.is_graph_output() for value in node.outputs):
            return False
        makers = [
            maker
            for value in node.inputs
            if value is not None and self._is_half(value) and value not in self._shapes.fixed
            if (maker := self._source(value).producer()) is not None and maker.graph is node.graph
        ]
        readers = [
            n for value in node.outputs if self._is_half(value) for n in self._readers(value)
        ]
        if is_transpose(node):  # The runtime reads its shape from its input's.
            readers = [reader for reader in readers if not is_shape(reader)]
        return bool(makers) and all(map(self._lacks_kernel, makers + readers))

    def _is_wide(self, value: ir.Value) -> bool:
        """Whether a reader gets the float16 value as float32."""
        maker = self._source(value).producer()
        if maker is None or not self._is_half(value) or value in self._shapes.fixed:
            return False
        readers = self._readers(value)
        is_read_wide = any(map(self.runs_wide, readers))
        if is_cast(maker):
            return is_read_wide and self._dtype(maker.inputs[0]) == _SINGLE
        is_only_cast = bool(readers) and not self._is_rounded(value)
        is_cast_wide = is_only_cast or any(map(self._casts_back, readers))
        return self.runs_wide(maker) and (is_read_wide or is_cast_wide)

    def _casts_back(self, node: ir.Node) -> bool:
        """Whether the node is a Cast to float32 that the runtime drops together with its own."""
        if not is_cast(node) or node.outputs[0].is_graph_output():
            return False
        return self._dtype(node.outputs[0]) == _SINGLE

    def _is_rounded(self, value: ir.Value) -> bool:
        """Whether anything needs it as float16. A Cast then reads that too."""
        return value.is_graph_output() or not all(
            is_cast(reader) or self.runs_wide(reader) for reader in self._readers(value)
        )


def _cast(builder: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = builder.op("Cast", value, to=int(dtype))
    result.dtype = dtype
    return result
