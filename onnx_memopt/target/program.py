"""A model as the runtime really runs it: kernels on tensors, after folding and fusion."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.analysis.interface import is_tensor
from onnx_memopt.graph.dependencies import reads, runtime_order, subgraphs
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.purity import is_repeatable
from onnx_memopt.ops.scratch import scratch_requests
from onnx_memopt.target.fusion import Operation, OperationGraph, fuse
from onnx_memopt.target.layout import Layout, blocked_bytes, choose_layout
from onnx_memopt.target.runtime_shapes import RuntimeShapes
from onnx_memopt.units import GIB

_LARGEST_FOLDED_BYTES = GIB
_FIRST_IR_WITH_DEFAULTS = 4


@dataclass(eq=False)
class Tensor:
    """A value that a kernel makes, in one layout."""

    value: ir.Value
    nbytes: int
    signature: Hashable | None = None
    """Equal for tensors that the runtime knows, when it loads the model, to be equally large."""


@dataclass(eq=False)
class Kernel:
    node: ir.Node
    inputs: list[Tensor]
    """Only those that were made in the same graph."""
    outputs: list[Tensor]
    scratch_bytes: list[int] = field(default_factory=list)
    is_view: bool = False
    source: Tensor | None = None
    """What the first output is a view of, or may overwrite."""
    bodies: list[Program] = field(default_factory=list)


@dataclass(eq=False)
class Program:
    graph: ir.Graph
    kernels: list[Kernel]
    outputs: list[Tensor]
    has_pattern: bool


@dataclass
class Lowered:
    """What became of the nodes and weights of every scope."""

    folded: list[ir.Node] = field(default_factory=list)
    """Nodes that run once, while the model loads."""
    weight_reads: list[tuple[ir.Value, Operation]] = field(default_factory=list)
    blocked: set[Operation] = field(default_factory=set)
    depths: dict[ir.Node, int] = field(default_factory=dict)
    """How many bodies each node lies within."""
    unsized: list[ir.Value] = field(default_factory=list)


def lower(model: ir.Model, shapes: Shapes, device: str) -> tuple[Program, Lowered]:
    lowering = _Lowering(shapes, device, model.ir_version >= _FIRST_IR_WITH_DEFAULTS)
    return lowering.lower(model.graph, None), lowering.found


def widening(dtype: ir.DataType | None, device: str) -> int:
    """A CPU has few kernels for half precision, so the runtime computes in single."""
    return 2 if device == "cpu" and dtype == ir.DataType.FLOAT16 else 1


class _Lowering:
    def __init__(self, shapes: Shapes, device: str, has_defaults: bool) -> None:
        self.shapes, self.device, self.has_defaults = shapes, device, has_defaults
        self.constants: set[ir.Value] = set()
        self.known = RuntimeShapes(shapes, self.constants)
        self.replaced: dict[ir.Value, ir.Value] = {}
        self.bodies: dict[ir.Node, list[Program]] = {}
        self.found = Lowered()

    def lower(self, graph: ir.Graph, holder: ir.Node | None) -> Program:
        local = {
            value
            for value in graph.initializers.values()
            if not (self.has_defaults and value.is_graph_input())
        }
        self.constants |= local
        self.found.depths.update(
            dict.fromkeys(graph, self.found.depths[holder] + 1 if holder else 0)
        )
        fed = [value for value in graph.inputs if value not in local]
        is_scan = holder is not None and holder.op_type == "Scan"
        sources = holder.inputs if holder and is_scan else ()
        for index, value in enumerate(fed):
            self.known.add_input(value, sources[index] if index < len(sources) else None)
        if holder is not None:
            fed += reads(holder)[sum(value is not None for value in holder.inputs) :]
        has_pattern = all(map(self.known.has_rank if holder else is_tensor, fed))

        operations = list(self._simplified(graph, local))
        outputs = [self.replaced.get(value, value) for value in graph.outputs]
        fused = OperationGraph(operations, outputs, self.constants, self.shapes)
        fuse(fused)
        layout = choose_layout(fused, local) if self.device == "cpu" else Layout()
        self.found.blocked |= layout.writes_blocked
        emitter = _Emitter(self, layout)
        for operation in fused.operations():
            emitter.emit(operation)
        results = [emitter.result(value) for value in outputs]
        return Program(graph, emitter.kernels, results, has_pattern)

    def _simplified(self, graph: ir.Graph, local: set[ir.Value]) -> Iterator[Operation]:
        """The nodes that are left after constant folding and the removal of repeats."""
        earlier: dict[Hashable, ir.Node] = {}
        for node in runtime_order(graph):
            inputs = [self.replaced.get(value, value) for value in reads(node)]
            outputs = [value for value in node.outputs if value.name]
            is_pure = is_repeatable(node) and bool(outputs)
            if is_pure and self._is_foldable(node, inputs):
                local.update(outputs)
                self.constants.update(outputs)
                self.found.folded.append(node)
                continue
            if bodies := [self.lower(body, node) for body in subgraphs(node)]:
                self.bodies[node] = bodies
            self.known.add_node(node)
            if is_pure and not any(value.is_graph_output() for value in outputs):
                if self._does_nothing(node):
                    self.replaced[outputs[0]] = inputs[0]
                    continue
                key = (
                    node.op_type,
                    *inputs,
                    len(outputs),
                    *map(_hashable, node.attributes.values()),
                )
                if (first := earlier.setdefault(key, node)) is not node:
                    self.replaced.update(zip(node.outputs, first.outputs, strict=False))
                    continue
            yield Operation(node, node.op_type, inputs, outputs or list(node.outputs))

    def _is_foldable(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        if node.op_type == "Shape" and inputs:
            return self.known.is_static(inputs[0])
        return (
            self.constants.issuperset(inputs)
            and node.op_type != "DequantizeLinear"
            and not node.op_type.startswith(("Sequence", "Optional"))
            and (self.shapes.nbytes(node.outputs[0]) or 0) <= _LARGEST_FOLDED_BYTES
        )

    def _does_nothing(self, node: ir.Node) -> bool:
        if node.op_type == "Cast":
            return self.shapes.dtype(node.inputs[0]) == self.shapes.dtype(node.outputs[0])
        if node.op_type in ("Mul", "Div", "Add", "Sub") and node.inputs[1] in self.constants:
            operand = self.shapes.constant(node.inputs[1])
            neutral = node.op_type in ("Mul", "Div")
            return operand is not None and operand.size == 1 and operand.item() == neutral
        return node.op_type in ("Identity", "Dropout")


def _hashable(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if isinstance(value, list | tuple):
        return attribute.name, *value
    return attribute.name, value if isinstance(value, int | float | str) else id(value)


class _Emitter:
    """Turns operations into kernels, with a reordering kernel wherever the layout changes."""

    def __init__(self, lowering: _Lowering, layout: Layout) -> None:
        self.kernels: list[Kernel] = []
        self._lowering, self._shapes, self._layout = lowering, lowering.shapes, layout
        self._tensors: dict[tuple[ir.Value, bool], Tensor] = {}

    def emit(self, operation: Operation) -> None:
        node, layout = operation.node, self._layout
        is_blocked = operation in layout.writes_blocked
        summand = layout.accumulators.get(operation)
        found: dict[ir.Value, Tensor] = {}
        for value in operation.inputs:
            if value.is_initializer() or value in self._lowering.constants:
                self._lowering.found.weight_reads.append((value, operation))
            elif tensor := self._read(value, operation in layout.reads_blocked or value is summand):
                found[value] = tensor
        outputs = [self._new(value, is_blocked) for value in operation.outputs]
        requests = [request.nbytes for request in scratch_requests(node, self._shapes)]
        if self._lowering.device != "cpu" and node.op_type == "Where":
            requests = []  # Only the CPU's kernel selects in two steps.
        scratch = [nbytes for nbytes in (*requests, operation.scratch_bytes) if nbytes]
        kernel = Kernel(node, list(found.values()), outputs, scratch)
        kernel.bodies = self._lowering.bodies.get(node, [])
        if summand is not None:
            kernel.source = found.get(summand)
        elif operation.inputs and not operation.fused and (reuse := runtime_reuse(node)):
            kernel.is_view, kernel.source = reuse == "view", found.get(operation.inputs[0])
        self.kernels.append(kernel)

    def result(self, value: ir.Value) -> Tensor:
        """An output of the graph. One that no kernel makes is a copy."""
        tensor = self._read(value, False)
        if tensor is None:
            tensor = self._new(value, False)
            if self.kernels:
                self.kernels[-1].outputs.append(tensor)
        return tensor

    def _read(self, value: ir.Value, blocked: bool) -> Tensor | None:
        """The tensor in that layout; None for one that belongs to the caller or an outer graph."""
        if tensor := self._tensors.get((value, blocked)):
            return tensor
        other = self._tensors.get((value, not blocked))
        node = value.producer() or next(iter(value.consumers()), None)
        if node is None or (other is None and not blocked):
            return None
        tensor = self._new(value, blocked)
        self.kernels.append(Kernel(node, [other] if other else [], [tensor]))
        return tensor

    def _new(self, value: ir.Value, blocked: bool) -> Tensor:
        nbytes, dtype = self._shapes.nbytes(value), self._shapes.dtype(value)
        if nbytes is None and dtype is not None:
            self._lowering.found.unsized.append(value)
        nbytes, shape = nbytes or 0, self._lowering.known.named_shape(value)
        if not value.is_graph_output():
            nbytes *= widening(dtype, self._lowering.device)
        if blocked:
            nbytes = blocked_bytes(self._shapes.concrete(value) or (), nbytes)
            shape = shape if self._lowering.known.is_static(value) else None
        # The byte count keeps a wrong stored shape from joining tensors of different sizes.
        signature = None if shape is None else (shape, nbytes)
        tensor = self._tensors[value, blocked] = Tensor(value, nbytes, signature)
        return tensor
