"""Rewriting a masked loop so that it computes only the rows that are live."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import declare_shape, replace_node, weight_of
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.passes.shrink_memory.guarded import GuardedRewrite
from onnx_memopt.passes.shrink_memory.live_rows import LiveRows, count_live_rows
from onnx_memopt.passes.shrink_memory.masked import Shrinking
from onnx_memopt.passes.shrink_memory.routes import rows_at
from onnx_memopt.passes.shrink_memory.steps import (
    ActiveRows,
    loop_inputs,
    run_cell,
    state_input,
    step_replica,
)
from onnx_memopt.units import PAGE_BYTES

_INT64 = ir.DataType.INT64


def apply_shrinking(model: ir.Model, plan: Shrinking, fewest_rows: int) -> None:
    """Replace the loop by one that skips finished rows, for batches above `fewest_rows`."""
    loop = plan.loop
    _hoist_weights(model, plan)
    _read_final_states(model, plan)
    finals = [state.final for state in (*loop.states, *loop.constants) if is_used(state.final)]
    results = [*finals, *(output.stacked for output in plan.outputs)]
    rewrite = GuardedRewrite(model, plan.site, plan.trace, results)
    rewrite.require_above(plan.rows, fewest_rows)
    rewrite.require_equal(plan.guards)
    if plan.needs_all_rows:
        _require_a_step(rewrite, plan)

    live = count_live_rows(rewrite.shrunk, plan)
    made = (_by_steps if plan.needs_all_rows else _by_phases)(rewrite.shrunk, plan, live)
    originals = [*(state.final for state in loop.states), *(o.stacked for o in plan.outputs)]
    outputs = dict(zip(originals, made, strict=True))
    outputs.update((state.final, state.initial) for state in loop.constants)
    rewrite.install([outputs[value] for value in results])


def _hoist_weights(model: ir.Model, plan: Shrinking) -> None:
    """Move the body's weights out, so that the new bodies and the fallback share them."""
    body, graph, names = plan.loop.body, plan.site.graph, Builder(model)
    for value in [*body.initializers.values(), *(v for node in body for v in node.outputs)]:
        tensor, node = weight_of(value), value.producer()
        if tensor is None or tensor.nbytes < PAGE_BYTES:
            continue
        if value.is_graph_output() or value.is_graph_input():
            continue
        if node is None:
            del body.initializers[value.name or ""]
            value.name = names.name(value.name)
            graph.register_initializer(value)
        else:
            body.remove(node)
            value.name, node.name = names.name(value.name), names.name(node.name)
            graph.insert_before(plan.loop.node, node)


def _read_final_states(model: ir.Model, plan: Shrinking) -> None:
    for value, state in plan.last_step_readers.items():
        picker, builder = value.producer(), Builder(model)
        assert picker is not None
        replace_node(picker, builder, builder.op("Identity", state.final))


def _require_a_step(rewrite: GuardedRewrite, plan: Shrinking) -> None:
    """Fall back if there is no step: the runtime then makes up the shapes of stacked outputs."""
    loop, builder = plan.loop, rewrite.outer
    if loop.scan_steps is not None:
        rewrite.require_above(loop.scan_steps, 0)
        return
    limit, going = loop.node.inputs[:2]
    if limit is not None:
        rewrite.require(builder.op("Greater", limit, builder.constant(0)))
    if going is not None:
        rewrite.require(going)


def _by_phases(builder: Builder, plan: Shrinking, live: LiveRows) -> list[ir.Value]:
    """A Loop over the runs of steps that have the same live rows, around a Loop over each run."""
    # One more entry than steps, so that even a loop of no steps has a phase.
    idle = builder.op("Concat", live.idle, builder.constant([0]), axis=0)
    earlier, later = builder.slice(live.idle, 0, 0, -1), builder.slice(live.idle, 0, 1, live.steps)
    differs = builder.op("Not", builder.op("Equal", earlier, later))
    changes = builder.reshape(builder.op("NonZero", differs), [-1])
    changes = builder.op("Add", changes, builder.constant(1))
    starts = builder.op("Concat", builder.constant([0]), changes, axis=0)
    ends = builder.op("Concat", changes, builder.dim(live.steps), axis=0)
    tables = {
        "start": starts,
        "length": builder.op("Sub", ends, starts),
        "idle": builder.op("Gather", idle, starts),
    }
    repeat = _Repeat(builder, plan, tables)
    phase, states = repeat.builder, plan.loop.states
    rows = ActiveRows.leading(
        phase, live.order, plan.rows, phase.reshape(repeat.entries["idle"], [1])
    )
    axes = {state: plan.rejoins[state.next].axis for state in plan.masked}
    initials = [
        rows.take(value, axes[state]) if state in axes else value
        for state, value in zip(states, repeat.states, strict=True)
    ]
    body = _live_body(phase.nested(), plan, rows, repeat.entries["start"])
    limits = [repeat.entries["length"], phase.constant(True, bool)]
    finals = phase.ops("Loop", [*limits, *initials], len(states), body=body)
    following = [
        rows.put(whole, final, axes[state], len(plan.site.dims(state.next)))
        if state in axes
        else final
        for state, whole, final in zip(states, repeat.states, finals, strict=True)
    ]
    return repeat.finish(following)


