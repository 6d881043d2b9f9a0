"""Following selections back through a graph, to find what can be computed in parts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads
from onnx_memopt.ops.cost import node_matrices
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.families.recurrent import LENGTHS_INPUT
from onnx_memopt.ops.kinds import is_cheap_copy
from onnx_memopt.ops.nodes import operand
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.shrink_memory.routes import (
    Indices,
    Pick,
    Route,
    Selection,
    recurrent_route,
    route_back,
    with_step,
)
from onnx_memopt.passes.shrink_memory.site import DeclinedError, Recurrence, describe

Part: TypeAlias = tuple[ir.Value, Selection]
Aliases: TypeAlias = Mapping[ir.Value, tuple[ir.Value, Pick | None]]
"""Body inputs that stand for an outer value, or for one step of it."""

FEWEST_ROWS_OF_A_PRODUCT = 16
"""With fewer, small products lose time: a row takes 1.8, 1.4 and 1.1 times as long in a product of
4, 8 and 16 rows as in one of 1,024."""


def has_lengths(node: ir.Node) -> bool:
    return has_trait(node, Trait.RECURRENT) and operand(node, LENGTHS_INPUT) is not None


@dataclass
class Trace:
    """The nodes that run on selections, and what they read."""

    routes: list[Route] = field(default_factory=list)
    """Producers first."""
    leaves: list[Part] = field(default_factory=list)
    """Selections that are taken from a whole value."""
    guards: list[Guard] = field(default_factory=list)
    kept: set[ir.Node] = field(default_factory=set)
    """Nodes whose whole results are still needed."""


def trace_back(
    site: Recurrence,
    nodes: Sequence[ir.Node],
    parts: Iterable[Part],
    bound: Collection[ir.Value],
    aliases: Aliases | None = None,
) -> Trace:
    """Decide how to make `parts` from the sorted `nodes`. `bound` values exist only in parts."""
    tracer = _Tracer(site, bound, aliases or {})
    for value, selection in parts:
        tracer.want(value, selection)
    for node in reversed(nodes):
        tracer.visit(node)
    tracer.trace.routes.reverse()
    tracer.trace.leaves += [(v, s) for v, wanted in tracer.wanted.items() for s in wanted if s]
    return tracer.trace


class _Tracer:
    def __init__(self, site: Recurrence, bound: Collection[ir.Value], aliases: Aliases) -> None:
        self.site, self.bound, self.aliases = site, bound, aliases
        self.wanted: dict[ir.Value, dict[Selection, None]] = {}
        self.trace = Trace()

    def want(self, value: ir.Value, selection: Selection) -> None:
        value, step = self.aliases.get(value, (value, None))
        if step is not None and selection:
            selection = with_step(selection, step)
        self.wanted.setdefault(value, {})[selection] = None

    def visit(self, node: ir.Node) -> None:
        wanted = [
            (index, selection)
            for index, value in enumerate(node.outputs)
            for selection in self.wanted.pop(value, ())
        ]
        parts = [(index, selection) for index, selection in wanted if selection]
        is_bound = any(value in self.bound for value in node.outputs)
        is_kept = len(parts) < len(wanted) and not is_bound
        routes = self._routes(node, parts) if parts else []
        if is_bound and routes is None:
            raise DeclinedError(f"its rows are not known to stay apart in {describe(node)}")
        if routes is None or not (is_bound or self._pays(routes, is_kept=is_kept)):
            self.trace.leaves += [(node.outputs[index], selection) for index, selection in parts]
            routes, is_kept = [], True
        for route in routes:
            self._follow(route)
        if is_kept:
            self.trace.kept.add(node)
            for value in self.site.needs(node):
                self.want(value, ())

    def _follow(self, route: Route) -> None:
        self.trace.routes.append(route)
        self.trace.guards += route.guards
        for index, (value, selection) in enumerate(
            zip(route.node.inputs, route.inputs, strict=True)
        ):
            if value is None or index in route.targets:
                continue
            if value in self.bound and not selection:
                raise DeclinedError(f"{describe(route.node)} reads finished rows too")
            self.want(value, selection)

    def _routes(self, node: ir.Node, parts: list[tuple[int, Selection]]) -> list[Route] | None:
        if has_lengths(node) and has_lengths(self.site.node):
            is_member = any(value in self.bound for value in node.outputs)
            return [recurrent_route(node, parts[0][1][0])] if is_member else None
        # A prefix of the steps can be taken afterwards, from rows that were made at full length.
        at_full_length = [
            (index, tuple(pick for pick in selection if pick.base is not Indices.PREFIX))
            for index, selection in parts
        ]
        attempts = [parts, at_full_length]
        if any(part in parts for part in at_full_length):
            attempts = [at_full_length]
        for attempt in attempts:
            found = [route_back(self.site, node, *part, self.bound) for part in attempt if part[1]]
            routes = [route for route in found if route is not None]
            if len(routes) == len(attempt):
                return list(dict.fromkeys(routes))
        return None

    def _pays(self, routes: list[Route], *, is_kept: bool) -> bool:
        """Whether a node that could stay whole is better made in parts."""
        return all(
            self._pays_outside(route, is_kept=is_kept)
            if route.node.graph is self.site.graph
            else not is_kept and not self._copies_every_step(route)
            for route in routes
        )

    def _pays_outside(self, route: Route, *, is_kept: bool) -> bool:
        is_copy = is_cheap_copy(route.node) or has_trait(route.node, Trait.VIEW)
        value, selection = next(
            p for p in zip(route.node.outputs, route.outputs, strict=True) if p[1]
        )
        shape = self.site.shapes.concrete(value) or ()
        picked = math.prod(shape[pick.axis] for pick in selection) if shape else 1
        if math.prod(shape) <= picked or (is_kept and not is_copy):
            return False
        if has_trait(self.site.node, Trait.RECURRENT):
            return True
        # In a loop, anything that is the same at each step would be repeated at each step.
        rows = math.prod(shape[pick.axis] for pick in selection if not pick.is_step)
        is_product = bool(node_matrices(route.node))
        has_step = any(pick.is_step for pick in selection)
        return has_step and (not is_product or rows >= FEWEST_ROWS_OF_A_PRODUCT)

    def _copies_every_step(self, route: Route) -> bool:
        """Whether rows would be taken from all the steps, only for the node to choose one."""
        node, source = route.node, route.inputs[0] if route.inputs else ()
        if (
            not has_trait(node, Trait.READS_IN_PART)
            or not source
            or any(pick.is_step for pick in source)
        ):
            return False
        return any(self.site.shapes.constant(value) is None for value in reads(node)[1:])
