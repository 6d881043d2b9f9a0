"""Shape rules of If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_memopt.graph.lists import runs_to_its_limit, stacked_lists
from onnx_memopt.ops import contents
from onnx_memopt.ops.arithmetic import ARITHMETIC
from onnx_memopt.ops.dims import ONE, Dim, dim, minimum, symbol, unknown
from onnx_memopt.ops.facts import Dims, Fact, Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import is_loop
from onnx_memopt.ops.nodes import NotKnownError, attribute, operand, operator_name
from onnx_memopt.ops.record import Trait

Walk: TypeAlias = Callable[[ir.Graph, Sequence[Fact]], list[Fact]]
FIRST_OPSET_OF_PLAIN_SCAN = 9


def leaving(fact: Fact, body: ir.Graph) -> Fact:
    """The fact as the enclosing scope knows it, which cannot read the body's values."""

    def outside(size: Dim) -> Dim:
        is_local = any(s.anchor is not None and s.anchor.graph is body for s in size.symbols)
        return unknown(size.hint) if is_local else size

    dims = None if fact.dims is None else tuple(map(outside, fact.dims))
    return Fact(fact.dtype, dims, contents.loosened(fact.contents), fact.guessed)


def _either(likely: Fact, other: Fact) -> Fact:
    """The fact that holds for both branches, with the hints of the likely one."""
    dtype = likely.dtype or other.dtype
    if likely.dims is None:
        return Fact(dtype)
    if other.dims is None or len(likely.dims) != len(other.dims):
        return Fact(dtype, likely.dims, guessed=True)
    pairs = zip(likely.dims, other.dims, strict=True)
    dims = tuple(a if a == b else unknown(a.hint) for a, b in pairs)
    return Fact(dtype, dims, guessed=likely.guessed or other.guessed)


def _if(node: ir.Node, shapes: Shapes, walk: Walk) -> list[Fact]:
    bodies = [attribute(node, "then_branch"), attribute(node, "else_branch")]
    results = [[leaving(fact, body) for fact in walk(body, [])] for body in bodies]
    condition = (shapes.elements(node.inputs[0]) or (unknown(),))[0]
    if condition.hint == 0:
        results.reverse()
    if condition.value is not None:
        return results[0]
    return [_either(a, b) for a, b in zip(*results, strict=True)]


def _iterate(
    body: ir.Graph,
    shapes: Shapes,
    walk: Walk,
    before: list[Fact],
    start: list[Fact],
    after: list[Fact],
) -> tuple[list[Fact], list[Fact]]:
    """Widen the carried facts until a step keeps them. Returns them and the per-step results."""
    skipped = 1 if before else 0  # a Loop's body returns its condition first
    carried = [Fact(fact.dtype, fact.dims, guessed=fact.guessed) for fact in start]
    while True:
        results = walk(body, [*before, *carried, *after])[skipped:]
        entered = [shapes.fact(value) for value in body.inputs[len(before) :]]
        widened = [
            _widened(*facts) for facts in zip(carried, entered, results[: len(start)], strict=False)
        ]
        if all(new is old for new, old in zip(widened, carried, strict=True)):
            return carried, [leaving(fact, body) for fact in results[len(start) :]]
        carried = widened


def _widened(carried: Fact, entered: Fact, result: Fact) -> Fact:
    if carried.dims is None or entered.dims is None or carried.guessed:
        return carried
    if result.dims is None or result.guessed or len(result.dims) != len(carried.dims):
        return Fact(carried.dtype, carried.dims, guessed=True)
    dims = tuple(
        size if size.is_loose or going_in == coming_out else unknown(size.hint)
        for size, going_in, coming_out in zip(carried.dims, entered.dims, result.dims, strict=True)
    )
    return carried if dims == carried.dims else Fact(carried.dtype, dims)


def _stacked(fact: Fact, trips: Dim, axis: int = 0) -> Fact:
    if fact.dims is None:
        return Fact(fact.dtype)
    axis %= len(fact.dims) + 1
    return Fact(fact.dtype, (*fact.dims[:axis], trips, *fact.dims[axis:]), guessed=fact.guessed)


def _number(shapes: Shapes, value: ir.Value | None) -> Dim | None:
    """The one integer that a value holds, if it is proven and never negative."""
    elements = shapes.elements(value) or ()
    is_proven = len(elements) == 1 and not elements[0].is_loose and elements[0].is_nonnegative
    return elements[0] if is_proven else None


def _proven_trips(node: ir.Node, shapes: Shapes, walk: Walk) -> Dim | None:
    """The count of trips, where no condition but the first can end the loop before its limit."""
    body, limit = attribute(node, "body"), _number(shapes, operand(node, 0))
    is_entered = ONE if operand(node, 1) is None else _number(shapes, node.inputs[1])
    if limit is None or is_entered is None:
        return None
    states, formal = node.inputs[2:], body.inputs[2:]
    firsts = {i: n for i, value in enumerate(states) if (n := _number(shapes, value)) is not None}

    def step(trip: Dim, counters: dict[int, Dim]) -> list[Dim | None]:
        """The condition and the states after a trip, of which only these are known."""
        facts = [_holding(ir.DataType.INT64, trip, ()), _holding(ir.DataType.BOOL, ONE, ())]
        for index, fact in enumerate(map(shapes.fact, states)):
            is_known = index in counters and all(size == 1 for size in fact.dims or ())
            facts.append(
                _holding(fact.dtype, counters[index], fact.dims) if is_known else Fact(fact.dtype)
            )
        walk(body, facts)
        return [_number(shapes, value) for value in body.outputs]

    # Counters are the states that each trip raises by a constant.
    before = {index: symbol(first.hint, formal[index]) for index, first in firsts.items()}
    after = step(unknown(0), before)[1:]
    rises = {i: (size - before[i]).value for i in before if (size := after[i]) is not None}
    # Any trip but the last.
    trip = limit - 2 - symbol(0, body.inputs[0])
    counters = {i: firsts[i] + n * trip for i, n in rises.items() if n is not None and n >= 0}
    return limit * is_entered if step(trip, counters)[0] == 1 else None


