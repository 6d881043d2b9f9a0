"""How a model's peak grows with each dynamic dimension, and how large an input fits a budget."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.interface import (
    Axis,
    Role,
    axis_sizes,
    dynamic_axes,
    holds_lengths,
    position_limit,
    with_sizes,
)
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.limits import RESOLUTION, SMALL_ELEMENTS
from onnx_memopt.target.estimate import Estimate, estimate_peak

_FAR_FACTOR, _FAR_SIZE = 16, 4096
_LARGEST_SIZE = 2**31
_PIXEL_STEP = 32


@dataclass(frozen=True)
class Dimension:
    """Axes of the inputs that change together."""

    label: str
    size: int
    role: Role
    axes: tuple[Axis, ...]
    limit: int | None
    """The most that the model's table of positions has room for."""
    totals: tuple[Axis, ...]
    """Axes whose length is this one's plus another's, as that of a mask over past and present."""


@dataclass(frozen=True)
class GrowthRate:
    dimension: str
    size: int
    degree: int
    """The activations grow as this power of the dimension."""
    doubled_peak_bytes: int


@dataclass(frozen=True)
class Fit:
    size: int | None
    """The largest that fits: 0 if none does, None if any does."""
    is_limit: bool = False
    """Whether it is the model's table of positions that stops it, and not the budget."""


def dimensions(model: ir.Model, sizes: Sizes) -> list[Dimension]:
    groups: dict[object, list[Axis]] = defaultdict(list)
    for axis in dynamic_axes(model):
        shape = sizes.shapes.get(axis.input_name, ())
        if axis.index < len(shape) and shape[axis.index]:
            # Exporters leave axes unnamed, or name each differently, that must stay equal.
            is_named = axis.label == axis.dim_name and axis.role is not Role.BATCH
            key = axis.label if is_named else (axis.role, axis.index, shape[axis.index])
            groups[key].append(axis)
    totals = tuple(axis for axes in groups.values() for axis in axes if axis.role is Role.TOTAL)
    if not any(axes[0].role is Role.PAST for axes in groups.values()):
        totals = ()
    positions = position_limit(model)
    return [
        Dimension(
            first.label,
            sizes.shapes[first.input_name][first.index],
            first.role,
            (first, *others),
            positions if first.role is Role.SEQUENCE else None,
            totals if first.role in (Role.PAST, Role.SEQUENCE) else (),
        )
        for first, *others in groups.values()
        if first not in totals
    ]


def resized(model: ir.Model, sizes: Sizes, dimension: Dimension, size: int) -> Sizes:
    """The same inputs with one dimension changed. Lengths and data-dependent sizes follow it."""

    def scaled(length: int) -> int:
        return -(-length * size // dimension.size)

    old = axis_sizes((*dimension.axes, *dimension.totals), sizes.shapes)
    new = {axis: scaled(old[axis]) for axis in dimension.axes}
    new |= {axis: old[axis] + size - dimension.size for axis in dimension.totals}
    shapes = with_sizes(sizes.shapes, new)

    is_length = dimension.role is not Role.BATCH
    lengths = {value.name for value in model.graph.inputs if is_length and holds_lengths(value)}
    values = {}
    for name, contents in sizes.values.items():
        if (count := math.prod(shapes[name])) <= max(len(contents), SMALL_ELEMENTS):
            rows = map(int, np.resize(contents, count))
            values[name] = tuple(map(scaled, rows) if name in lengths else rows)
    observed = {
        name: tuple(scaled(n) if is_length and n == max(shape) else n for n in shape)
        for name, shape in sizes.observed.items()
    }
    return Sizes(shapes, values, observed)


def growth(model: ir.Model, goal: Goal, dimension: Dimension) -> GrowthRate:
    """The degree of growth, read off far out, where the fastest-growing tensors dominate."""
    far = dimension.size * max(_FAR_FACTOR, _FAR_SIZE // dimension.size)
    near_bytes, far_bytes = (
        max(1, estimate.activation_bytes + estimate.scratch_bytes)
        for estimate in (_estimate_at(model, goal, dimension, size) for size in (far, 2 * far))
    )
    doubled = _estimate_at(model, goal, dimension, 2 * dimension.size)
    degree = max(0, round(math.log2(far_bytes / near_bytes)))
    return GrowthRate(dimension.label, dimension.size, degree, doubled.peak_bytes)


def largest_fit(model: ir.Model, goal: Goal, dimension: Dimension, budget_bytes: int) -> Fit:
    """The largest size of one dimension, to within 3%, while the others stay as they are."""
    step = math.gcd(dimension.size, _PIXEL_STEP) if dimension.role is Role.PIXELS else 1
    most = max(dimension.limit or _LARGEST_SIZE, dimension.size) // step

    def fits(count: int) -> bool:
        return _estimate_at(model, goal, dimension, count * step).peak_bytes <= budget_bytes

    fitting, too_large = 0, dimension.size // step
    while fits(too_large):
        if too_large == most:
            return Fit(most, is_limit=True) if dimension.limit else Fit(None)
        fitting, too_large = too_large, min(most, 4 * too_large)
    while too_large - fitting > max(1, fitting * RESOLUTION):
        trial = max(fitting + 1, math.isqrt(fitting * too_large) or too_large // 4)
        fitting, too_large = (trial, too_large) if fits(trial) else (fitting, trial)
    return Fit(fitting * step)


def _estimate_at(model: ir.Model, goal: Goal, dimension: Dimension, size: int) -> Estimate:
    return estimate_peak(model, replace(goal, sizes=resized(model, goal.sizes, dimension, size)))
