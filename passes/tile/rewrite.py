"""Putting a region's loops in the place of its nodes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import Edges
from onnx_memopt.emit.hiding import hide_sizes
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import rebuilt_shape, remove_unused, replace_value
from onnx_memopt.ops.dims import minimum
from onnx_memopt.ops.factors import Combiner
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.passes.tile.bypass import Bypass, with_bypass
from onnx_memopt.passes.tile.joins import read_from_stacks
from onnx_memopt.passes.tile.loop import Loop
from onnx_memopt.passes.tile.region import Region, Stage, shape_sources
from onnx_memopt.passes.tile.segments import Stream
from onnx_memopt.passes.tile.spare import can_run_empty
from onnx_memopt.passes.tile.streaming import StreamingLoop
from onnx_memopt.passes.tile.tiles import Tiles
from onnx_memopt.target.timeline import Timeline


def apply_region(
    model: ir.Model,
    timeline: Timeline,
    shapes: Shapes,
    region: Region,
    tile_units: Sequence[int],
    *,
    moves_filters: bool,
    device: str = "cpu",
    streams: Sequence[Stream | None] = (),
    least_hidden_bytes: int = 0,
    bypass: Bypass | None = None,
    is_flat: bool = False,
) -> None:
    """Replace the region's nodes by its loops. Leaves the graph unsorted."""
    outer = Builder(model)
    loops = Builder(model) if bypass else outer  # no parent may take its arithmetic out of the If
    edges = Edges(loops, shapes, device)
    moved = dict.fromkeys([*region.placements, *(bypass.nodes if bypass else ())])
    readers = _shape_readers(timeline, shapes, region, moved)
    replacements = {
        node.outputs[0]: rebuilt_shape(outer, shapes, node, moved)
        for node in readers
        if is_used(node.outputs[0])
    }
    followers = timeline.blocked_followers if moves_filters else set()
    statistics: dict[ir.Node, list[ir.Value]] = {}
    wholes: dict[ir.Value, ir.Value] = {}
    for stage, units, stream in itertools.zip_longest(region.stages, tile_units, streams):
        if stream is None:
            sizing = _sizing(region, stage, units, tile_units)
            runs_empty = is_flat and can_run_empty(stage, shapes, device)
            kind, tiles = (
                Loop,
                Tiles(loops, shapes, *sizing, is_flat=is_flat, runs_empty=runs_empty),
            )
        else:
            results = dataclasses.replace(stage, halo=(0, 0), least_units=1)
            kind, tiles = StreamingLoop, Tiles(loops, shapes, results, units, stream.lead_units)
        weights = LocalWeights(tiles.body, shapes, moves_filters=moves_filters)
        wholes.update(kind(tiles, stage, weights, edges, statistics, followers).build(stream))
    replacements |= with_bypass(outer, loops, shapes, bypass, region, wholes) if bypass else wholes

    last = next(node for node in reversed(region.placements) if node.graph is not None)
    timeline.graph.insert_after(last, outer.nodes)
    for old, new in replacements.items():
        shapes.record(new, shapes.fact(old))
        replace_value(old, new)
    sources = [value for node in region.placements for value in node.inputs]
    remove_unused([*outer.nodes, *loops.nodes, *region.placements, *readers])
    read_from_stacks(model, [*sources, *replacements.values()])
    later = [*outer.nodes, *timeline.order[region.span.start :]]
    hide_sizes(model, timeline, shapes, later, least_hidden_bytes)


def _sizing(
    region: Region, stage: Stage, units: int, tile_units: Sequence[int]
) -> tuple[Stage, int]:
    """What a loop's tiles are sized by. Around a softmax, all loops take the same tiles.

    In others a product would round otherwise, and the exponential magnifies that.
    """
    stages = region.stages
    placed = (p for each in stages for p in (each.placements | each.reducers).values())
    cuts = {p.inputs[0] for p in placed if p.factor.combiner is Combiner.SOFTMAX}
    if len(cuts) != 1 or any(each.units.symbols != stages[0].units.symbols for each in stages):
        return stage, units
    alike = dataclasses.replace(
        stages[0],
        guards=stage.guards,
        units=minimum(*(each.units for each in stages)),
        halo=(max(each.halo[0] for each in stages), max(each.halo[1] for each in stages)),
        least_units=max(each.least_units for each in stages),
    )
    return alike, min(tile_units)


def _shape_readers(
    timeline: Timeline, shapes: Shapes, region: Region, moved: Collection[ir.Node]
) -> Iterable[ir.Node]:
    """The Shape and Size nodes that would wait for a value of the region, or keep it whole."""
    made = [value for node in moved for value in node.outputs]
    nodes = [use.node for value in made for use in value.uses()]
    nodes += timeline.order[region.span.start : region.span.stop]
    return [
        node
        for node in dict.fromkeys(nodes)
        if node.graph is timeline.graph
        and (sources := shape_sources(node, shapes)) is not None
        and node.inputs[0] is not None
        and (producer := node.inputs[0].producer()) is not None
        and (producer in moved or timeline.step_of.get(producer, -1) in region.span)
        and node.inputs[0] not in sources
    ]
