"""The runtime's graph optimisations, as far as they decide which tensors ever exist."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families.slicing import slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, is_dequantiser
from onnx_memopt.target.work import Work, copying

ACTIVATIONS = frozenset({"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Clip", "HardSigmoid"})

_ON_INTEGERS = (
    "Add AveragePool Concat Conv Flatten Gather Gemm GlobalAveragePool LeakyRelu MatMul MaxPool "
    "Mul Reshape Sigmoid Slice Softmax Squeeze Transpose Unsqueeze"
)
_QUANTISED = frozenset(_ON_INTEGERS.split())
"""Between quantisers, these run on the integers."""

_FIRST_OPSET_AS_WHERE = {"LeakyRelu": 16, "PRelu": 16, "Elu": 18, "Selu": 18}

# Each is a path from consumer to consumer that reads one tensor and constants, and nothing else.
_SPELLED_OUT = [
    (kind, path.split())
    for kind, path in (
        ("LayerNormalization", "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"),
        ("RMSNormalization", "Pow ReduceMean Add Sqrt Div Mul"),
        ("Gelu", "Div Erf Add Mul Mul"),
        ("Gelu", "Div Erf Add Mul"),
        ("FastGelu", "Pow Mul Add Mul Tanh Add Mul"),
        ("QuickGelu", "Mul Sigmoid Mul"),
        ("QuickGelu", "Sigmoid Mul"),
    )
]


@dataclass(eq=False)
class Operation:
    """One kernel call: a node, or several that the runtime fuses."""

    node: ir.Node
    """The one that gives it its name and attributes."""
    kind: str
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    scratch_bytes: Sequence[int] = ()
    """On the CPU, beyond what `node` asks for."""
    more_work: Sequence[Work] = ()
    has_activation: bool = False
    fused: list[ir.Node] = field(default_factory=list)


class OperationGraph:
    """Operations in their order of execution, which can be merged."""

    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Iterable[ir.Value],
        constants: Container[ir.Value],
        shapes: Shapes,
    ) -> None:
        self.outputs = set(outputs)
        self.constants = constants
        self.shapes = shapes
        self._steps = {operation: step for step, operation in enumerate(operations)}
        self._makers = {value: op for op in operations for value in op.outputs}
        self._readers: dict[ir.Value, dict[Operation, None]] = defaultdict(dict)
        for operation in operations:
            for value in operation.inputs:
                self._readers[value][operation] = None

    def operations(self) -> list[Operation]:
        return sorted(self._steps, key=self._steps.__getitem__)

    def __contains__(self, operation: Operation) -> bool:
        return operation in self._steps

    def readers(self, value: ir.Value) -> Iterable[Operation]:
        return self._readers[value]

    def sole_reader(self, value: ir.Value) -> Operation | None:
        readers = self._readers[value]
        return next(iter(readers)) if len(readers) == 1 and value not in self.outputs else None

    def maker(self, value: ir.Value) -> Operation | None:
        return self._makers.get(value)

    def repeated(self, maker: Operation, reader: Operation) -> Operation:
        """A maker that serves this reader alone, and is to be merged into it."""
        if self.sole_reader(maker.outputs[0]) is reader:
            return maker
        copy = replace(maker)
        self._steps[copy] = self._steps[maker]
        return copy

    def private_maker(self, value: ir.Value) -> Operation | None:
        """The operation that makes a value which only one other sees."""
        return self._makers.get(value) if self.sole_reader(value) else None

    def variables(self, operation: Operation) -> list[ir.Value]:
        return [value for value in operation.inputs if value not in self.constants]

    def merge(self, main: Operation, others: Sequence[Operation]) -> None:
        """Make `main` stand for all of them, where the last of them ran."""
        members = [main, *others]
        last = max(members, key=self._steps.__getitem__)
        inner = {value for member in members for value in member.outputs}
        inputs = [value for member in members for value in member.inputs if value not in inner]
        step = self._steps[last]
        for member in members:
            del self._steps[member]
            for value in member.inputs:
                self._readers[value].pop(member, None)
        main.inputs, main.outputs, self._steps[main] = inputs, last.outputs, step
        main.fused += [node for other in others for node in (other.node, *other.fused)]
        for value in inputs:
            self._readers[value][main] = None
        self._makers.update(dict.fromkeys(main.outputs, main))

    def join(self, siblings: Sequence[Operation]) -> None:
        """Let the first of these to run make the results of all, which read the same variable."""
        first, *others = sorted(siblings, key=self._steps.__getitem__)
        first.outputs = [each.outputs[0] for each in siblings]
        for other in others:
            del self._steps[other]
            for value in other.inputs:
                self._readers[value].pop(other, None)
            first.more_work = [*first.more_work, copying(self.shapes.nbytes(other.outputs[0]) or 0)]
        self._makers.update(dict.fromkeys(first.outputs, first))


def is_folded_transpose(node: ir.Node) -> bool:
    """Whether the runtime hands this Transpose to its only reader, a MatMul, as a flag."""
    return _swaps_last_axes(node) and [u.node.op_type for u in node.outputs[0].uses()] == ["MatMul"]


def _swaps_last_axes(node: ir.Node) -> bool:
    order = list(attribute(node, "perm", ())) if node.op_type == "Transpose" else []
    return len(order) > 1 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def fuse(graph: OperationGraph, is_static: Callable[[ir.Value], bool]) -> None:
    """`is_static` says whether the runtime knows every length of a value when it loads."""

    def fuse_bias(graph: OperationGraph, matmul: Operation) -> None:
        """Between two Reshapes, it becomes a Gemm."""
        if matmul.kind != "MatMul" or not is_static(matmul.inputs[0]):
            return
        left, right = (len(graph.shapes.concrete(value) or ()) for value in matmul.inputs)
        if left > right == 2:
            absorb_next(graph, matmul, lambda reader: _applies_constant(graph, reader, "Add"))

    rules = _fuse_spelled_out, _fuse_integer_matmul, fuse_bias, _fuse_neighbours, _fuse_slices
    for rule in rules:
        for operation in graph.operations():
            if operation in graph:
                rule(graph, operation)


def fuse_quantised(graph: OperationGraph) -> None:
    """A dequantiser with several readers is repeated for each, and so may vanish into all."""
    for operation in graph.operations():
        reader = graph.sole_reader(operation.outputs[0]) if operation.kind in _QUANTISED else None
        if reader is None or reader.kind != "QuantizeLinear":
            continue
        makers = {value: graph.maker(value) for value in operation.inputs}
        sources = {v: maker for v, maker in makers.items() if maker and is_dequantiser(maker.node)}
        others = (graph.shapes.dtype(value) for value in makers.keys() - sources.keys())
        if not sources or any(dtype and dtype.is_floating_point() for dtype in others):
            continue
        copies = [graph.repeated(source, operation) for source in sources.values()]
        graph.merge(operation, [*copies, reader])
        operation.kind = f"QLinear{operation.kind}"
        if operation.node.op_type == "Conv":
            operation.scratch_bytes = _integer_scratch_bytes(operation.node, graph.shapes)
            operation.more_work = list(map(copying, operation.scratch_bytes))


def expand_half_activations(graph: OperationGraph) -> None:
    """Without a float16 kernel, one that is defined as a selection runs as that, in float32."""
    for operation in graph.operations():
        is_half = graph.shapes.dtype(operation.outputs[0]) == ir.DataType.FLOAT16
        if is_half and graph.shapes.opset >= _FIRST_OPSET_AS_WHERE.get(operation.kind, math.inf):
            nbytes = 2 * (graph.shapes.nbytes(operation.outputs[0]) or 0)
            operation.kind, operation.scratch_bytes = "Where", [nbytes] * 3
            operation.more_work = [copying(nbytes), Work("selection", 0, 3 * nbytes)]


def _integer_scratch_bytes(conv: ir.Node, shapes: Shapes) -> list[int]:
    """For one image: pointers to its patches, or else the patches and their sums in 32 bits."""
    filters, result = (shapes.concrete(v) or (1, 1) for v in (conv.inputs[1], conv.outputs[0]))
    pixels, taps = math.prod(result[2:]), math.prod(filters[2:])
    if filters[1] % 4 == 0 or (filters[1] == 1 and attribute(conv, "group", 1) > 1):
        return [8 * pixels * taps * (taps > 1)]
    return [4 * pixels * filters[0], pixels * filters[1] * taps]


def absorb_next(
    graph: OperationGraph, operation: Operation, accepts: Callable[[Operation], bool]
) -> bool:
    """Merge the only reader of an operation's result into it, if that reader is accepted."""
    reader = graph.sole_reader(operation.outputs[0])
    if reader is None or not accepts(reader):
        return False
    graph.merge(operation, [reader])
    return True