def _holding(dtype: ir.DataType | None, number: Dim, dims: Dims | None) -> Fact:
    return Fact(dtype, dims, contents.array([number], [1] * len(dims or ())))


def _step(fact: Fact, result: ir.Value, trips: Dim) -> Fact:
    """The fact of a per-step output. With no trips, lengths that are not constants are 0."""
    if fact.dims is None or minimum(trips, 1) == 1:
        return fact
    is_ranked = result.shape is not None and len(result.shape) == len(fact.dims)

    def length(axis: int, size: Dim) -> Dim:
        declared = result.shape[axis] if result.shape is not None and is_ranked else None
        if isinstance(declared, int):
            return size if size == declared else unknown(size.hint)
        return size * minimum(trips, 1) if size.value is None else unknown(size.hint)

    dims = tuple(length(axis, size) for axis, size in enumerate(fact.dims))
    return Fact(fact.dtype, dims, guessed=fact.guessed)


def _loop(node: ir.Node, shapes: Shapes, walk: Walk) -> list[Fact]:
    body = attribute(node, "body")

    def scalar(index: int, dtype: ir.DataType, hint: int) -> Fact:
        declared = body.inputs[index].shape
        rank = 0 if declared is None else len(declared)
        ones = (ONE,) * rank
        return Fact(dtype, ones, contents.array([unknown(hint)], [1] * rank))

    before = [scalar(0, ir.DataType.INT64, 0), scalar(1, ir.DataType.BOOL, 1)]
    start = [shapes.fact(value) for value in node.inputs[2:]]
    has_stacks = len(node.outputs) > len(start)
    proven = _proven_trips(node, shapes, walk) if has_stacks else None
    carried, per_step = _iterate(body, shapes, walk, before, start, [])
    if proven is not None:
        stacks = zip(per_step, body.outputs[1 + len(start) :], strict=True)
        return [*carried, *(_stacked(_step(*stack, proven), proven) for stack in stacks)]
    limit = (shapes.elements(operand(node, 0)) or (unknown(),))[0].hint
    trips = unknown(limit if limit is not None and limit < 2**31 - 1 else None)
    # With no trips, the runtime makes up the other lengths of a per-step output.
    loose = [
        Fact(f.dtype, f.dims and tuple(unknown(size.hint) for size in f.dims), guessed=f.guessed)
        for f in per_step
    ]
    return [*carried, *(_stacked(fact, trips) for fact in loose)]


def stacked_list(node: ir.Node, shapes: Shapes) -> list[Fact] | None:
    """None unless the node stacks the steps of a Loop. It fails if there are none."""
    source = operand(node, 0)
    if source is None or (loop := source.producer()) is None or not is_loop(loop):
        return None
    step = next((each.step for each in stacked_lists(loop).values() if each.stack is node), None)
    if step is None:
        return None
    trips = _number(shapes, operand(loop, 0)) if runs_to_its_limit(loop, shapes) else None
    fact = leaving(shapes.fact(step), attribute(loop, "body"))
    return [_stacked(fact, unknown() if trips is None else trips, attribute(node, "axis"))]


def _first_rows(shapes: Shapes) -> Callable[[ir.Value | None], int | None]:
    """A function that gives the first entry of a table that is computed from the step numbers."""

    @functools.cache
    def first_row(value: ir.Value | None) -> int | None:
        elements, maker = shapes.elements(value) or (), value.producer() if value else None
        if len(elements) == 1:
            return elements[0].hint
        if maker is None or has_trait(maker, Trait.VIEW):
            return 0 if maker else None
        rule, rows = ARITHMETIC.get(operator_name(maker)), [*map(first_row, maker.inputs)]
        if rule is None or None in rows:
            return None
        return rule(shapes, *(dim(row or 0) for row in rows)).hint

    return first_row


def _scan(node: ir.Node, shapes: Shapes, walk: Walk) -> list[Fact]:
    if shapes.opset < FIRST_OPSET_OF_PLAIN_SCAN:
        raise NotKnownError("Scan with a batch axis")
    count = attribute(node, "num_scan_inputs")
    facts = [shapes.fact(value) for value in node.inputs]
    trips, steps = unknown(), []
    axes, first_row = attribute(node, "scan_input_axes", [0] * count), _first_rows(shapes)
    for value, fact, axis in zip(node.inputs[-count:], facts[-count:], axes, strict=True):
        if fact.dims is None:
            steps.append(Fact(fact.dtype))
            continue
        axis %= len(fact.dims)
        trips, dims = fact.dims[axis], (*fact.dims[:axis], *fact.dims[axis + 1 :])
        # A scanned index is sized as on the first step.
        is_index = fact.dtype == ir.DataType.INT64 and all(size == 1 for size in dims)
        first = (
            contents.array([unknown(first_row(value) or 0)], [1] * len(dims)) if is_index else None
        )
        steps.append(Fact(fact.dtype, dims, first, fact.guessed))
    carried, per_step = _iterate(attribute(node, "body"), shapes, walk, [], facts[:-count], steps)
    axes = attribute(node, "scan_output_axes", [0] * len(per_step))
    return [*carried, *(_stacked(f, trips, axis) for f, axis in zip(per_step, axes, strict=True))]


RULES: dict[str, Callable[[ir.Node, Shapes, Walk], list[Fact]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
