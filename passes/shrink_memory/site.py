"""The place of one recurrence in its graph, and which sizes are known before it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads, reads_bytes, subgraphs
from onnx_memopt.ops import dims
from onnx_memopt.ops.dims import Atom, Dim, Kind, Symbol
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.facts import Dims, Shapes

_CALLS: dict[Kind, Callable[..., Dim]] = {
    Kind.FLOORDIV: Dim.__floordiv__,
    Kind.MIN: dims.minimum,
    Kind.MAX: dims.maximum,
    Kind.BROADCAST: dims.broadcast,
    Kind.CHOICE: dims.choice,
    Kind.FLOAT32: dims.as_float32,
}


class DeclinedError(Exception):
    """The recurrence stays as it is. The message tells the user why."""


def describe(node: ir.Node) -> str:
    """The node as the user's model names it."""
    name = node.name or next((value.name for value in node.outputs if value.name), "")
    return f"{node.op_type} {name!r}"


@dataclass
class Recurrence:
    """A recurrence, with the facts of its model."""

    node: ir.Node
    graph: ir.Graph
    shapes: Shapes
    steady_states: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """The initial value of each body input that a guard holds to its initial shape."""

    @functools.cached_property
    def _not_before(self) -> set[ir.Node | ir.Graph]:
        nodes = list(self.graph)
        return {*nodes[nodes.index(self.node) :], *subgraphs(self.node)}

    def dims(self, value: ir.Value | None) -> Dims:
        found = self.shapes.dims(value)
        if found is None:
            raise DeclinedError(f"the shape of {value and value.name!r} is not known")
        return found

    def before(self, sizes: Iterable[Dim] | None) -> Dims | None:
        """The same sizes in terms of what exists before the recurrence, if they all can be."""
        found = [self._size_before(size) for size in sizes or ()]
        known = tuple(size for size in found if size is not None)
        return known if sizes is not None and len(known) == len(found) else None

    def guards(self, pairs: Iterable[Guard]) -> list[Guard] | None:
        """The comparisons left for run time. None if one fails already, or cannot be made."""
        guards = []
        for pair in pairs:
            if pair[0] == pair[1]:
                continue
            sides = self.before(pair)
            if sides is None or sides[0].hint != sides[1].hint:
                return None
            if sides[0] != sides[1]:
                guards.append((sides[0], sides[1]))
        return guards

    def stated(self, node: ir.Node) -> Dims | None:
        """What a Shape or Size node gives, if that can be had without its input."""
        return None if reads_bytes(node) else self.before(self.shapes.elements(node.outputs[0]))

    def needs(self, node: ir.Node) -> list[ir.Value]:
        """The values that must exist for the node's results to be made."""
        stated = self.stated(node)
        if stated is None:
            return reads(node)
        return [symbol.anchor for size in stated for symbol in size.symbols if symbol.anchor]

    def cone(
        self, graph: ir.Graph, roots: Iterable[ir.Value], given: Collection[ir.Value] = ()
    ) -> tuple[list[ir.Node], dict[ir.Value, None]]:
        """The graph's nodes that make `roots` from `given`, and all the values on the way."""
        values, nodes = dict.fromkeys(roots), []
        for node in reversed(graph):
            if any(value in values and value not in given for value in node.outputs):
                nodes.append(node)
                values.update(dict.fromkeys(self.needs(node)))
        return nodes[::-1], values

    def _size_before(self, size: Dim) -> Dim | None:
        total = dims.ZERO
        for monomial, scale in size.terms.items():
            atoms = [self._atom_before(atom) for atom in monomial]
            known = [atom for atom in atoms if atom is not None]
            if len(known) < len(atoms):
                return None
            total += dims.product(known) * scale
        return None if total.is_loose else total

    def _atom_before(self, atom: Atom) -> Dim | None:
        if not isinstance(atom, Symbol):
            arguments = self.before(atom.args)
            return None if arguments is None else _CALLS[atom.kind](*arguments)
        anchor = atom.anchor
        if anchor in self.steady_states and anchor is not None and atom.axis is not None:
            initial = self.shapes.dims(self.steady_states[anchor])
            return None if initial is None else initial[atom.axis]
        if anchor is None or not self._not_before.isdisjoint((anchor.graph, anchor.producer())):
            return None
        return Dim({(atom,): 1})
