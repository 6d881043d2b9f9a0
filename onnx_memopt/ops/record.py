"""All that is known about one operator, and the table that a family of them fills."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import onnx
import onnx_ir as ir

from onnx_memopt.ops.factors.records import Factor, Gap
from onnx_memopt.ops.facts import Fact, Shapes

Reuse = Literal["view", "overwrite"]
ShapeRule: TypeAlias = Callable[[ir.Node, Shapes], list[Fact]]
InputRule: TypeAlias = Callable[[ir.Node, Shapes, int], bool]

DEVICES = frozenset({"cpu", "cuda"})
CONTRIB = "com.microsoft"
BLOCKED_LAYOUT = "com.microsoft.nchwc"


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each output element is a function of the input elements that broadcast to it."""
    VIEW = enum.auto()
    REGROUPS = enum.auto()
    """A view that merges or splits axes. What that does to a cut depends on the cut."""
    CHEAP = enum.auto()
    """It costs about as much as a copy, so a loop may make its result again for each tile."""
    RECURRENT = enum.auto()
    RANDOM = enum.auto()
    READS_IN_PART = enum.auto()
    """It reads only as much of its first input as it returns."""
    WRITES_IN_PART = enum.auto()
    """It copies its first input, and works only on the elements that the others address."""
    OVERWRITES = enum.auto()
    """The runtime's own CPU planner runs its in-place pair."""
    WRONG_IF_OVERWRITING = enum.auto()
    """That planner runs it in place once it knows the shapes, and its kernel is wrong then."""
    HALF_KERNEL = enum.auto()
    """The CPU has a float16 kernel for it, and runs other operators in float32."""
    DROPPED_IF_IDLE = enum.auto()
    """The runtime removes the node where it changes nothing."""
    PASSES_QUANTISATION = enum.auto()
    """The runtime repeats after it the quantisation that its input had."""
    COPIES_LENGTHS = enum.auto()
    """It broadcasts nothing into its outputs, so the lengths that a library copies are proven."""


class WorkKind(enum.Enum):
    """Kernels of one kind take about equally long for an operation, and for a byte."""

    VIEW = "view"
    COPY = "copy"
    SHUFFLE = "shuffle"
    """Moves elements one at a time."""
    ARITHMETIC = "arithmetic"
    SELECTION = "selection"
    TRANSCENDENTAL = "transcendental"
    SOFTMAX = "softmax"
    NORMALISATION = "normalisation"
    REDUCTION = "reduction"
    POOL = "pool"
    RESIZE = "resize"
    PRODUCT = "product"
    INTEGER_PRODUCT = "integer product"
    CONVOLUTION = "convolution"


@dataclass(frozen=True)
class InplacePair:
    """An output that may take an input's memory: as the same bytes, or by writing over them."""

    input: int
    output: int
    kind: Reuse
    devices: frozenset[str] = DEVICES


@dataclass(frozen=True)
class KernelCall:
    """A node at concrete sizes. An optional input or output that is left out has shape None."""

    node: ir.Node
    input_shapes: tuple[tuple[int, ...] | None, ...]
    output_shapes: tuple[tuple[int, ...] | None, ...]
    itemsize: int
    """Bytes in an element of the first input; for Where, of the values."""
    opset: int

    def shape(self, index: int = 0) -> tuple[int, ...]:
        """The shape of an input; that of a scalar if it is left out."""
        return (self.input_shapes[index] if index < len(self.input_shapes) else None) or ()

    def nbytes(self, index: int = 0) -> int:
        """The bytes of an input, at `itemsize` for each element."""
        return math.prod(self.shape(index)) * self.itemsize

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.output_shapes[0] or ()


@dataclass(frozen=True)
class Scratch:
    size: Callable[[KernelCall], int]
    until: str | Callable[[ir.Node], str | None] | None = None
    is_in_arena: bool = True
    """Otherwise the kernel takes it from the heap, where the runtime's statistics miss it."""
    size_on_cuda: Callable[[KernelCall], int] | None = None
    """If that kernel differs."""


@functools.cache
def _is_standard(domain: str, op_type: str) -> bool:
    return domain in ("", "ai.onnx.ml") and onnx.defs.has(op_type, domain)


def is_discrete(node: ir.Node, shapes: Shapes, index: int) -> bool:
    """Whether an input is anything but floats."""
    dtype = shapes.dtype(node.inputs[index])
    return dtype is None or not dtype.is_floating_point()


def on_inputs(*indices: int) -> InputRule:
    return lambda node, shapes, index: index in indices


@dataclass(frozen=True)
class Operator:
    """What is known about one operator. The defaults are safe for an unknown one."""

    shape: ShapeRule | None = None
    """Without one, onnx-shape-inference is asked."""
    rank_inputs: tuple[int, ...] | None = None
    """The inputs whose ranks settle the output's, if not all of them."""
    contents: Callable[[ir.Node, Shapes, list[int]], Any] | None = None
    """The elements of a small output of the given shape, or a list of them for several."""
    factors: Callable[[ir.Node, Shapes], Sequence[Factor | Gap]] | None = None
    may_fail: InputRule = is_discrete
    """Whether some values of this input make the kernel fail, hang or read out of bounds."""
    pairs: tuple[InplacePair, ...] = ()
    scratch: Mapping[str, Scratch] = field(default_factory=dict)
    work: WorkKind = WorkKind.ARITHMETIC
    flops: Callable[[ir.Node, Shapes], float] | None = None
    """Without one, an operation for each element of the result."""
    matrices: tuple[int, ...] = ()
    """The inputs that a call reads whole, however few rows it has."""
    is_pure: Callable[[ir.Node], bool] = lambda node: _is_standard(node.domain, node.op_type)
    traits: Trait = Trait.NONE


UNKNOWN = Operator()


class Table(dict[str, Operator]):
    """Records by the names that `nodes.operator_name` gives."""

    def add(self, names: str, traits: Trait = Trait.NONE, /, **fields: Any) -> None:
        """State more about each of these operators. By default they are pure and cannot fail.

        A function as `scratch` gives the bytes of one request, and `cuda_scratch` those on CUDA.
        """
        if callable(size := fields.get("scratch")):
            on_cuda = fields.pop("cuda_scratch", None)
            fields["scratch"] = {"scratch": Scratch(size, size_on_cuda=on_cuda)}
        for name in names.split():
            known = self.get(name) or Operator(is_pure=lambda _: True, may_fail=on_inputs())
            self[name] = dataclasses.replace(known, traits=known.traits | traits, **fields)


def contrib(names: str) -> str:
    return "".join(f" {CONTRIB}.{name}" for name in names.split())


def in_place(
    *inputs: int, kind: Reuse = "overwrite", only: str | None = None
) -> tuple[InplacePair, ...]:
    """The first output may take the memory of these inputs, on every device or `only` one."""
    return tuple(InplacePair(i, 0, kind, frozenset([only]) if only else DEVICES) for i in inputs)
