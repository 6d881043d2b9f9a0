"""What is known about each value, as the operator tables read it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, unrounded

Dims: TypeAlias = tuple[Dim, ...]
Contents: TypeAlias = npt.NDArray[Any]
"""The elements of a small tensor: a `Dim` for each integer, a `float` otherwise."""

MAX_CONTENTS = 64


@dataclass(frozen=True, slots=True)
class Fact:
    dtype: ir.DataType | None = None
    dims: Dims | None = None
    contents: Contents | None = None
    guessed: bool = False
    """The rank is only that of the target size, so the dims size things but prove nothing."""

    def numbers(self, *, at_target: bool) -> npt.NDArray[Any] | None:
        """The contents as an array: those at the target size, or those of every size."""
        if self.contents is None or self.dtype is None:
            return None
        items = [
            (item.hint if at_target else item.value) if isinstance(item, Dim) else item
            for item in self.contents.flat
        ]
        if None in items:
            return None
        return np.array(items).astype(self.dtype.numpy()).reshape(self.contents.shape)


NOTHING = Fact()


class Shapes:
    """Types, symbolic shapes and small contents of the values of every scope of one model."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.facts: dict[ir.Value, Fact] = {}
        self.unsized: list[ir.Value] = []
        """Values whose shapes only a run can tell."""
        self.fixed: set[ir.Value] = set()
        """Weights, and values that are computed from weights alone."""
        self._lengths: dict[Dim, None] = {}
        self._nbytes: dict[ir.Value | None, int | None] = {}
        self._concrete: dict[ir.Value, tuple[int, ...] | None] = {}

    def record(self, value: ir.Value, fact: Fact) -> None:
        self.facts[value] = fact
        hints = tuple(size.hint for size in fact.dims or () if size.hint is not None)
        is_sized = fact.dims is not None and len(hints) == len(fact.dims)
        is_sized = is_sized and min(hints, default=0) >= 0
        self._concrete[value], self._nbytes[value] = hints if is_sized else None, None
        if is_sized and fact.dtype and fact.dtype != ir.DataType.STRING:
            self._nbytes[value] = (math.prod(hints) * fact.dtype.bitwidth + 7) // 8
        self._lengths.update(dict.fromkeys(fact.dims or ()))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards which sizes were lengths: if a body does not run, they may be < 0."""
        count = len(self._lengths)
        try:
            yield
        finally:
            while len(self._lengths) > count:
                self._lengths.popitem()

    def fact(self, value: ir.Value | None) -> Fact:
        return NOTHING if value is None else self.facts.get(value, NOTHING)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        """The element type of a tensor; None for sequences, maps and unknown types."""
        return self.fact(value).dtype

    def dims(self, value: ir.Value | None) -> Dims | None:
        """The shape at every input size."""
        fact = self.fact(value)
        return None if fact.guessed else fact.dims

    def concrete(self, value: ir.Value | None) -> tuple[int, ...] | None:
        """The shape at the target size."""
        return None if value is None else self._concrete.get(value)

    def nbytes(self, value: ir.Value | None) -> int | None:
        """The bytes at the target size; None if unknown, as for strings."""
        return self._nbytes.get(value)

    def elements(self, value: ir.Value | None) -> Dims | None:
        """The flattened contents of a small tensor of integers, such as a shape."""
        contents = self.fact(value).contents
        if contents is None or not all(isinstance(item, Dim) for item in contents.flat):
            return None
        return tuple(contents.flat)

    def constant(self, value: ir.Value | None) -> npt.NDArray[Any] | None:
        """The contents of a small tensor that is the same on every run."""
        return self.fact(value).numbers(at_target=False)

    def taken(self, node: ir.Node) -> ir.Graph | None:
        """The branch that an If runs at the target size, if the sizes decide it."""
        condition = self.elements(node.inputs[0]) if node.op_type == "If" else None
        if not condition or condition[0].hint is None:
            return None
        return node.attributes["then_branch" if condition[0].hint else "else_branch"].as_graph()

    def is_nonnegative(self, size: Dim) -> bool:
        if size.is_nonnegative or size in self._lengths:
            return True
        return (exact := unrounded(size)) is not None and self.is_nonnegative(exact)
