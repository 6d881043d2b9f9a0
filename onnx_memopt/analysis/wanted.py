"""The outputs, and the parts of them, that a user wants."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.analysis.sizes import format_shape, listed
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes

Pick: TypeAlias = int | slice
"""What is kept of one axis, as NumPy reads it."""

WHOLE = slice(None)
_NUMBER = r" *(-?[0-9]{1,18})? *"
_PICK = re.compile(rf"{_NUMBER}(:{_NUMBER}(?::{_NUMBER})?)?")


@dataclass(frozen=True)
class Wanted:
    """The outputs to slice or drop. It is false if every output is wanted whole."""

    picks: Mapping[str, tuple[Pick, ...]] = field(default_factory=dict)
    """For each sliced output, one for each of its axes."""
    dropped: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.picks or self.dropped)

    def of(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The wanted parts of a run's outputs. Raises `IndexError` if one is not there."""
        return {
            name: content[*self.picks[name], ...] if name in self.picks else content
            for name, content in outputs.items()
            if name not in self.dropped
        }


def read_wanted(
    model: ir.Model, sizes: Sizes, slices: str | Iterable[str], dropped: str | Iterable[str]
) -> Wanted:
    """The checked request, from slices such as `logits[:, -1:]` and patterns to drop."""
    slices, dropped = ([each] if isinstance(each, str) else [*each] for each in (slices, dropped))
    for pattern in dropped:
        if not matching_outputs(model, pattern):
            _find_output(model, pattern)
    dropped = [name for pattern in dropped for name in matching_outputs(model, pattern)]
    if dropped and all(value.name in dropped for value in model.graph.outputs):
        raise InputError("every output is dropped, and a model needs at least one")
    picks: dict[str, tuple[Pick, ...]] = {}
    for text in slices:
        name, stated = _parse(text)
        value, shapes = _find_output(model, name), infer_shapes(model, sizes)
        if name in picks or name in dropped:
            raise InputError(f"output {name!r} is sliced twice, or both sliced and dropped")
        dims, dtype = shapes.fact(value).dims, shapes.dtype(value)
        if dtype is None or dtype.numpy().isbuiltin == 2:
            raise InputError(f"cannot take {text}: the output is not a tensor of a usual type")
        if dims is None and value.shape is None:
            raise InputError(f"cannot take {text}: the output's rank is not known")
        lengths: list[int | None] = [size.hint for size in dims or ()]
        lengths = lengths or [None] * len(value.shape or ())
        picks[name] = _for_each_axis(text, stated, lengths)
    return Wanted(picks, frozenset(dropped))


def matching_outputs(model: ir.Model, pattern: str) -> list[str]:
    """The output of that name, or else those that match it as a shell's pattern."""
    names = [value.name or "" for value in model.graph.outputs]
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]


def sliced_name(text: str) -> str:
    return _parse(text)[0]


def _find_output(model: ir.Model, name: str) -> ir.Value:
    for value in model.graph.outputs:
        if value.name == name:
            return value
    names = listed([repr(value.name) for value in model.graph.outputs])
    raise InputError(f"the model has no output {name!r}; its outputs are: {names}")


def _parse(text: str) -> tuple[str, list[Pick | None]]:
    """The output's name and the pick for each axis; None stands for an ellipsis."""
    refusal = InputError(
        f"{text!r} is not a slice of an output: write it as in NumPy, such as 'logits[:, -1:]', "
        "with whole numbers and steps from 1 up"
    )
    if not (whole := re.fullmatch(r" *(.+?) *\[([^\[\]]+)\] *", text)):
        raise refusal
    picks: list[Pick | None] = []
    for part in whole[2].split(","):
        if part.strip() == "..." and None not in picks:
            picks.append(None)
        elif (found := _PICK.fullmatch(part)) and part.strip() and int(found[4] or 1) > 0:
            start, stop, step = (None if n is None else int(n) for n in found.group(1, 3, 4))
            picks.append(slice(start or None, stop, step) if found[2] else int(found[1]))
        else:
            raise refusal
    return whole[1], picks


def _for_each_axis(
    text: str, stated: list[Pick | None], lengths: list[int | None]
) -> tuple[Pick, ...]:
    given = [pick for pick in stated if pick is not None]
    shape = f"the output is {format_shape(lengths)} at these sizes"
    if len(given) > len(lengths):
        raise InputError(f"{text} has too many axes: {shape}")
    gap = stated.index(None) if None in stated else len(given)
    picks = (*given[:gap], *[WHOLE] * (len(lengths) - len(given)), *given[gap:])
    for axis, (pick, length) in enumerate(zip(picks, lengths, strict=True)):
        if length and not range(length)[as_slice(pick)]:
            raise InputError(f"{text} keeps nothing of axis {axis}: {shape}")
    return picks


def as_slice(pick: Pick) -> slice:
    """The same elements, with the axis kept."""
    return pick if isinstance(pick, slice) else slice(pick or None, pick + 1 or None)