def absorb_activation(graph: OperationGraph, operation: Operation) -> None:
    if not operation.has_activation:
        operation.has_activation = absorb_next(graph, operation, lambda r: r.kind in ACTIVATIONS)


def _fuse_spelled_out(graph: OperationGraph, first: Operation) -> None:
    for kind, path in _SPELLED_OUT:
        if first.kind == path[0] and (members := _follow(graph, first, path[1:])):
            graph.merge(first, members[1:])
            first.kind = kind
            return


def _follow(graph: OperationGraph, first: Operation, path: list[str]) -> list[Operation] | None:
    """The operations along a path, if they form a closed function of one tensor."""
    seen, members, current = set(graph.variables(first)), [first], first
    if len(seen) != 1:
        return None
    for kind in path:
        seen.update(current.outputs)
        following = next((op for op in graph.readers(current.outputs[0]) if op.kind == kind), None)
        if following is None:
            return None
        for value in set(graph.variables(following)) - seen:
            side = graph.private_maker(value)  # The half of a Gelu's input.
            if side is None or side.kind != "Mul" or not seen.issuperset(graph.variables(side)):
                return None
            members.append(side)
        members.append(current := following)
    inner = [value for member in members[:-1] for value in member.outputs]
    escapes = any(v in graph.outputs or set(graph.readers(v)) - set(members) for v in inner)
    reads_source_again = graph.variables(first)[0] in [v for op in members[1:] for v in op.inputs]
    return members if reads_source_again and not escapes else None


