"""Deciding whether a Loop or Scan keeps the state of finished rows, and can then skip them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families import is_repeatable
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.passes.shrink_memory.loop_view import (
    LoopState,
    LoopView,
    StepOutput,
    last_step_readers,
    view_loop,
)
from onnx_memopt.passes.shrink_memory.masks import Mask, MaskReader, Settled
from onnx_memopt.passes.shrink_memory.routes import rows_at
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Recurrence, describe
from onnx_memopt.passes.shrink_memory.trace import Trace, trace_back


@dataclass(frozen=True)
class Rejoin:
    """A value that is computed for live rows, and completed with what finished rows have."""

    axis: int
    settled: Settled


@dataclass(frozen=True)
class Shrinking:
    site: Recurrence
    loop: LoopView
    masked: list[LoopState]
    rejoins: dict[ir.Value, Rejoin]
    """The next value of each masked state, and the masked values that outputs are made from."""
    masks: list[Mask]
    """A row is finished at a step if all of them say so."""
    outputs: list[StepOutput]
    last_step_readers: dict[ir.Value, LoopState]
    """Values that pick the last step of a stacked state, and so equal its final value."""
    rows: Dim
    trace: Trace
    guards: list[Guard]
    needs_all_rows: bool
    """Whether each step must hand on something for finished rows too."""

    @property
    def other_states(self) -> list[LoopState]:
        return [state for state in self.loop.states if state not in self.masked]

    @property
    def fits_a_scan(self) -> bool:
        """Whether all that the loop hands on are tensors of known rank, and no state grows."""
        shapes = self.site.shapes
        results = [*(s.next for s in self.loop.states), *(o.value for o in self.outputs)]
        if any(shapes.dims(value) is None or shapes.dtype(value) is None for value in results):
            return False
        return self.loop.scan_steps is not None or all(
            shapes.dims(state.next) == shapes.dims(state.initial) for state in self.other_states
        )


def plan_shrinking(site: Recurrence) -> Shrinking | None:
    """Decide how the loop skips finished rows; None if it masks no state. Changes nothing."""
    loop = view_loop(site)
    kept = _masked_states(_steady(site, loop.states), loop)
    if not kept or not any(map(is_used, site.node.outputs)):
        return None
    masked = list(kept)
    site = _steady(site, masked)
    if (odd := next((node for node in loop.body if not is_repeatable(node)), None)) is not None:
        raise DeclinedError(f"its body holds {describe(odd)}, which cannot be run on some rows")

    currents = {state.current for state in masked}
    bound = _downstream(site, loop, currents)
    dependent = _downstream(site, loop, currents, across_steps=True)
    rejoins = {state.next: rejoin for state, rejoin in kept.items()}
    if len(rejoins) < len(masked) or any(m.value in dependent for m in _masks(rejoins)):
        raise DeclinedError("which rows have finished depends on the state")
    if loop.condition in dependent:
        raise DeclinedError("its number of steps depends on the state")

    readers = last_step_readers(site, loop, masked)
    outputs = [output for output in loop.outputs if output not in readers]
    others = [state for state in loop.states if state not in kept]
    whole_roots = [*(output.value for output in outputs), *(state.next for state in others)]
    reader = MaskReader(
        site, loop.body, lambda v: v not in dependent, lambda v: v in currents or v not in bound
    )
    rejoins |= _rejoins_for(reader, loop, whole_roots, rejoins, bound - currents)
    masks = _masks(rejoins)
    trace = _trace(site, loop, rejoins, whole_roots, masks, bound)

    rows = site.dims(masked[0].initial)[kept[masked[0]].axis]
    guards = _guards(site, kept, rejoins, masks, rows)
    needs_all_rows = bool(outputs) or any(state.current in dependent for state in others)
    last_steps = {value: state for found in readers.values() for value, state in found.items()}
    guards += trace.guards
    plan = Shrinking(
        site, loop, masked, rejoins, masks, outputs, last_steps, rows, trace, guards, needs_all_rows
    )
    if loop.scan_steps is not None and not plan.fits_a_scan:
        raise DeclinedError("the shapes of its results are not known")
    return plan


def control_cone(
    site: Recurrence, loop: LoopView, masks: Iterable[Mask]
) -> tuple[list[ir.Node], list[LoopState], Collection[ir.Value]]:
    """The nodes, states and values that decide which rows run, and for how many steps."""
    roots = [*(mask.value for mask in masks), *filter(None, [loop.condition])]
    states: list[LoopState] = []
    while True:
        nodes, values = site.cone(loop.body, [*roots, *(state.next for state in states)])
        reached = [state for state in loop.states if state.current in values]
        if len(reached) == len(states):
            return nodes, states, values
        states = reached


def _steady(site: Recurrence, states: Iterable[LoopState]) -> Recurrence:
    return replace(site, steady_states={state.current: state.initial for state in states})


def _masks(rejoins: dict[ir.Value, Rejoin]) -> list[Mask]:
    return list(dict.fromkeys(m for rejoin in rejoins.values() for m in rejoin.settled.masks))


def _downstream(
    site: Recurrence, loop: LoopView, sources: Iterable[ir.Value], *, across_steps: bool = False
) -> set[ir.Value]:
    found = set(sources)
    while True:
        for node in loop.body:
            if not found.isdisjoint(site.needs(node)):
                found.update(node.outputs)
        carried = {state.current for state in loop.states if state.next in found} - found
        if not across_steps or not carried:
            return found
        found |= carried


def _masked_states(site: Recurrence, loop: LoopView) -> dict[LoopState, Rejoin]:
    kept: dict[LoopState, Rejoin] = {}
    stops_itself = False
    for state in loop.states:
        if _kept(site, loop, state, ()) is None:
            continue
        own = _downstream(site, loop, [state.current], across_steps=True)
        if (rejoin := _kept(site, loop, state, own)) is not None:
            kept[state] = rejoin
        stops_itself |= rejoin is None
    if stops_itself and not kept:
        raise DeclinedError("which rows have finished depends on the state")
    return kept


def _kept(
    site: Recurrence, loop: LoopView, state: LoopState, no_mask: Collection[ir.Value]
) -> Rejoin | None:
    """The masks under which the state's next value is its current one."""
    current, following = site.shapes.dims(state.current), site.shapes.dims(state.next)
    if current is None or following is None or len(current) != len(following):
        return None
    reader = MaskReader(site, loop.body, lambda v: v not in no_mask, lambda v: v is state.current)
    for axis in range(len(current)):
        for settled in reader.settle(state.next, axis):
            if settled.source is state.current and _can_all_hold(settled.masks):
                return Rejoin(axis, settled)
    return None


