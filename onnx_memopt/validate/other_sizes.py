"""Other sizes at which a rewrite is checked, and smaller ones for when the target is too large."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.interface import Axis, Role, Shape, axis_sizes, dynamic_axes, with_sizes

InputShapes = dict[str, Shape]
Rule = Callable[[Axis, int], int]
"""The new size of an axis, from its old one."""

_STRIDES = (32, 64)
"""Networks that scale down and up again take only multiples of their whole stride."""
_MOST_SUMS = 8
_MOST_TRIED_IN_A_GROUP = 24
_SHORT_AXIS, _SHORT_AUDIO = 61, 4001
_GROWN = {0: 7, 1: 5}
_RAGGED_SHARE, _SMALL_SHARE = 0.8, 0.15
"""Of each axis, where runs are cheap."""
_RAGGED_VOLUME, _SMALL_VOLUME = 0.25, 0.02
"""Of all axes together, where they are not. A quarter of eight tiles is still several."""


def other_shapes(
    model: ir.Model, target: Mapping[str, Shape], *, is_costly: bool = False
) -> Iterator[tuple[str, InputShapes]]:
    """Named groups of shapes; within a group, each is a fall-back for the one before."""
    axes = _free_axes(model)
    sizes = axis_sizes(axes, target)
    ragged, small = _RAGGED_SHARE, _SMALL_SHARE
    if is_costly:
        long = [axis for axis, size in sizes.items() if size > 3]
        ragged = _RAGGED_VOLUME ** (1 / _rank(long))
        small = min(small, _SMALL_VOLUME ** (1 / _rank(a for a in long if a.role != Role.BATCH)))

    def with_sums(rules: Iterable[Rule]) -> Iterator[InputShapes]:
        for rule in rules:
            yield (shapes := _apply(rule, axes, target))
            yield from itertools.islice(_sums_restored(sizes, shapes), _MOST_SUMS)

    seen = [dict(target)]
    for group, candidates in (
        ("ragged", with_sums(_rules(ragged, None))),
        ("small", with_sums(_rules(small, 3))),
        ("grown", with_sums(_grown(sizes))),
        ("unequal", (_apply(rule, axes, target) for rule in _unequal(sizes))),
        ("least", with_sums(_least())),
    ):
        fresh = (shapes for shapes in candidates if shapes not in seen)
        for shapes in itertools.islice(fresh, _MOST_TRIED_IN_A_GROUP):
            seen.append(shapes)
            yield group, shapes


def smaller_shapes(model: ir.Model, shapes: Mapping[str, Shape]) -> InputShapes | None:
    """About half the input: half the rows while there are several, then shorter axes."""
    axes = list(axis_sizes(_free_axes(model), shapes))
    factor = 0.5 ** (1 / _rank(axis for axis in axes if axis.role is not Role.BATCH))

    def fewer_rows(axis: Axis, size: int) -> int:
        return -(-size // 2) if axis.role is Role.BATCH else size

    def shorter(axis: Axis, size: int) -> int:
        stride = next(
            step
            for step in (448, 224, 64, 32, 1)
            if (size % step == 0 and size >= 4 * step) or step == 1
        )
        return min(size, max(1, int(size * factor) // stride * stride))

    candidates = (_apply(rule, axes, shapes) for rule in (fewer_rows, shorter))
    return next((found for found in candidates if found != dict(shapes)), None)


def plainer_shapes(model: ir.Model, target: Mapping[str, Shape]) -> Iterator[InputShapes]:
    """Usual sizes to try when a model refuses the assumed ones although it declares them free."""
    axes = _free_axes(model)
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
            shapes = _apply(_by_role(sizes | batch), axes, target)
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _rank(axes: Iterable[Axis]) -> int:
    """The most of these axes that one input has, or 1. The work grows with their product."""
    return max(Counter(axis.input_name for axis in axes).values(), default=1)


def _by_role(sizes: Mapping[Role, int]) -> Rule:
    return lambda axis, size: sizes.get(axis.role, size)


def _free_axes(model: ir.Model) -> list[Axis]:
    return [axis for axis in dynamic_axes(model) if axis.role is not Role.CHANNELS]


def _apply(rule: Rule, axes: list[Axis], shapes: Mapping[str, Shape]) -> InputShapes:
    """`shapes` resized by `rule`. A total stays the sum of the past and the sequence."""
    old = axis_sizes(axes, shapes)
    new = {axis: rule(axis, size) for axis, size in old.items()}
    change = {axis.role: new[axis] - old[axis] for axis in old}
    for axis in old:
        if axis.role is Role.TOTAL and change.keys() & {Role.PAST, Role.SEQUENCE}:
            new[axis] = max(1, old[axis] + change.get(Role.PAST, 0) + change.get(Role.SEQUENCE, 0))
    return with_sizes(shapes, new)


def _sums_restored(old: Mapping[Axis, int], shapes: InputShapes) -> Iterator[InputShapes]:
    """Guesses, whatever the names say, that an axis is the sum of two others, or of one and 1."""
    new = axis_sizes(old, shapes)
    terms = sorted({(1, 1, False), *((old[a], new[a], a.role is Role.BATCH) for a in old)})
    guesses: dict[tuple[Axis, int], tuple[int, bool, bool]] = {}
    for total, (a, b) in itertools.product(old, itertools.combinations_with_replacement(terms, 2)):
        if old[total] == a[0] + b[0]:
            size, batches = a[1] + b[1], a[2] + b[2] + (total.role is Role.BATCH)
            doubt = batches, "mask" not in total.input_name.lower(), a == b
            if size != new[total]:
                guesses[total, size] = min(doubt, guesses.get((total, size), doubt))
    for total, size in sorted(guesses, key=guesses.__getitem__):
        namesakes = [axis for axis in old if axis.label == total.label]
        yield with_sizes(shapes, {total: size})
        if len(namesakes) > 1:
            yield with_sizes(shapes, dict.fromkeys(namesakes, size))


def _prime_at_most(most: float) -> int:
    """The largest prime up to `most`, or 1. No tile divides it, so the last tile is ragged."""
    for number in range(int(most), 1, -1):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            return number
    return 1


def _rules(share: float, rows: int | None) -> Iterator[Rule]:
    def rule(stride: int | None, *, keep_rows: bool = False) -> Rule:
        def resize(axis: Axis, size: int) -> int:
            if axis.role is Role.BATCH:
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
        return lambda axis, size: min(size, 1 if axis.role is Role.BATCH else longest)

    return map(rule, (1, 64, 1024))


def _short(axis: Axis, size: int, stride: int) -> int:
    """A size at which a trial costs next to nothing."""
    if axis.role is Role.BATCH:
        return min(size, 2)
    longest = min(size / 3, _SHORT_AUDIO if axis.role is Role.SAMPLES else _SHORT_AXIS)
    return min(size, max(2, _prime_at_most(longest / stride) * stride))


def _grown(sizes: Mapping[Axis, int]) -> Iterator[Rule]:
    """Rules that grow axes of 0 or 1, which hide faults. A lone batch of 1 is left to others."""

    def rule(growing: set[int], stride: int, *, rows_too: bool) -> Rule:
        def resize(axis: Axis, size: int) -> int:
            if size in growing and axis.role is not Role.BATCH:
                return _GROWN[size]
            return 2 if size in growing and rows_too else _short(axis, size, stride)

        return resize

    hiding = {size for axis, size in sizes.items() if size <= (axis.role is not Role.BATCH)}
    for stride, growing in itertools.product((1, 64), ({0, 1}, {0}, {1})):
        if growing & hiding:
            yield from (rule(growing, stride, rows_too=rows_too) for rows_too in (True, False))


def _unequal(sizes: Mapping[Axis, int]) -> Iterator[Rule]:
    """Rules that make equal axes unequal: all of them, by name, by place, or one name."""

    def rule(steps: Mapping[Axis, int], stride: int) -> Rule:
        return lambda axis, size: (
            _short(axis, size, stride) + steps[axis] * (1 if axis.role is Role.BATCH else stride)
        )

    def has_label(label: str) -> Callable[[Axis], Hashable]:
        return lambda axis: axis.label == label

    partings: list[Callable[[Axis], Hashable]] = [
        lambda axis: axis,
        lambda axis: axis.role is Role.BATCH or axis,
        lambda axis: axis.label,
        lambda axis: axis.role is Role.BATCH or axis.index,
        *map(has_label, dict.fromkeys(axis.label for axis in sizes)),
    ]
    for part_of in partings:
        parts_by_size: dict[tuple[int, bool], dict[Hashable, int]] = {}
        steps = {}
        for axis, size in sizes.items():
            parts = parts_by_size.setdefault((size, axis.role is Role.BATCH), {})
            steps[axis] = parts.setdefault(part_of(axis), len(parts) % 3)
        if any(steps.values()):
            longest = max(sizes[axis] for axis in steps if steps[axis])
            yield from (rule(steps, s) for s in (1, 8, 64) if s == 1 or 2 * s <= longest)
