"""The sizes that a model's own files state for axes that the user left open."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.configs import Configs, StatedSize
from onnx_memopt.analysis.interface import Axis, Role, dynamic_axes, with_sizes
from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.record import Trait

_SIZES = range(1, 2**20)


def configured_sizes(
    model: ir.Model, path: Path, told: Collection[str]
) -> tuple[dict[str, StatedSize], list[str]]:
    """The sizes in the configs near `path`, by label, and notes on those that are broken.

    An axis whose label is `told` gets none, and neither does one that follows such an axis.
    """
    axes = dynamic_axes(model)
    settled = {
        (Role.SEQUENCE if axis.role in (Role.PAST, Role.TOTAL) else axis.role, axis.is_context)
        for axis in axes
        if axis.label in told
    }
    free = [a for a in axes if a.label not in told and (a.role, a.is_context) not in settled]
    if all(axis.role is Role.BATCH for axis in free):
        return {}, []
    configs = Configs(model, path)
    found: dict[str, StatedSize] = {}
    for axis in free:
        if axis.label not in found and (size := configs.size_of(axis)):
            found[axis.label] = size
    return found, list(dict.fromkeys(configs.notes))


def demanded_sizes(model: ir.Model, sizes: Sizes, free: Sequence[Axis]) -> dict[str, StatedSize]:
    """The size of `free` axes at which a tensor is as long as the weight that is added to it.

    That is how a table of positions fixes a length. It is empty if all fit at `sizes`.
    """
    shapes = infer_shapes(model, sizes)
    if (misfit := next(_misfits(model, shapes), None)) is None:
        return {}
    value, axis, rows = misfit
    symbols = (shapes.fact(value).dims or ())[axis].symbols
    read = {(symbol.anchor.name, symbol.axis) for symbol in symbols if symbol.anchor}
    labels = [each.label for each in free if (each.input_name, each.index) in read]

    def length_at(size: int) -> int:
        changed = {each: size for each in free if each.label in labels}
        shape = infer_shapes(model, Sizes(with_sizes(sizes.shapes, changed))).concrete(value)
        return shape[axis] if shape else 0

    ends = (bisect.bisect_left(_SIZES, n, key=length_at) for n in (rows, rows + 1))
    if not (labels and (fitting := _SIZES[slice(*ends)])):
        return {}
    roundest = max(fitting, key=lambda size: size & -size)  # Strides let several sizes fit.
    return dict.fromkeys(labels, StatedSize(roundest, f"the model's table of {rows:,} rows"))


def describe_stated(sizes: Mapping[str, StatedSize]) -> str:
    return "; ".join(f"{label}={each.size} from {each.source}" for label, each in sizes.items())


def _misfits(model: ir.Model, shapes: Shapes) -> Iterator[tuple[ir.Value, int, int]]:
    """Each tensor that does not broadcast with a weight: the axis, and the weight's length."""
    for node in model.graph:
        tables = [value for value in node.inputs if value in shapes.fixed]
        others = [value for value in node.inputs if value and value not in shapes.fixed]
        if has_trait(node, Trait.ELEMENTWISE) and len(tables) == len(others) == 1:
            shape, table = shapes.concrete(others[0]) or (), shapes.concrete(tables[0]) or ()
            for axis in range(-min(len(shape), len(table)), 0):
                if 1 != shape[axis] != table[axis] != 1:
                    yield others[0], axis, table[axis]
