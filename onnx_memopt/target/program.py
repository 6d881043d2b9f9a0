"""A model as the runtime really runs it: kernels on tensors, after folding and fusion."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_memopt.analysis.interface import is_tensor
from onnx_memopt.graph.dependencies import reads, runtime_order, subgraphs
from onnx_memopt.graph.roles import is_added
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.cost import node_matrices
from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait, is_repeatable
from onnx_memopt.ops.kinds import copies_elements, is_cast, is_if, reads_only_shape
from onnx_memopt.ops.nodes import operand
from onnx_memopt.ops.record import Trait, WorkKind
from onnx_memopt.ops.scratch import scratch_requests
from onnx_memopt.target.fusion import (
    Operation,
    OperationGraph,
    expand_half_activations,
    fuse,
    fuse_quantised,
)
from onnx_memopt.target.layout import Layout, blocked_bytes, choose_layout
from onnx_memopt.target.runtime_shapes import RuntimeShapes
from onnx_memopt.target.work import Work, copying, kernel_work, reordering, scoring
from onnx_memopt.units import GIB

_LARGEST_FOLDED_BYTES = GIB
_ON_HOST = Work(WorkKind.VIEW.value, 0, 0)
FURTHEST_PACKING = 1
"""A kernel that lies more bodies than this below a weight reads it as it is stored."""


@dataclass(eq=False)
class Tensor:
    """A value that a kernel makes, in one layout."""

    value: ir.Value
    nbytes: int
    is_blocked: bool = False
    signature: Hashable | None = None
    """Equal for tensors that the runtime knows, when it loads the model, to be equally large."""


@dataclass(eq=False)
class Kernel:
    node: ir.Node
    inputs: list[Tensor]
    """Only those that were made in the same graph."""
    outputs: list[Tensor]
    scratch_bytes: list[int] = field(default_factory=list)
    unwritten_bytes: int = 0
    """Scratch that it asks for and leaves all but untouched."""
    is_view: bool = False
    source: Tensor | None = None
    """What the first output is a view of, or may overwrite."""
    body: Program | None = None
    """The subgraph that runs; where the data decides that, the one with the largest tensors."""
    usual_body: Program | None = None
    """If another one runs as a rule, and so takes the time: the first branch of a pass's If."""
    work: Sequence[Work] = ()
    fused: Sequence[ir.Node] = ()
    """The other nodes that it stands for."""
    step: int = 0
    """Where it runs, as a position in its program's `order`."""


@dataclass(eq=False)
class Program:
    graph: ir.Graph
    kernels: list[Kernel]
    outputs: list[Tensor]
    has_pattern: bool
    order: list[ir.Node]
    """Every node, with those that are fused or folded, in the order that the runtime takes."""
    known: RuntimeShapes
    early_outputs: Sequence[Tensor] = ()
    """An If allocates these before its branch runs, since it knows every length of theirs."""

    def as_branch(self) -> Program:
        """In the wrap, which records no pattern and declares no shape for the results."""
        shapes = ((each, self.known.inferred(each.value)) for each in self.outputs)
        early = [t for t, shape in shapes if shape and all(isinstance(n, int) for n in shape)]
        return replace(self, has_pattern=False, early_outputs=early)

    def largest_tensor_bytes(self) -> int:
        sizes = [tensor.nbytes for kernel in self.kernels for tensor in kernel.outputs]
        inner = [kernel.body.largest_tensor_bytes() for kernel in self.kernels if kernel.body]
        return max(sizes + inner, default=0)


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


def lower(graph: ir.Graph, shapes: Shapes, device: str) -> tuple[Program, Lowered]:
    lowering = _Lowering(shapes, device)
    return lowering.lower(graph, None), lowering.found


def widening(dtype: ir.DataType | None, device: str) -> int:
    """A CPU has few kernels for half precision, so the runtime computes in single."""
    return 2 if device == "cpu" and dtype == ir.DataType.FLOAT16 else 1


def stays_narrow(value: ir.Value) -> bool:
    """Whether its elements are only moved until they are cast, which needs no wider type."""
    return not value.is_graph_output() and all(
        is_cast(node)
        or reads_only_shape(node)
        or (copies_elements(node) and stays_narrow(node.outputs[0]))
        for node in value.consumers()
    )