def _live_body(builder: Builder, plan: Shrinking, rows: ActiveRows, start: ir.Value) -> ir.Graph:
    """A step that carries only the live rows."""
    trip, going = loop_inputs(builder)
    builder.without_memory_pattern()
    currents = {state: state_input(builder, plan, state) for state in plan.loop.states}
    wholes = {state: currents[state] for state in plan.other_states}
    replica = step_replica(builder, plan, builder.op("Add", start, trip), wholes, rows)
    selections = {state: rows_at(plan.rejoins[state.next].axis) for state in plan.masked}
    for state, selection in selections.items():
        replica.made[state.current, selection] = currents[state]
    run_cell(replica, plan)
    following = [replica.part(state.next, selections.get(state, ())) for state in currents]
    return builder.graph([trip, going, *currents.values()], [going, *following])


def _by_steps(builder: Builder, plan: Shrinking, live: LiveRows) -> list[ir.Value]:
    """One loop whose every step takes the live rows, computes them and puts them back."""
    repeat = _Repeat(builder, plan, {"step": builder.range(0, live.steps), "idle": live.idle})
    inner, loop, site = repeat.builder, plan.loop, plan.site
    rows = ActiveRows.leading(
        inner, live.order, plan.rows, inner.reshape(repeat.entries["idle"], [1])
    )
    currents = dict(zip(loop.states, repeat.states, strict=True))
    replica = step_replica(inner, plan, repeat.entries["step"], currents, rows)
    run_cell(replica, plan)
    for value, rejoin in plan.rejoins.items():
        source, dims = rejoin.settled.source, site.before(site.dims(value)) or ()
        finished = (
            inner.op("Cast", inner.constant(0), to=site.shapes.dtype(value))
            if source is None
            else replica.whole(source)
        )
        if site.before(site.shapes.dims(source)) != dims and not any(
            (state.current, state.next) == (source, value) for state in plan.masked
        ):
            finished = inner.op("Expand", finished, inner.vector(dims))
        part = replica.part(value, rows_at(rejoin.axis))
        replica.made[value, ()] = rows.put(finished, part, rejoin.axis, len(site.dims(value)))
    roots = [*(state.next for state in loop.states), *(output.value for output in plan.outputs)]
    replica.copy_whole(site.cone(loop.body, roots, given=plan.rejoins)[0])
    return repeat.finish([replica.whole(value) for value in roots])


class _Repeat:
    """A loop over the entries of equally long vectors that carries the original's states.

    It is a Scan where that can be, because a Scan does not hold its per-step outputs twice.
    """

    def __init__(self, outer: Builder, plan: Shrinking, tables: dict[str, ir.Value]) -> None:
        self._outer, self._plan, self._tables = outer, plan, tables
        self.builder = builder = outer.nested()
        builder.without_memory_pattern()
        self.states = [state_input(builder, plan, state) for state in plan.loop.states]
        if plan.fits_a_scan:
            self.entries = {name: builder.input(name, _INT64, []) for name in tables}
            self._inputs = [*self.states, *self.entries.values()]
        else:
            trip, going = loop_inputs(builder)
            self.entries = {name: builder.op("Gather", tables[name], trip) for name in tables}
            self._inputs = [trip, going, *self.states]

    def finish(self, results: list[ir.Value]) -> list[ir.Value]:
        """Close the body on the next states and per-step outputs. Returns the node's outputs."""
        outer, plan, tables = self._outer, self._plan, list(self._tables.values())
        initials = [state.initial for state in plan.loop.states]
        if not plan.fits_a_scan:
            body = self.builder.graph(self._inputs, [self._inputs[1], *results])
            limits = [outer.scalar(outer.length(tables[0], 0)), outer.constant(True, bool)]
            return list(outer.ops("Loop", [*limits, *initials], len(results), body=body))
        body = self.builder.graph(self._inputs, results)
        originals = [*(s.next for s in plan.loop.states), *(o.value for o in plan.outputs)]
        for original, result in zip(originals, body.outputs, strict=True):
            unsized = [None] * len(plan.site.dims(original))  # Scan needs the rank
            declare_shape(result, plan.site.shapes.dtype(original), unsized)
        layout = {
            "scan_output_axes": [output.axis for output in plan.outputs],
            "scan_output_directions": [int(output.is_reversed) for output in plan.outputs],
        }
        stated = {name: numbers for name, numbers in layout.items() if any(numbers)}
        inputs = [*initials, *tables]
        scan = outer.ops(
            "Scan", inputs, len(results), body=body, num_scan_inputs=len(tables), **stated
        )
        return list(scan)
