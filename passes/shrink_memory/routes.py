"""How a few rows or steps of a node's result are made from rows and steps of its inputs."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import onnx_ir as ir

from onnx_memopt.ops.dims import END_OF_AXIS, ONE, Dim
from onnx_memopt.ops.factors import Factor, Guard
from onnx_memopt.ops.factors.cuts import Cut, factors_of, place
from onnx_memopt.ops.facts import Dims
from onnx_memopt.ops.families.recurrent import INPUT_BATCH_AXES, OUTPUT_BATCH_AXES
from onnx_memopt.ops.families.slicing import slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, operand, operator_name
from onnx_memopt.passes.shrink_memory.site import Recurrence


class Indices(enum.Enum):
    """Vectors of indices that a rewritten recurrence works out at run time."""

    ROWS = "the rows at hand"
    PREFIX = "the steps up to the end of the longest of those rows"
    STEP = "the current step alone"


@dataclass(frozen=True)
class Pick:
    """Some positions along one axis."""

    axis: int
    base: Indices | ir.Value
    """The indices; a value is one index that the loop's body computes."""
    tables: tuple[ir.Value | Dim, ...] = ()
    """They are then looked up in each of these in turn. A length stands for its reversed range."""

    @property
    def is_step(self) -> bool:
        return self.base not in (Indices.ROWS, Indices.PREFIX)


Selection: TypeAlias = tuple[Pick, ...]
"""Picks on different axes, in the order in which they are taken. None at all is the whole."""


@dataclass(frozen=True)
class Route:
    """One node, applied to selections."""

    node: ir.Node
    inputs: tuple[Selection, ...]
    outputs: tuple[Selection, ...]
    guards: tuple[Guard, ...] = field(default=(), compare=False)
    targets: Mapping[int, tuple[Dim | Pick, ...]] = field(default_factory=dict, compare=False)
    """The shape inputs that state a picked length, by position among the inputs."""
    only_selects: bool = False
    """The selection of input 0 is the result already, so the node need not run."""
    dropped_axis: int | None = None
    """The axis of one step, which that result does not have."""


def rows_at(axis: int) -> Selection:
    return (Pick(axis, Indices.ROWS),)


def with_step(selection: Selection, step: Pick) -> Selection:
    """A selection of one step's slice, as a selection of the tensor that holds all the steps."""
    return (step, *(replace(p, axis=p.axis + (p.axis >= step.axis)) for p in selection))


def row_factor(
    site: Recurrence, node: ir.Node, index: int, axis: int, *, is_input: bool
) -> Factor | None:
    """The factor through that axis, if each position along it is computed from its like alone."""
    factors = factors_of(node, site.shapes)
    placement = place(node, site.shapes, factors, index, Cut(axis, ONE), is_input=is_input)
    if placement is None or not placement.factor.is_parallel or placement.factor.states_positions:
        return None
    cuts = [cut for cut in (*placement.inputs, *placement.outputs) if cut is not None]
    if any(cut.step.hint != 1 or cut.runs.hint != 1 for cut in cuts):
        return None
    units = [(size, ONE) for cut in cuts for size in (cut.step, cut.runs)]
    guards = site.guards([*placement.factor.guards, *units])
    return None if guards is None else replace(placement.factor, guards=tuple(guards))


def route_back(
    site: Recurrence, node: ir.Node, index: int, selection: Selection, bound: Collection[ir.Value]
) -> Route | None:
    """What to select of the inputs for that of output `index`. `bound` values are never whole."""
    return (
        _reordered(site, node, selection, bound)
        or _one_step(site, node, selection, bound)
        or _by_factors(site, node, index, selection)
    )


def recurrent_route(node: ir.Node, rows: Pick) -> Route:
    """A recurrent kernel on some rows, run only as far as the longest of them."""
    prefix = Pick(0, Indices.PREFIX)
    inputs: list[Selection] = [()] * len(node.inputs)
    for index, axis in INPUT_BATCH_AXES.items():
        if operand(node, index) is not None:
            inputs[index] = (replace(rows, axis=axis),)
    outputs: list[Selection] = [(replace(rows, axis=a),) for a in OUTPUT_BATCH_AXES]
    inputs[0] += (prefix,)
    outputs[0] += (prefix,)
    return Route(node, tuple(inputs), tuple(outputs[: len(node.outputs)]))


