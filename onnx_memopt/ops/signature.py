"""One einsum-like line that states both an operator's output shapes and its factors.

docs/python-api.md gives the notation.
"""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.dims import Dim, broadcast, dim
from onnx_memopt.ops.factors.records import Factor, parallel
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import NoRuleError, NotKnownError, attribute, operand
from onnx_memopt.ops.shaping import dims_of

Length: TypeAlias = Callable[[ir.Node, Shapes], Dim | int]
OutputType: TypeAlias = ir.DataType | int | Callable[[ir.Node, Shapes], ir.DataType | None]
"""A type, the index of the input that has it, or a rule."""
_Operands: TypeAlias = tuple[tuple[str, ...], ...]
_Axis: TypeAlias = tuple[str, int]
"""A token; for one that stands for several axes, with the place from their end."""

_TOKEN = re.compile(r"\.\.\.|[A-Za-z*_]|[0-9]+|\{\w+\}")
_ANY_CUT, _ANY_WHOLE, _UNNAMED = "...", "*", "_"
_GROUPS = (_ANY_CUT, _ANY_WHOLE)


def _operands(side: str) -> _Operands:
    if stray := _TOKEN.sub(" ", side).replace(",", " ").split():
        raise InputError(f"{stray[0]!r} is no axis")
    operands = tuple(tuple(_TOKEN.findall(text)) for text in side.split(","))
    for tokens in operands:
        if sum(token in _GROUPS for token in tokens) > 1:
            raise InputError(f"{''.join(tokens)!r} has more than one '...' or '*'")
        if twice := [token for token in tokens if _is_cut(token) and tokens.count(token) > 1]:
            raise InputError(f"{twice[0]!r} stands twice in one operand")
    return operands


def _is_cut(token: str) -> bool:
    return token == _ANY_CUT or (token.isalpha() and token.islower())


@functools.cache
def parse(line: str) -> tuple[_Operands, _Operands]:
    """The tokens of each input and of each output."""
    if line.count("->") != 1:
        raise InputError("it needs one '->' between the inputs and the outputs")
    inputs, outputs = map(_operands, line.split("->"))
    known = {token for tokens in inputs for token in tokens} - {_UNNAMED}
    for token in (token for tokens in outputs for token in tokens):
        if token not in known and not token.isdigit() and token[0] != "{":
            raise InputError(f"no input gives the length of the output's {token!r}")
    return inputs, outputs


def cuts_anything(outputs: _Operands) -> bool:
    return any(_is_cut(t) and all(t in tokens for tokens in outputs) for t in outputs[0])


def _spelled(tokens: Sequence[str], group_ranks: Mapping[str, int]) -> list[_Axis]:
    return [(t, place) for t in tokens for place in range(-group_ranks.get(t, 1), 0)]


@dataclass(frozen=True)
class Signature:
    line: str
    inputs: _Operands
    outputs: _Operands
    types: Sequence[OutputType]
    """Outputs beyond these have the type of the first input."""
    lengths: Mapping[str, Length]
    """What a `{name}` means, where it is no attribute."""

    def _axes(self, node: ir.Node, shapes: Shapes) -> tuple[list[list[_Axis]], list[list[_Axis]]]:
        if len(node.outputs) > len(self.outputs) or any(node.inputs[len(self.inputs) :]):
            raise NoRuleError(f"with more operands than in {self.line!r}")
        inputs, group_ranks = [], dict[str, int]()
        for index, tokens in enumerate(self.inputs):
            if operand(node, index) is None:
                inputs.append(list[_Axis]())
                continue
            rank, groups = len(dims_of(node, shapes, index)), {*tokens} & {*_GROUPS}
            spare = rank - len(tokens) + len(groups)
            if spare < 0 or (spare and not groups):
                raise NoRuleError(f"with {rank} axes in input {index}, unlike {self.line!r},")
            inputs.append(_spelled(tokens, dict.fromkeys(groups, spare)))
            if _ANY_CUT in groups:
                group_ranks[_ANY_CUT] = max(group_ranks.get(_ANY_CUT, 0), spare)
            elif groups:
                group_ranks.setdefault(_ANY_WHOLE, spare)
        return inputs, [_spelled(tokens, group_ranks) for tokens in self.outputs]

    def _length(self, node: ir.Node, shapes: Shapes, axis: _Axis, found: list[Dim]) -> Dim:
        token, name = axis[0], axis[0].strip("{}")
        if found:
            return broadcast(*found) if token == _ANY_CUT else found[0]
        if token.isdigit():
            return dim(int(token))
        stated = self.lengths[name](node, shapes) if name in self.lengths else attribute(node, name)
        if not isinstance(stated, int | Dim):
            raise NotKnownError(name)
        return dim(stated)

    def _type(self, node: ir.Node, shapes: Shapes, index: int) -> ir.DataType | None:
        stated = self.types[index] if index < len(self.types) else 0
        if isinstance(stated, ir.DataType):
            return stated
        if isinstance(stated, int):
            return shapes.dtype(operand(node, stated))
        return stated(node, shapes)

    def shape(self, node: ir.Node, shapes: Shapes) -> list[Fact]:
        try:
            inputs, outputs = self._axes(node, shapes)
        except NoRuleError as form:
            raise NotKnownError("form") from form
        sizes: dict[_Axis, list[Dim]] = {}
        for value, axes in zip(node.inputs, inputs, strict=False):
            for axis, size in zip(axes, shapes.fact(value).dims or (), strict=True):
                sizes.setdefault(axis, []).append(size)
        return [
            Fact(
                self._type(node, shapes, index),
                tuple(self._length(node, shapes, axis, sizes.get(axis, [])) for axis in axes),
            )
            for index, axes in enumerate(outputs[: len(node.outputs)])
        ]

    def factors(self, node: ir.Node, shapes: Shapes) -> list[Factor]:
        inputs, outputs = (
            [[axis if _is_cut(axis[0]) else None for axis in axes] for axes in side]
            for side in self._axes(node, shapes)
        )

        def has_equal_lengths(factor: Factor) -> bool:
            """Only `...` broadcasts. A letter that is short somewhere is not one axis."""
            label = outputs[0][factor.outputs[0] or 0]
            holders = zip(inputs, factor.inputs, strict=False)
            is_equal = all(axis is not None for term, axis in holders if label in term)
            return is_equal or (label is not None and label[0] == _ANY_CUT)

        return list(filter(has_equal_lengths, parallel(node, shapes, inputs, outputs)))


def letters(rank: int, *whole: int) -> str:
    """An operand of this rank, with the axes that are needed whole in upper case."""
    upper = {axis % rank for axis in whole}
    names = enumerate(string.ascii_lowercase[:rank])
    return "".join(name.upper() if axis in upper else name for axis, name in names)


def signature(
    line: str | Callable[[ir.Node, Shapes], str], *types: OutputType, **lengths: Length
) -> dict[str, Any]:
    """The fields of a record that a line states. A function picks the line for each node."""

    def of(node: ir.Node, shapes: Shapes) -> Signature:
        text = line if isinstance(line, str) else line(node, shapes)
        return Signature(text, *parse(text), types, lengths)

    return {
        "shape": lambda node, shapes: of(node, shapes).shape(node, shapes),
        "factors": lambda node, shapes: of(node, shapes).factors(node, shapes),
    }
