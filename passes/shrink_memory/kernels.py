"""Deciding which nodes around LSTM, GRU and RNN kernels run on groups of rows."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.limits import RESOLUTION
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families.recurrent import LENGTHS_INPUT, OUTPUT_BATCH_AXES
from onnx_memopt.ops.nodes import attribute, is_used, operator_name
from onnx_memopt.passes.shrink_memory.routes import (
    recurrent_route,
    reordering,
    route_back,
    row_factor,
    rows_at,
)
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Recurrence
from onnx_memopt.passes.shrink_memory.trace import Trace, has_lengths, trace_back

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


@dataclass(frozen=True)
class _RowAxis:
    """Where a value that follows from the kernels has their rows."""

    axis: int
    tables: tuple[ir.Value | Dim, ...] = ()
    """The reorderings since the kernels, such as PyTorch's return to the caller's order."""


@dataclass(frozen=True)
class Grouping:
    """Kernels that share their lengths, and the nodes that join them."""

    site: Recurrence
    kernels: list[ir.Node]
    results: dict[ir.Value, int]
    """The values that the rest of the graph reads, with their row axes."""
    tables: tuple[ir.Value | Dim, ...]
    """From the results' row order back to the kernels'."""
    rows: Dim
    steps: dict[ir.Node, Dim]
    trace: Trace
    guards: list[Guard]
    """Sizes that the groups need to be equal, and the original does not."""
    operand_rows: list[Guard]
    """Sizes that the kernels themselves need to be equal."""


def plan_groups(site: Recurrence) -> Grouping:
    """Decide how to run the kernel at `site` by groups of rows. Changes nothing."""
    _check_kernel(site, site.node)
    members, found, outside = _followers(site)
    if not members:
        raise DeclinedError("nothing reads its results")
    members, results = _best_cut(site, members, found, outside)
    bound = {value for node in members for value in node.outputs}
    parts = [(value, rows_at(found[value].axis)) for value in results]
    wholes = [(value, ()) for value in site.graph.outputs]
    trace = trace_back(site, list(site.graph), [*parts, *wholes], bound)

    kernels = [node for node in members if has_lengths(node)]
    counts = [site.dims(value)[found[value].axis] for value in results]
    rows = site.before(counts[:1])
    guards = site.guards((count, counts[0]) for count in counts)
    if rows is None or guards is None:
        raise DeclinedError("its number of rows is not known before it runs")
    steps, operand_rows = {}, []
    for node in kernels:
        steps[node], kernel_guards = _check_kernel(site, node)
        operand_rows += kernel_guards
    axes = {value: found[value].axis for value in results}
    tables = found[results[0]].tables[::-1]
    guards = [
        guard for guard in guards + trace.guards if not {guard, guard[::-1]} & {*operand_rows}
    ]
    return Grouping(site, kernels, axes, tables, rows[0], steps, trace, guards, operand_rows)


def _check_kernel(site: Recurrence, node: ir.Node) -> tuple[Dim, list[Guard]]:
    """The kernel's number of steps, and the sizes that it needs to be equal."""
    if attribute(node, "layout"):
        raise DeclinedError("its batch axis comes first, which the runtime does not support")
    operands = zip(node.inputs, recurrent_route(node, rows_at(0)[0]).inputs, strict=True)
    counts = [site.dims(value)[selection[0].axis] for value, selection in operands if selection]
    steps = site.before(site.dims(node.inputs[0])[:1])
    guards = site.guards((count, counts[0]) for count in counts)
    if steps is None or guards is None:
        raise DeclinedError("its sizes are not known before it runs")
    return steps[0], guards


def lengths_source(node: ir.Node, *, may_sort: bool = False) -> ir.Value:
    """The kernel's lengths, from before any conversion and, if allowed, any sorting."""
    value = node.inputs[LENGTHS_INPUT]
    assert value is not None
    while (producer := value.producer()) is not None and value.index() == 0:
        name = operator_name(producer)
        is_conversion = name == "Cast" and attribute(producer, "to") in _INDEX_TYPES
        if not (is_conversion or name == "Identity" or (may_sort and name == "TopK")):
            break
        assert producer.inputs[0] is not None
        value = producer.inputs[0]
    return value