class _Lowering:
    def __init__(self, shapes: Shapes, device: str) -> None:
        self.shapes, self.device = shapes, device
        self.constants: dict[ir.Value, int] = {}
        """For each, how many bodies it lies within."""
        self.known = RuntimeShapes(shapes, self.constants)
        self.replaced: dict[ir.Value, ir.Value] = {}
        self.body_of: dict[ir.Node, Program] = {}
        self.usual_body_of: dict[ir.Node, Program] = {}
        self.found = Lowered()

    def lower(self, graph: ir.Graph, holder: ir.Node | None) -> Program:
        local = {
            value
            for value in graph.initializers.values()
            if not value.is_graph_input() or value in self.shapes.fixed
        }
        depth = self.found.depths[holder] + 1 if holder else 0
        self.found.depths.update(dict.fromkeys(graph, depth))
        self.constants.update(dict.fromkeys(local, depth))
        fed = [value for value in graph.inputs if value not in local]
        is_scan = holder is not None and holder.op_type == "Scan"
        sources = holder.inputs if holder and is_scan else ()
        for index, value in enumerate(fed):
            self.known.add_input(value, sources[index] if index < len(sources) else None)
        if holder is not None:
            fed += reads(holder)[sum(value is not None for value in holder.inputs) :]
        has_pattern = all(map(self.known.has_rank if holder else is_tensor, fed))

        order = runtime_order(graph)
        operations = list(self._simplified(order, local))
        outputs = [self.replaced.get(value, value) for value in graph.outputs]
        fused = OperationGraph(operations, outputs, self.constants, self.shapes)
        if self.device == "cpu":
            fuse_quantised(fused)
            expand_half_activations(fused)
        fuse(fused, self.known.is_static)
        layout = Layout()
        if self.device == "cpu":
            layout = choose_layout(fused, local, self.known, is_main=holder is None)
        self.found.blocked |= layout.writes_blocked
        emitter = _Emitter(self, layout)
        order = _fused_order(order, operations := fused.operations())
        step_of = {node: step for step, node in enumerate(order)}
        for operation, following in itertools.zip_longest(operations, operations[1:]):
            emitter.emit(operation, max(step_of[n] for n in (operation.node, *operation.fused)))
            # A result that is read only in the plain layout is turned into it at once.
            for value in operation.outputs if operation in layout.writes_blocked else ():
                readers = fused.readers(value)
                if following not in readers and layout.reads_blocked.isdisjoint(readers):
                    emitter.result(value)
        results = [emitter.result(value) for value in outputs]
        early = [each for each in results if is_if(holder) and self.known.is_static(each.value)]
        return Program(graph, emitter.kernels, results, has_pattern, order, self.known, early)

    def _simplified(self, order: list[ir.Node], local: set[ir.Value]) -> Iterator[Operation]:
        """The nodes that are left after constant folding and the removal of repeats."""
        earlier: dict[Hashable, ir.Node] = {}
        for node in order:
            inputs = [self.replaced.get(value, value) for value in reads(node)]
            outputs = [value for value in node.outputs if value.name]
            is_pure = is_repeatable(node) and bool(outputs)
            if is_pure and self._is_foldable(node, inputs):
                local.update(outputs)
                self.constants.update(dict.fromkeys(outputs, self.found.depths[node]))
                self.found.folded.append(node)
                continue
            if bodies := {body: self.lower(body, node) for body in subgraphs(node)}:
                taken = self.shapes.taken(node)
                largest = max(bodies.values(), key=Program.largest_tensor_bytes)
                self.body_of[node] = largest if taken is None else bodies[taken]
                if taken is None and node.op_type == "If" and is_added(node):
                    self.usual_body_of[node] = bodies[node.attributes["then_branch"].as_graph()]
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
            all(value in self.constants for value in inputs)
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


def _fused_order(order: list[ir.Node], operations: Sequence[Operation]) -> list[ir.Node]:
    """The nodes of one kernel move to where the last of them ran."""
    place = {node: step for step, node in enumerate(order)}
    for members in ((op.node, *op.fused) for op in operations if op.fused):
        place.update(dict.fromkeys(members, max(map(place.__getitem__, members))))
    for node in order:  # Nodes that do nothing may stand between them.
        for maker in filter(None, (value.producer() for value in reads(node))):
            place[node] = max(place[node], place.get(maker, 0))
    return sorted(order, key=place.__getitem__)


