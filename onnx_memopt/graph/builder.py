"""Making nodes that are valid in the model's opset, under names that nothing else has."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.ops import dims
from onnx_memopt.ops.dims import Atom, Dim, Element, Kind, Symbol
from onnx_memopt.ops.kinds import is_constant, is_control_flow

FIRST_OPSET = 11
"""Older opsets lack Range, which every loop that is built here needs."""
FIRST_IR_OF_CONSTANT_INITIALIZERS = 4
"""Before it, an initializer must be an input as well."""

Size: TypeAlias = Dim | int | ir.Value
"""A length: symbolic, constant, or held in an int64 vector of one element."""

PLAIN_TYPES = frozenset(
    dtype
    for dtype in ir.DataType
    if re.fullmatch("U?INT(8|16|32|64)|B?FLOAT(16)?|DOUBLE|BOOL|STRING", dtype.name)
)
"""Those that Slice, Gather, Scan and Cast take: only they may cross the edge of a subgraph."""

_SERIALS = "onnx_memopt.serials"
_SERIAL_IN_NAME = re.compile(r"memopt_(\d{1,12})")
_SERIAL_SUFFIX = re.compile(r"/memopt_\d+(:\d+)?")
_FIRST_OPSET_OF_INTEGER_MIN = 12
_FIRST_OPSET_OF_AXES_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_FIRST_OPSET_OF_ALL_AXES_INPUTS = 18


def _serials(model: ir.Model) -> Iterator[int]:
    """Numbers above any that an earlier run left in the model's names."""
    if _SERIALS not in model.meta:
        names: list[str | None] = []
        for graph in (*model.graphs(), *(f.graph for f in model.functions.values())):
            names += [*graph.initializers, *(value.name for value in graph.inputs)]
            names += [node.name for node in graph]
            values = [value for node in graph for value in node.outputs]
            names += [value.name for value in values]
            names += [n.value for v in values for n in v.shape or () if not isinstance(n, int)]
        used = _SERIAL_IN_NAME.findall(" ".join(name or "" for name in names))
        model.meta[_SERIALS] = itertools.count(max(map(int, used), default=0) + 1)
    serials: Iterator[int] = model.meta[_SERIALS]
    return serials


class SizeName(ir.SymbolicDim):
    """A dimension name that a pass gave: lengths under it are equal in any run that succeeds.

    An exporter's names are not trusted so, nor are those that are read from a file.
    """

    __slots__ = ()


def declared_size_name(value: ir.Value, axis: int) -> SizeName | None:
    stored = value.shape[axis] if value.shape and axis < len(value.shape) else None
    return stored if isinstance(stored, SizeName) else None


def own_name(name: str | None) -> str:
    """A name without the serials that keep it unique, to show to the user."""
    return _SERIAL_SUFFIX.sub("", name or "")


def restart_serials(model: ir.Model) -> None:
    """Let new names depend only on those that the model has, and not on edits that were undone."""
    model.meta.pop(_SERIALS, None)