def _followers(site: Recurrence) -> tuple[list[ir.Node], dict[ir.Value, _RowAxis], set[ir.Value]]:
    """All nodes from the kernel on that keep its rows apart, and the values that others read."""
    members: list[ir.Node] = []
    found: dict[ir.Value, _RowAxis] = {}
    outside = set(site.graph.outputs)
    mixed: set[ir.Value] = set()
    for node in site.cone(site.graph, site.graph.outputs)[0]:
        if not members and node is not site.node:
            continue
        needs = site.needs(node)
        if joined := mixed.isdisjoint(needs) and _joined(site, node, found):
            members.append(node)
            found.update(joined)
        elif any(value in found or value in mixed for value in needs):
            mixed.update(node.outputs)
            outside.update(needs)
    return members, found, outside


def _joined(
    site: Recurrence, node: ir.Node, found: dict[ir.Value, _RowAxis]
) -> dict[ir.Value, _RowAxis]:
    """Where the node's outputs have the rows. Empty if the node cannot run on some rows alone."""
    given = {i: found[value] for i, value in enumerate(node.inputs) if value and value in found}
    if has_lengths(node):
        return _joined_kernel(site, node, given)
    if len({rows.tables for rows in given.values()}) != 1:
        return {}
    index, rows = next(iter(given.items()))
    order = reordering(site, node)
    if order is not None and order[0] == rows.axis and list(given) == [0]:
        is_sized = site.before(site.shapes.dims(node.outputs[0])) is not None
        return {node.outputs[0]: replace(rows, tables=(*rows.tables, order[1]))} if is_sized else {}
    factor = row_factor(site, node, index, rows.axis, is_input=True)
    if factor is None or factor.outputs[0] is None:
        return {}
    route = route_back(site, node, 0, rows_at(factor.outputs[0]), found)
    if route is None or any(route.inputs[i] != rows_at(r.axis) for i, r in given.items()):
        return {}
    outputs = zip(node.outputs, factor.outputs, strict=True)
    joined = {value: replace(rows, axis=axis) for value, axis in outputs if axis is not None}
    is_sized = all(site.shapes.nbytes(v) is not None and site.shapes.dims(v) for v in joined)
    return joined if is_sized else {}


def _joined_kernel(
    site: Recurrence, node: ir.Node, given: dict[int, _RowAxis]
) -> dict[ir.Value, _RowAxis]:
    wanted = recurrent_route(node, rows_at(0)[0]).inputs
    if lengths_source(node) is not lengths_source(site.node) or any(
        not wanted[index] or rows != _RowAxis(wanted[index][0].axis)
        for index, rows in given.items()
    ):
        return {}
    try:
        _check_kernel(site, node)
    except DeclinedError:
        return {}
    axes = zip(node.outputs, OUTPUT_BATCH_AXES, strict=False)
    return {value: _RowAxis(axis) for value, axis in axes if is_used(value)}


def _best_cut(
    site: Recurrence,
    members: list[ir.Node],
    found: dict[ir.Value, _RowAxis],
    outside: set[ir.Value],
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The leading members that hold the most kernels and hand on the fewest bytes, and those."""
    last_use: dict[ir.Value | None, float] = {
        value: position for position, node in enumerate(members) for value in node.inputs
    }
    last_use.update(dict.fromkeys(outside, math.inf))
    open_orders: Counter[object] = Counter()
    kernel_count = open_bytes = 0
    cuts = []
    for position, node in enumerate(members):
        kernel_count += has_lengths(node)
        opened = [(value, 1) for value in node.outputs if value in found and value in last_use]
        closed = [(v, -1) for v in set(node.inputs) if v and v in found and last_use[v] == position]
        for value, sign in opened + closed:
            open_bytes += sign * (site.shapes.nbytes(value) or 0)
            open_orders[found[value].tables] += sign
        if len(+open_orders) == 1:  # one rank table must serve all the results
            cuts.append((kernel_count, open_bytes, position))

    cuts = [cut for cut in cuts if cut[0] == cuts[-1][0]]
    steps, rows = (size.hint or 0 for size in site.dims(site.node.inputs[0])[:2])
    # Results that are negligible beside one kernel's per-step output need not shrink further.
    slack_bytes = RESOLUTION * steps * rows * hidden_size(site, site.node) * 4
    enough_bytes = min(cut[1] for cut in cuts) + slack_bytes
    end = next(position for _, size, position in cuts if size <= enough_bytes)
    made = [value for node in members[: end + 1] for value in node.outputs if value in found]
    return members[: end + 1], [value for value in made if last_use.get(value, -1) > end]


def hidden_size(site: Recurrence, node: ir.Node) -> int:
    return attribute(node, "hidden_size") or (site.shapes.concrete(node.inputs[2]) or (1,))[-1]