def _runs_one_step(node: ir.Node, shapes: Shapes) -> bool:
    lengths = shapes.elements(operand(node, 4)) if has_trait(node, Trait.RECURRENT) else None
    return set(lengths or ()) == {ONE}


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
        self._batch_of: dict[ir.Value | None, int | str | None] = {}
        self._last: tuple[ir.Node, int] | None = None

    def emit(self, operation: Operation, step: int) -> None:
        node, layout, self._last = operation.node, self._layout, (operation.node, step)
        is_blocked = operation in layout.writes_blocked
        summand = layout.accumulators.get(operation)
        found: dict[ir.Value, Tensor] = {}
        for value in operation.inputs:
            if value.is_initializer() or value in self._lowering.constants:
                self._lowering.found.weight_reads.append((value, operation))
            elif tensor := self._read(value, operation in layout.reads_blocked or value is summand):
                found[value] = tensor
        first = operation.inputs[0] if operation.inputs else None
        outputs = [self._new(value, is_blocked, first) for value in operation.outputs]
        device = self._lowering.device
        requests = [request.nbytes for request in scratch_requests(node, self._shapes, device)]
        requests += operation.scratch_bytes if device == "cpu" else ()
        scratch = [nbytes for nbytes in requests if nbytes]
        kernel = Kernel(node, list(found.values()), outputs, scratch, step=step)
        kernel.body, kernel.fused = self._lowering.body_of.get(node), operation.fused
        kernel.usual_body = self._lowering.usual_body_of.get(node)
        kernel.work = kernel_work(
            node,
            self._shapes,
            fused_as=operation.kind,
            is_blocked=is_blocked,
            is_packed=self._has_packed_matrix(node),
        )
        kernel.work = [*kernel.work, *operation.more_work]
        if device != "cpu":
            # Arithmetic on shapes stays on the host. Scratch fits no cache, so it is traffic.
            on_host = self._shapes.elements(operation.outputs[0]) is not None
            kernel.work = [_ON_HOST] if on_host else [*kernel.work, *map(copying, scratch)]
        elif node.op_type.endswith("Attention"):
            kernel.work = [*kernel.work, *scoring(sum(scratch))]
        if _runs_one_step(node, self._shapes):
            kernel.scratch_bytes, kernel.unwritten_bytes, kernel.work = [], sum(scratch), ()
        if summand is not None:
            kernel.source = found.get(summand)
        elif (
            operation.inputs
            and operation.kind == node.op_type
            and not operation.fused
            and (reuse := runtime_reuse(node))
        ):
            kernel.is_view, kernel.source = reuse == "view", found.get(operation.inputs[0])
        self.kernels.append(kernel)

    def _has_packed_matrix(self, node: ir.Node) -> bool:
        constants, depth = self._lowering.constants, self._lowering.found.depths[node]
        return any(
            value in constants and depth - constants[value] <= FURTHEST_PACKING
            for value in node_matrices(node)
        )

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
        if self._last is None or (other is None and not blocked):
            return None
        (node, step), tensor = self._last, self._new(value, blocked, value)
        inputs, work = [other] if other else [], [reordering(tensor.nbytes)]
        self.kernels.append(Kernel(node, inputs, [tensor], work=work, step=step))
        return tensor

    def _new(self, value: ir.Value, blocked: bool, source: ir.Value | None = None) -> Tensor:
        """A blocked tensor has no declared shape, but only what follows from that of `source`."""
        nbytes, dtype = self._shapes.nbytes(value), self._shapes.dtype(value)
        if nbytes is None and dtype is not None:
            self._lowering.found.unsized.append(value)
        nbytes, shape = nbytes or 0, self._lowering.known.named_shape(value)
        if (factor := widening(dtype, self._lowering.device)) > 1 and not value.is_graph_output():
            nbytes *= 1 if copies_elements(value.producer()) and stays_narrow(value) else factor
        if blocked:
            nbytes = blocked_bytes(self._shapes.concrete(value) or (), nbytes)
            batch = self._batch_of[source] if source in self._batch_of else self._batch(source)
            self._batch_of[value] = batch
            if source is not value:
                lengths = self._shapes.concrete(value) or ()
                shape = None if batch is None else (batch, *lengths[1:])
        # The byte count keeps a wrong stored shape from joining tensors of different sizes.
        signature = None if shape is None else (shape, nbytes)
        tensor = self._tensors[value, blocked] = Tensor(value, nbytes, blocked, signature)
        return tensor

    def _batch(self, value: ir.Value | None) -> int | str | None:
        """Its first length, if the runtime has numbers for all the others."""
        shape = value and self._lowering.known.named_shape(value)
        return shape[0] if shape and all(isinstance(each, int) for each in shape[1:]) else None