def _can_all_hold(masks: Collection[Mask]) -> bool:
    return len({mask.value for mask in masks}) == len({(m.value, m.finished) for m in masks})


def _rejoins_for(
    reader: MaskReader,
    loop: LoopView,
    roots: list[ir.Value],
    known: dict[ir.Value, Rejoin],
    computed: set[ir.Value],
) -> dict[ir.Value, Rejoin]:
    """Where the making of outputs, which is done for all rows, takes over from the live rows."""
    site, masks = reader.site, _masks(known)
    cell = {node for node in site.cone(loop.body, known)[0] if computed.issuperset(node.outputs)}
    found: dict[ir.Value, Rejoin] = {}
    wanted = set(roots)
    for node in reversed(loop.body):
        for value in (v for v in node.outputs if v in wanted and v in computed and v not in known):
            is_forced = any(v.producer() in cell and v not in known for v in site.needs(node))
            rejoin = _rejoin(reader, value, masks, may_add_masks=is_forced or node in cell)
            if rejoin is not None:
                found[value] = rejoin
            elif node in cell:
                raise DeclinedError(f"it hands on {value.name!r} for finished rows too")
            else:
                wanted.update(site.needs(node))
    return found


def _rejoin(
    reader: MaskReader, value: ir.Value, masks: list[Mask], *, may_add_masks: bool
) -> Rejoin | None:
    dims = reader.site.before(reader.site.shapes.dims(value)) or ()
    options = [
        Rejoin(axis, settled)
        for axis in range(len(dims))
        for settled in reader.settle(value, axis)
        if _can_all_hold([*masks, *settled.masks])
    ]
    same = [option for option in options if set(option.settled.masks) <= set(masks)]
    return next(iter(same or (options if may_add_masks else ())), None)


def _trace(
    site: Recurrence,
    loop: LoopView,
    rejoins: dict[ir.Value, Rejoin],
    whole_roots: list[ir.Value],
    masks: list[Mask],
    bound: set[ir.Value],
) -> Trace:
    sources = filter(None, (rejoin.settled.source for rejoin in rejoins.values()))
    around = site.cone(loop.body, [*whole_roots, *sources], given=rejoins)[1]
    control = [
        v
        for v in control_cone(site, loop, masks)[2]
        if v.graph is not loop.body or v in loop.aliases
    ]
    initials = [state.initial for state in loop.states]
    initials += [state.initial for state in loop.constants if is_used(state.final)]
    limits = filter(None, loop.node.inputs[:2] if loop.scan_steps is None else ())
    wholes = [*around, *control, *initials, *limits, *site.graph.outputs]
    parts = [(value, rows_at(rejoin.axis)) for value, rejoin in rejoins.items()]
    parts += [(value, ()) for value in wholes if value not in bound]
    nodes = [inner for n in site.graph for inner in (loop.body if n is loop.node else [n])]
    return trace_back(site, nodes, parts, bound, loop.aliases)


def _guards(
    site: Recurrence,
    kept: dict[LoopState, Rejoin],
    rejoins: dict[ir.Value, Rejoin],
    masks: list[Mask],
    rows: Dim,
) -> list[Guard]:
    """The sizes that must be equal at the first step. Every state then keeps its shape."""
    pairs = [(site.dims(value)[rejoin.axis], rows) for value, rejoin in rejoins.items()]
    for state in kept:
        pairs += zip(site.dims(state.next), site.dims(state.current), strict=True)
    for mask in masks:
        pairs += [(site.dims(mask.value)[mask.axis], rows), *mask.guards]
    guards = site.guards(pairs)
    if guards is None:
        raise DeclinedError("its states and masks are not known to have the same rows")
    return guards
