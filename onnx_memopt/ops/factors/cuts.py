"""Carrying a cut from one operand of a node to all the others."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, ZERO, Dim, product
from onnx_memopt.ops.factors import Factor, Guard
from onnx_memopt.ops.factors.records import Gap
from onnx_memopt.ops.factors.shifts import shift_factors
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.families import has_trait, record_of
from onnx_memopt.ops.nodes import NoRuleError, NotKnownError, attribute
from onnx_memopt.ops.record import Trait

SEED_STEP = 2**24 * 3**8 * 5**6 * 7**4 * 11**2 * 13**2 * 17 * 19 * 23
"""Strides divide a unit. It starts this large, and is scaled down once they are all known."""


@dataclass(frozen=True)
class Cut:
    """Where a tensor is cut into tiles. A tile drops whole *units* from both ends of the axis.

    The axis holds `runs` equal runs, as after a Reshape that merged the batch into it, and a unit
    is `step` elements of each.
    """

    axis: int
    step: Dim
    runs: Dim = ONE

    def matches(self, other: Cut | None) -> bool:
        """Whether the two are the same at the target size."""
        return (
            other is not None
            and self.axis == other.axis
            and (self.step.hint, self.runs.hint) == (other.step.hint, other.runs.hint)
        )


@dataclass(frozen=True)
class Placement:
    """The cut of each operand of one node, along one factor."""

    factor: Factor
    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | None, ...]

    @property
    def groups_in_a_unit(self) -> Dim | None:
        """None unless the factor has groups."""
        sizes, cut = self.factor.group_sizes, self.outputs[0]
        return cut.step // sizes[-1] if sizes and cut else None


def factors_of(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """The node's factors that are longer than one at the target size."""
    rule = record_of(node).factors
    try:
        found = [*shift_factors(node, shapes), *(rule(node, shapes) if rule else ())]
        return [factor for factor in found if isinstance(factor, Factor)]
    except (NotKnownError, NoRuleError):
        return []


def why_not_cut(node: ir.Node, shapes: Shapes, axis: int) -> str:
    """A short reason, for users, why an axis of the first output stays whole. Empty if none."""
    rule, name = record_of(node).factors, node.op_type
    if rule is None and not has_trait(node, Trait.REGROUPS):
        return f"{name} has no rule"
    try:
        if shapes.dims(node.outputs[0]) is None:
            with contextlib.suppress(NotKnownError, LookupError, ValueError):
                if rule is not None:
                    rule(node, shapes)  # a form without a rule may be why
            return f"{name} has a shape that only a run can tell"
        found = rule(node, shapes) if rule else ()
    except NoRuleError as form:
        return f"{name} {form} has no rule"
    except NotKnownError as what:
        return f"{name} needs its {what} to be known before a run"
    factors, sides = factors_of(node, shapes), [(axis, False)]
    if rule is None:  # a merged axis is cut in steps that only the other side tells
        sides += [(source, True) for source in range(len(shapes.dims(node.inputs[0]) or ()))]
    for start, is_input in sides:
        placed = place(node, shapes, factors, 0, Cut(start, ONE * SEED_STEP), is_input=is_input)
        if placed is not None and (cut := placed.outputs[0]) is not None and cut.axis == axis:
            return ""
    gaps = [gap for gap in found if isinstance(gap, Gap) and gap.axis == axis]
    return f"{name} {gaps[0].form} {gaps[0].reason}" if gaps else f"{name} needs this axis whole"


def place(
    node: ir.Node,
    shapes: Shapes,
    factors: Sequence[Factor],
    index: int,
    cut: Cut,
    *,
    is_input: bool,
) -> Placement | None:
    """Cut the node's other operands, given the cut of input or output number `index`."""
    factor = next(
        (f for f in factors if (f.inputs if is_input else f.outputs)[index] == cut.axis), None
    )
    if factor is None and has_trait(node, Trait.REGROUPS):
        return None if index else _place_regrouping(node, shapes, cut, is_input=is_input)
    if factor is None or (cut.runs != 1 and factor.needs_one_run):
        return None
    if factor.group_sizes:
        return _place_groups(factor, cut, index if is_input else len(factor.inputs) + index)
    step_in = step_out = cut.step
    if factor.window is not None:
        ratio = factor.window.ratio if is_input else 1 / factor.window.ratio
        if cut.step.value is None or (other := _scaled(cut.step, ratio)) is None:
            return None
        step_in, step_out = (cut.step, other) if is_input else (other, cut.step)
    return Placement(
        factor,
        tuple(None if axis is None else Cut(axis, step_in, cut.runs) for axis in factor.inputs),
        tuple(None if axis is None else Cut(axis, step_out, cut.runs) for axis in factor.outputs),
    )