def reordering(site: Recurrence, node: ir.Node) -> tuple[int, ir.Value | Dim] | None:
    """The axis and the table of a node that only sorts or reverses one axis of its first input."""
    name, source = operator_name(node), site.shapes.dims(operand(node, 0))
    if not source:
        return None
    if name == "Gather":
        axis, table = attribute(node, "axis", 0) % len(source), node.inputs[1]
        is_as_long = site.shapes.concrete(table) == (source[axis].hint,)
        is_vector = table is not None and site.shapes.dims(table) is not None and is_as_long
        return (axis, table) if table is not None and is_vector else None
    reversed_axis = _reversed_axis(site, node, source)
    if reversed_axis is None or (length := site.before([source[reversed_axis]])) is None:
        return None
    return reversed_axis, length[0]


def _reversed_axis(site: Recurrence, node: ir.Node, source: Dims) -> int | None:
    name = operator_name(node)
    if name == "ReverseSequence":  # which is how tf2onnx writes a plain reversal
        axis: int = attribute(node, "time_axis", 0)
        fill = node.inputs[1].producer() if node.inputs[1] else None
        is_uniform = fill is not None and operator_name(fill) == "Expand"
        is_full = fill is not None and site.shapes.elements(operand(fill, 0)) == (source[axis],)
        return axis if is_uniform and is_full else None
    try:
        named = slices(node, site.shapes, len(source)) if name == "Slice" else {}
    except NotKnownError:
        return None
    if len(named) != 1:
        return None
    ((axis, bounds),) = named.items()
    if bounds is None or bounds[0] != -1 or bounds[2] != -1:
        return None
    return axis if (bounds[1].value or 0) <= -END_OF_AXIS else None


def _selecting(node: ir.Node, source: Selection, result: Selection, axis: int | None) -> Route:
    inputs = (source, *[()] * (len(node.inputs) - 1))
    return Route(node, inputs, (result,), only_selects=True, dropped_axis=axis)


def _reordered(
    site: Recurrence, node: ir.Node, selection: Selection, bound: Collection[ir.Value]
) -> Route | None:
    found = reordering(site, node) if node.graph is site.graph else None
    if found is None or found[1] in bound or all(pick.axis != found[0] for pick in selection):
        return None
    axis, table = found
    source = tuple(
        replace(p, tables=(*p.tables, table)) if p.axis == axis else p for p in selection
    )
    return _selecting(node, source, selection, None)


def _one_step(
    site: Recurrence, node: ir.Node, selection: Selection, bound: Collection[ir.Value]
) -> Route | None:
    """A body's Gather of the current step from a tensor that holds them all."""
    if node.graph is site.graph or operator_name(node) != "Gather":
        return None
    data, index = node.inputs
    source, index_dims = site.shapes.dims(data), site.shapes.dims(index)
    if not source or index is None or index_dims not in ((), (1,)):
        return None
    if data in bound or index in bound:
        return None
    step = Pick(attribute(node, "axis", 0) % len(source), index)
    if index_dims:
        return _selecting(node, (step, *selection), selection, None)
    return _selecting(node, with_step(selection, step), selection, step.axis)


def _by_factors(site: Recurrence, node: ir.Node, index: int, selection: Selection) -> Route | None:
    inputs: list[Selection] = [()] * len(node.inputs)
    outputs: list[Selection] = [()] * len(node.outputs)
    guards: list[Guard] = []
    targets: dict[int, list[Dim | Pick]] = {}
    for pick in selection:
        factor = row_factor(site, node, index, pick.axis, is_input=False)
        if factor is None:
            return None
        guards += factor.guards
        for selections, axes in ((inputs, factor.inputs), (outputs, factor.outputs)):
            for position, axis in enumerate(axes):
                if axis is not None:
                    selections[position] += (replace(pick, axis=axis),)
        if factor.length_entry is not None:
            position, entry = factor.length_entry
            stated = site.before(site.shapes.elements(node.inputs[position]))
            if stated is None:
                return None
            targets.setdefault(position, list(stated))[entry] = pick
    shape_inputs = {position: tuple(sizes) for position, sizes in targets.items()}
    return Route(node, tuple(inputs), tuple(outputs), tuple(guards), shape_inputs)
