"""Other sizes at which a rewrite is checked, and smaller ones for when the target is too large."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.interface import Axis, Role, dynamic_axes
from onnx_memopt.analysis.sizes import Shape

Shapes = dict[str, Shape]
Rule = Callable[[Role, int], int]

_STRIDES = (32, 64)
"""Networks that scale down and up again take only multiples of their whole stride."""


def other_shapes(model: ir.Model, target: Mapping[str, Shape]) -> Iterator[tuple[str, Shapes]]:
    """Named groups of shapes; within a group, each is a fall-back for the one before."""
    axes = _free_axes(model, target)
    seen = [dict(target)]
    for group, rules in (
        ("ragged", _rules(0.8, None)),
        ("small", _rules(0.15, 3)),
        ("least", _least()),
    ):
        for rule in rules:
            if (shapes := _apply(rule, axes, target)) not in seen:
                seen.append(shapes)
                yield group, shapes


def smaller_shapes(model: ir.Model, shapes: Mapping[str, Shape]) -> Shapes | None:
    """About half the input: half the rows while there are several, then shorter axes."""
    axes = _free_axes(model, shapes)
    longer = {axis.index for axis in axes if axis.role is not Role.BATCH}
    factor = 0.5 ** (1 / max(1, len(longer)))

    def fewer_rows(role: Role, size: int) -> int:
        return -(-size // 2) if role is Role.BATCH else size

    def shorter(role: Role, size: int) -> int:
        stride = next(
            step
            for step in (448, 224, 64, 32, 1)
            if (size % step == 0 and size >= 4 * step) or step == 1
        )
        return min(size, max(1, int(size * factor) // stride * stride))

    candidates = (_apply(rule, axes, shapes) for rule in (fewer_rows, shorter))
    return next((found for found in candidates if found != dict(shapes)), None)


def plainer_shapes(model: ir.Model, target: Mapping[str, Shape]) -> Iterator[Shapes]:
    """Usual sizes to try when a model refuses the assumed ones although it declares them free."""
    axes = _free_axes(model, target)
    seen = [dict(target)]
    usual: list[dict[Role, int]] = [
        {},
        {Role.PIXELS: 224, Role.SEQUENCE: 128, Role.SAMPLES: 16_000},
        {Role.PIXELS: 512, Role.SEQUENCE: 77, Role.SAMPLES: 512},
        {Role.PIXELS: 256, Role.SEQUENCE: 32, Role.SAMPLES: 32, Role.CHANNELS: 1},
        {Role.PIXELS: 640, Role.SEQUENCE: 1, Role.SAMPLES: 3},
    ]
    for sizes in usual:
        for batch in ({}, {Role.BATCH: 1}):
            shapes = _apply((sizes | batch).get, axes, target)
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _free_axes(model: ir.Model, shapes: Mapping[str, Shape]) -> list[Axis]:
    return [
        axis
        for axis in dynamic_axes(model)
        if axis.index < len(shapes.get(axis.input_name, ())) and axis.role is not Role.CHANNELS
    ]


def _apply(rule: Rule, axes: list[Axis], shapes: Mapping[str, Shape]) -> Shapes:
    """Axes of equal size stay equal, and a total stays the sum of the past and the sequence."""
    old = {axis: shapes[axis.input_name][axis.index] for axis in axes}
    new = {axis: rule(axis.role, size) for axis, size in old.items()}
    change = {axis.role: new[axis] - old[axis] for axis in axes}
    changed = {name: list(shape) for name, shape in shapes.items()}
    for axis in axes:
        if axis.role is Role.TOTAL and change.keys() & {Role.PAST, Role.SEQUENCE}:
            new[axis] = max(1, old[axis] + change.get(Role.PAST, 0) + change.get(Role.SEQUENCE, 0))
        changed[axis.input_name][axis.index] = new[axis]
    return {name: tuple(shape) for name, shape in changed.items()}


def _prime_at_most(most: float) -> int:
    """No tile longer than one divides a prime, so the last tile is ragged."""
    for number in range(int(most), 1, -1):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            return number
    return 1


def _rules(share: float, rows: int | None) -> Iterator[Rule]:
    def rule(stride: int | None, *, keep_rows: bool = False) -> Rule:
        def resize(role: Role, size: int) -> int:
            if role is Role.BATCH:
                if keep_rows:
                    return size
                if rows is not None:
                    return rows if size != rows else rows - 1
                return _prime_at_most(size * share) if size > 3 else size
            if stride is None or size <= stride:
                return size
            return _prime_at_most(size * share / stride) * stride

        return resize

    yield from (rule(stride) for stride in (1, *_STRIDES, None))
    yield rule(1, keep_rows=True)


def _least() -> Iterator[Rule]:
    def rule(longest: int) -> Rule:
        return lambda role, size: min(size, 1 if role is Role.BATCH else longest)

    return map(rule, (1, 64, 1024))