def _place_groups(factor: Factor, cut: Cut, position: int) -> Placement | None:
    groups = _scaled(cut.step, Fraction(1, factor.group_sizes[position]))
    if groups is None:
        return None
    axes = zip(factor.inputs + factor.outputs, factor.group_sizes, strict=True)
    cuts = tuple(None if axis is None else Cut(axis, groups * size) for axis, size in axes)
    return Placement(factor, cuts[: len(factor.inputs)], cuts[len(factor.inputs) :])


def _scaled(step: Dim, ratio: Fraction) -> Dim | None:
    return (step * ratio.numerator).divided_exactly(ONE * ratio.denominator)


def _quotient(size: Dim, divisor: Dim, guards: list[Guard]) -> Dim | None:
    """`size / divisor`, with a guard if only the target size shows that nothing is left over."""
    if (exact := size.divided_exactly(divisor)) is not None:
        return exact
    if not size.hint or not divisor.hint or size.hint % divisor.hint:
        return None
    if size.hint == divisor.hint:
        guards.append((size, divisor))
        return ONE
    guards.append((size % divisor, ZERO))
    return size // divisor


def _regrouped(source: Dims, target: Dims, cut: Cut, guards: list[Guard]) -> Cut | None:
    """The same elements in memory, described by the axes of another shape."""
    rows = product(source[: cut.axis]) * cut.runs
    totals = itertools.accumulate((size.hint or 0 for size in target), lambda a, b: a * b)
    axis = next((i for i, total in enumerate(totals) if total > (rows.hint or math.inf)), None)
    if axis is None:
        return None
    runs = _quotient(rows, product(target[:axis]), guards)
    if runs is None or _quotient(target[axis], runs, guards) is None:
        return None
    inner, new_inner = product(source[cut.axis + 1 :]), product(target[axis + 1 :])
    step = (cut.step * inner).divided_exactly(new_inner)
    if step is None and (ratio := _quotient(inner, new_inner, guards)) is not None:
        step = cut.step * ratio
    return None if step is None else Cut(axis, step, runs)


def _place_regrouping(
    node: ir.Node, shapes: Shapes, cut: Cut, *, is_input: bool
) -> Placement | None:
    source, result = shapes.dims(node.inputs[0]), shapes.dims(node.outputs[0])
    if source is None or result is None:
        return None
    guards: list[Guard] = []
    other = _regrouped(*((source, result) if is_input else (result, source)), cut, guards)
    if other is None:
        return None
    before, after = (cut, other) if is_input else (other, cut)
    entry = None
    if node.op_type == "Reshape":
        target = shapes.elements(node.inputs[1])
        if target is None or any(size.is_loose for size in target):
            return None
        copies = [] if attribute(node, "allowzero") else [i for i, s in enumerate(target) if s == 0]
        if before.axis in copies or after.axis in copies:
            # A zero copies the tile's length, which is right only if the cut stays where it is.
            if not before.matches(after):
                return None
            # Steps are in units that are not scaled down yet, far beyond 64 bits.
            unit = math.gcd(*before.step.terms.values(), *after.step.terms.values())
            guards += [(before.step // unit, after.step // unit), (before.runs, after.runs)]
        elif target[after.axis] != -1:
            entry = (1, after.axis)
    rest = [None] * (len(node.inputs) - 1)
    factor = Factor((before.axis, *rest), (after.axis,), tuple(guards), length_entry=entry)
    return Placement(factor, (before, *rest), (after,))