def _fuse_integer_matmul(graph: OperationGraph, operation: Operation) -> None:
    """The product is scaled to floats in its own buffer."""
    if operation.kind == "MatMulInteger" and absorb_next(
        graph, operation, lambda reader: reader.kind == "Cast"
    ):
        absorb_next(graph, operation, lambda reader: reader.kind == "Mul")
        absorb_next(graph, operation, lambda reader: _applies_constant(graph, reader, "Add"))


def _fuse_neighbours(graph: OperationGraph, operation: Operation) -> None:
    if operation.kind == "Conv":
        while absorb_next(graph, operation, lambda reader: _scales_channels(graph, reader)):
            pass
        absorb_activation(graph, operation)
    elif operation.kind == "MatMul":
        _fuse_into_matmul(graph, operation)
    elif operation.kind == "Gemm":
        absorb_activation(graph, operation)
    elif operation.kind in ("Gelu", "FastGelu") and operation.inputs:
        bias = graph.private_maker(operation.inputs[0])
        if bias is not None and _applies_constant(graph, bias, "Add"):
            graph.merge(operation, [bias])
            operation.scratch_bytes = [graph.shapes.nbytes(operation.outputs[0]) or 0]


def _fuse_slices(graph: OperationGraph, operation: Operation) -> None:
    """Constant slices that cover one axis of a tensor become a Split, which makes all at once."""
    if operation.kind != "Slice" or len(operation.outputs) > 1:
        return
    source = operation.inputs[0]
    parts = [
        (*part, each)
        for each in graph.readers(source)
        if each.kind == "Slice" and graph.variables(each) == [source]
        if (part := _sliced_part(each.node, graph.shapes))
    ]
    parts.sort(key=lambda part: part[1].start)
    if len(parts) > 1 and len(axes := {axis for axis, _, _ in parts}) == 1:
        length = (graph.shapes.dims(source) or ())[axes.pop()].value
        if [0, *(p.stop for _, p, _ in parts)] == [*(p.start for _, p, _ in parts), length]:
            graph.join([each for _, _, each in parts])


def _sliced_part(node: ir.Node, shapes: Shapes) -> tuple[int, range] | None:
    """The axis and the places, if the Slice takes neighbours along one axis of constant length."""
    dims = shapes.dims(node.inputs[0]) or ()
    with contextlib.suppress(NotKnownError, ValueError):
        ((axis, bounds),) = slices(node, shapes, len(dims) or 1).items()
        if dims and bounds and bounds[2] == 1 and (length := dims[axis].value):
            return axis, range(length)[bounds[0].value : bounds[1].value]
    return None


def _fuse_into_matmul(graph: OperationGraph, matmul: Operation) -> None:
    for operand in matmul.inputs[:2]:
        while (maker := graph.private_maker(operand)) and maker is not matmul:
            if not (_is_scaling(graph, maker) or _swaps_last_axes(maker.node)):
                break
            operand = graph.variables(maker)[0]
            graph.merge(matmul, [maker])
    absorb_next(graph, matmul, lambda reader: _is_scaling(graph, reader))
    result = graph.shapes.concrete(matmul.outputs[0]) or ()
    if len(result) == 2 and absorb_next(graph, matmul, lambda reader: reader.kind == "Add"):
        absorb_activation(graph, matmul)


def _constant_operand(graph: OperationGraph, op: Operation) -> tuple[int, ...] | None:
    """The shape of the constant, for an operation on one constant and one variable."""
    constants = [value for value in op.inputs if value in graph.constants]
    return (
        graph.shapes.concrete(constants[0]) if (len(constants), len(op.inputs)) == (1, 2) else None
    )


def _applies_constant(graph: OperationGraph, operation: Operation, kind: str) -> bool:
    return operation.kind == kind and len(_constant_operand(graph, operation) or ()) == 1


def _is_scaling(graph: OperationGraph, operation: Operation) -> bool:
    return operation.kind in ("Mul", "Div") and _constant_operand(graph, operation) in ((), (1,))


def _scales_channels(graph: OperationGraph, operation: Operation) -> bool:
    """Whether it can be folded into the weights and bias of the convolution before it."""
    if operation.kind == "BatchNormalization":
        return len(graph.variables(operation)) == 1
    shape = _constant_operand(graph, operation)
    if operation.kind not in ("Add", "Mul") or shape is None:
        return False
    if operation.inputs[1] not in graph.constants:
        return False
    result = graph.shapes.concrete(operation.outputs[0]) or ()
    per_channel = (*result[1:2], *[1] * (len(result) - 2))
    return shape in (per_channel, (1, *per_channel)) or (operation.kind, shape) == ("Mul", ())
