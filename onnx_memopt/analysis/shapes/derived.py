"""Integers that follow from sizes by arithmetic that no rule follows, as through floats.

They need no formula. The graph computes them from sizes alone, so a loop can read them before it
starts, and the lengths that they state are as good as any.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.ops import contents
from onnx_memopt.ops.dims import END_OF_AXIS, Dim, element, nearly
from onnx_memopt.ops.facts import MAX_CONTENTS, Fact, Shapes
from onnx_memopt.ops.families import has_trait, record_of
from onnx_memopt.ops.kinds import keeps_sign, may_overflow
from onnx_memopt.ops.record import Trait

_MOST_NODES = 64


class _Sample(NamedTuple):
    numbers: npt.NDArray[Any]
    """At the target size."""
    is_nonnegative: bool
    """At every size."""


def anchor_elements(value: ir.Value, shapes: Shapes, opsets: Mapping[str, int]) -> None:
    """Give the integers that have no formula symbols that read them from `value`."""
    fact = shapes.fact(value)
    if fact.dtype not in (ir.DataType.INT64, ir.DataType.INT32) or not _is_small(fact):
        return
    if _is_proven(fact) or (sample := _Sampler(shapes, opsets).sample(value)) is None:
        return
    known = [None] * sample.numbers.size if fact.contents is None else fact.contents.flat

    def read(index: int, number: int, item: Dim | None) -> Dim:
        size = element(number, value, index, is_nonnegative=sample.is_nonnegative)
        return size if item is None else nearly(item, size)

    items = (
        read(index, int(number), item) if item is None or item.is_loose else item
        for index, (number, item) in enumerate(zip(sample.numbers.flat, known, strict=True))
    )
    anchored = contents.array(items, sample.numbers.shape)
    shapes.record(value, dataclasses.replace(fact, contents=anchored))


def _is_small(fact: Fact) -> bool:
    if fact.dims is None or fact.guessed or any(size.value is None for size in fact.dims):
        return False
    return math.prod(size.value or 0 for size in fact.dims) <= MAX_CONTENTS


def _is_proven(fact: Fact) -> bool:
    return fact.contents is not None and not any(
        isinstance(item, Dim) and item.is_loose for item in fact.contents.flat
    )


class _Sampler:
    def __init__(self, shapes: Shapes, opsets: Mapping[str, int]) -> None:
        self._shapes, self._opsets = shapes, opsets
        self._found: dict[ir.Value, _Sample | None] = {}

    def sample(self, value: ir.Value) -> _Sample | None:
        """The value's numbers at the target size, if they follow from sizes and constants."""
        if value not in self._found and len(self._found) < _MOST_NODES:
            self._found[value] = None
            self._found[value] = self._new(value)
        return self._found.get(value)

    def _new(self, value: ir.Value) -> _Sample | None:
        fact, node = self._shapes.fact(value), value.producer()
        if not _is_small(fact):
            return None
        numbers = fact.numbers(at_target=True)
        if numbers is not None and fact.contents is not None and _is_proven(fact):
            signs = (
                self._shapes.is_nonnegative(item) if isinstance(item, Dim) else item >= 0
                for item in fact.contents.flat
            )
            return _Sample(numbers, all(signs))
        if node is None or not _is_arithmetic(node):
            return None
        inputs = {}
        for source in filter(None, node.inputs):
            if (found := self.sample(source)) is None:
                return None
            inputs[source] = found
        numbers = self._evaluated(node, inputs, value) if numbers is None else numbers
        if numbers is None or numbers.shape != self._shapes.concrete(value):
            return None
        is_huge = any((each.numbers >= END_OF_AXIS).any() for each in inputs.values())
        is_unsigned = keeps_sign(node) and not (is_huge and may_overflow(node))
        is_nonnegative = is_unsigned and all(each.is_nonnegative for each in inputs.values())
        return _Sample(numbers, is_nonnegative or fact.dtype == ir.DataType.BOOL)

    def _evaluated(
        self, node: ir.Node, inputs: Mapping[ir.Value, _Sample], value: ir.Value
    ) -> npt.NDArray[Any] | None:
        # Imported late: it is large, and most graphs never get here.
        from onnx.reference import ReferenceEvaluator

        feed = {source.name or "": sample.numbers for source, sample in inputs.items()}
        try:
            evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(self._opsets))
            with np.errstate(all="ignore"):
                (result,) = evaluator.run([value.name], feed)
        except (RuntimeError, AssertionError):  # how it refuses an operator or a form
            return None
        return np.asarray(result)


def _is_arithmetic(node: ir.Node) -> bool:
    is_followed = record_of(node).contents is not None and reads_bytes(node)
    return node.domain == "" and (is_followed or has_trait(node, Trait.CHEAP))