class Builder:
    """Collects new nodes in `nodes`, for the caller to put into a graph.

    Sizes that do not depend on a nested builder's own values are computed by its parent, once.
    """

    def __init__(self, model: ir.Model, parent: Builder | None = None) -> None:
        self.model, self.parent = model, parent
        self.opset = model.opset_imports.get("", 0)
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._serials = _serials(model)
        self._own: set[ir.Value] = set()
        self._made: dict[object, ir.Value] = {}

    def nested(self) -> Builder:
        """A builder for a subgraph."""
        return Builder(self.model, self)

    def name(self, stem: str | None) -> str:
        return f"{stem or ''}/memopt_{next(self._serials)}"

    def size_name(self) -> SizeName:
        return SizeName(self.name("size").replace("/", "_"))

    def add(self, node: ir.Node) -> ir.Node:
        self.nodes.append(node)
        self._own.update(node.outputs)
        return node

    def ops(
        self, op_type: str, inputs: Iterable[ir.Value | None], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        """A node with `count` outputs. `op_type` may start with a domain and a dot."""
        domain, _, op_type = op_type.rpartition(".")
        name = self.name(op_type)
        outputs = [ir.Value(name=f"{name}:{index}") for index in range(count)]
        node = ir.node(op_type, list(inputs), attributes, domain=domain, outputs=outputs, name=name)
        if is_control_flow(node):
            set_role(node, NodeRole.CONTROL)
        return self.add(node).outputs

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.ops(op_type, inputs, 1, **attributes)[0]

    def constant(self, numbers: npt.ArrayLike, dtype: npt.DTypeLike = np.int64) -> ir.Value:
        array = np.asarray(numbers, dtype)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.op("Constant", value=ir.tensor(array))
        return self._made[key]

    def weight(self, tensor: ir.TensorProtocol, stem: str | None) -> ir.Value:
        """The tensor as a constant of this builder's own scope. Its bytes are not copied."""
        if self.model.ir_version < FIRST_IR_OF_CONSTANT_INITIALIZERS:
            return self.op("Constant", value=tensor)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.val(self.name(stem), tensor.dtype, shape, const_value=tensor)
        self.initializers.append(value)
        return value

    def input(self, stem: str, dtype: ir.DataType, shape: Sequence[int | None] | None) -> ir.Value:
        """A formal input for the subgraph that this builder makes."""
        value = ir.val(self.name(stem), dtype, None if shape is None else list(shape))
        self._own.add(value)
        return value

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """The nodes as a subgraph. An output that is not a fresh value of its own is copied."""
        results: dict[ir.Value, None] = {}
        for value in outputs:
            producer = value.producer() if value in self._own else None
            # Some kernels that skip an output cannot write a later one straight out of a subgraph.
            if value in results or producer is None or not all(v.name for v in producer.outputs):
                source, value = value, self.op("Identity", value)
                value.type = source.type
            results[value] = None
        # The runtime warns of each constant that nothing reads.
        idle = {n for n in self.nodes if is_constant(n) and not n.outputs[0].uses()}
        return ir.Graph(
            inputs,
            list(results),
            nodes=[node for node in self.nodes if node not in idle or node.outputs[0] in results],
            initializers=[value for value in self.initializers if value.uses()],
            name=self.name("body"),
        )

    def _with_axes(
        self, op_type: str, value: ir.Value, axes: Iterable[int], **more: Any
    ) -> ir.Value:
        if self.opset >= _FIRST_OPSET_OF_AXES_INPUT.get(op_type, _FIRST_OPSET_OF_ALL_AXES_INPUTS):
            return self.op(op_type, value, self.constant(list(axes)), **more)
        return self.op(op_type, value, axes=list(axes), **more)

    def squeeze(self, value: ir.Value, axes: Iterable[int]) -> ir.Value:
        return self._with_axes("Squeeze", value, axes)

    def unsqueeze(self, value: ir.Value, axes: Iterable[int]) -> ir.Value:
        return self._with_axes("Unsqueeze", value, axes)

    def reduce(
        self, op_type: str, value: ir.Value, axes: Iterable[int], *, keepdims: bool = False
    ) -> ir.Value:
        return self._with_axes(op_type, value, axes, keepdims=int(keepdims))

    def slice(self, value: ir.Value, axis: int, start: Size, end: Size) -> ir.Value:
        return self.op("Slice", value, self.dim(start), self.dim(end), self.constant([axis]))

    def range(self, start: Size, end: Size) -> ir.Value:
        return self.op("Range", self.scalar(start), self.scalar(end), self.constant(1))

    def clamped(self, integers: ir.Value, least: Size, most: Size) -> ir.Value:
        """Opset 11 has no Clip of integers."""
        for op_type, bound in (("Less", least), ("Greater", most)):
            edge = self.scalar(bound)
            integers = self.op("Where", self.op(op_type, integers, edge), edge, integers)
        return integers

    def reshape(self, value: ir.Value, sizes: Iterable[Size]) -> ir.Value:
        """A Reshape to these sizes. A zero copies the input's length at the same position."""
        return self.op("Reshape", value, self.vector(sizes))

    def zeros(self, sizes: Iterable[Size], dtype: ir.DataType) -> ir.Value:
        zero = ir.tensor(np.zeros(1, dtype.numpy()))
        return self.op("ConstantOfShape", self.vector(sizes), value=zero)

    def length(self, value: ir.Value, axis: int) -> Dim:
        """The length of an axis, read at run time."""
        return dims.symbol(None, value, axis)

    def named(self, size: Size) -> Dim:
        """A size that is never negative, as one symbol. That keeps later expressions short."""
        if isinstance(size, ir.Value):
            return dims.symbol(None, size)
        size = dims.dim(size)
        return size if size.value is not None else dims.symbol(size.hint, self.dim(size))

    def scalar(self, size: Size) -> ir.Value:
        if not isinstance(size, ir.Value) and (number := dims.dim(size).value) is not None:
            return self.constant(number)
        return self.squeeze(self.dim(size), [0])

    def vector(self, sizes: Iterable[Size]) -> ir.Value:
        parts = tuple(size if isinstance(size, ir.Value) else dims.dim(size) for size in sizes)
        numbers = [part.value if isinstance(part, Dim) else None for part in parts]
        if None not in numbers:
            return self.constant([number or 0 for number in numbers])
        if self.parent is not None and not any(map(self._is_own, parts)):
            return self.parent.vector(parts)
        if parts not in self._made:
            self._made[parts] = self.op("Concat", *map(self.dim, parts), axis=0)
        return self._made[parts]

    def dim(self, size: Size) -> ir.Value:
        """A size as an int64 vector of one element."""
        if isinstance(size, ir.Value):
            return size
        size = dims.dim(size)
        if size.value is not None:
            return self.constant([size.value])
        if self.parent is not None and not self._is_own(size):
            return self.parent.dim(size)
        if size not in self._made:
            atom = size.atom
            self._made[size] = self._polynomial(size) if atom is None else self._atom(atom)
        return self._made[size]

    def _is_own(self, size: Dim | ir.Value) -> bool:
        if isinstance(size, ir.Value):
            return size in self._own
        return any(symbol.anchor in self._own for symbol in size.symbols)

    def _polynomial(self, size: Dim) -> ir.Value:
        terms = [Dim({monomial: scale}) for monomial, scale in size.terms.items()]
        if len(terms) == 1:
            ((monomial, scale),) = size.terms.items()
            factors = [Dim({(atom,): 1}) for atom in monomial] + [dims.dim(scale)] * (scale != 1)
            return self.fold("Mul", factors)
        own = [term for term in terms if self._is_own(term)]
        rest = [size - sum(own)] if self.parent is not None and len(own) < len(terms) else []
        terms = own if rest else terms
        taken = [term for term in terms if min(term.terms.values()) < 0 and term.value is None]
        if not (added := [term for term in terms if term not in taken] + rest):
            added, taken = taken[:1], taken[1:]
        total = self.fold("Add", added)
        return self.fold("Sub", [total, *(-term for term in taken)])

    def fold(self, op_type: str, sizes: Iterable[Size]) -> ir.Value:
        """The operands, combined in pairs from the left."""
        return functools.reduce(functools.partial(self.op, op_type), map(self.dim, sizes))

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol):
            return self._symbol(atom)
        if atom.kind is Kind.BROADCAST:
            return self.dim(dims.maximum(*atom.args) * dims.minimum(1, *atom.args))
        if atom.kind is Kind.FLOAT32:  # Floor keeps the runtime from merging the two casts
            real = self.op("Cast", self.dim(atom.args[0]), to=int(ir.DataType.FLOAT))
            return self.op("Cast", self.op("Floor", real), to=int(ir.DataType.INT64))
        if atom.kind is Kind.CHOICE:
            count, length, otherwise = atom.args
            return self.dim(otherwise + dims.minimum(count, 1) * (length - otherwise))
        if atom.kind is Kind.FLOORDIV:
            # Integer Div traps on zero, and rounds towards it.
            top, bottom = self.dim(atom.args[0]), self.dim(dims.maximum(atom.args[1], 1))
            if not atom.args[0].is_nonnegative:
                top = self.op("Sub", top, self.op("Mod", top, bottom))
            return self.op("Div", top, bottom)
        op_type = atom.kind.name.capitalize()
        if self.opset >= _FIRST_OPSET_OF_INTEGER_MIN:
            return self.op(op_type, *map(self.dim, atom.args))
        return self.reduce(f"Reduce{op_type}", self.vector(atom.args), [0], keepdims=True)

    def _symbol(self, symbol: Symbol) -> ir.Value:
        if symbol.anchor is None:
            raise ValueError("a loose size cannot be computed in the graph")
        if isinstance(symbol, Element):
            numbers = self.op("Cast", symbol.anchor, to=int(ir.DataType.INT64))
            return self.op("Gather", self.reshape(numbers, [-1]), self.constant([symbol.index]))
        if symbol.axis is None:
            return symbol.anchor
        key = ("shape", symbol.anchor)
        if key not in self._made:
            self._made[key] = self.op("Shape", symbol.anchor)
        return self.op("Gather", self._made[key], self.constant([symbol.axis]))

    def without_memory_pattern(self) -> ir.Value:
        """Keep the runtime from recording a memory pattern for this subgraph. Returns a zero.

        From its second run a graph allocates its pattern as one block beside the memory of the
        first, nearly doubling its peak, unless it captures something that is not a tensor.
        """
        assert self.parent is not None
        return self.op("SequenceLength", self.parent.empty_sequence())

    def unfoldable(self, integers: ir.Value) -> ir.Value:
        """The same int64 numbers, which the runtime no longer knows when it loads the model."""
        return self.op("Add", integers, self.op("SequenceLength", self.empty_sequence()))

    def is_less(self, size: Size, other: Size) -> ir.Value:
        """The condition of an If, which stays one even if a session option fixes the sizes.

        The runtime puts the branch of a constant condition in the If's place, at times wrongly.
        """
        return self.op("Less", self.unfoldable(self.dim(size)), self.dim(other))

    def empty_sequence(self) -> ir.Value:
        """A value that the runtime can neither fold nor give a shape."""
        if "sequence" not in self._made:
            self._made["sequence"] = self.op("SequenceEmpty", dtype=int(ir.DataType.INT64))
        return self._made["sequence"]
