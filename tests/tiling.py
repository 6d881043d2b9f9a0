"""Forcing tiles onto small models, with no regard for what they cost."""

import itertools
import math

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.region import build_region
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.passes.tile.segments import (
    Partitions,
    can_stream,
    segments_from,
    stream_of,
    with_skip_remade,
)
from onnx_memopt.target.timeline import build_timeline


def regions(model, feed, seed_index, span, remade_bytes=math.inf):
    shapes = infer_shapes(model, Sizes({name: array.shape for name, array in feed.items()}))
    timeline = build_timeline(model.graph, shapes)
    grower, seed = Grower(timeline, shapes), model.graph[seed_index]
    for _, growth in grower.growths(seed):
        region = build_region(grower, growth, seed, span or range(len(model.graph)), remade_bytes)
        if region is not None:
            yield timeline, shapes, region


def forced_tilings(
    model, feed, seed_index=-1, units=2, span=None, stream=lambda _: None, remade_bytes=math.inf
):
    """A tiled copy of the model for each axis of one node that can be cut, with its region.

    `stream` says how a stage is to carry rows. Cheap tensors of `remade_bytes` are made in tiles.
    """
    for choice in itertools.count():
        copy = model.clone()
        every = regions(copy, feed, seed_index, span, remade_bytes)
        found = next(itertools.islice(every, choice, None), None)
        if found is None:
            return
        timeline, shapes, region = found
        tile_units = [units] * len(region.stages)
        streams = [stream(stage) for stage in region.stages]
        apply_region(
            copy, timeline, shapes, region, tile_units, moves_filters=True, streams=streams
        )
        copy.graph.sort()
        yield copy, region


def random_stream(stage, rng):
    """Most stages with a halo, parted anywhere, and at times with a skip that is made again."""
    if not can_stream(stage) or rng.random() < 0.3:
        return None
    partitions = Partitions(stage, set(stage.placements))
    stream = stream_of(stage, partitions.cheapest(rng.random() - 0.3 for _ in partitions.options))
    remade = [with_skip_remade(stage, stream, value) for _, value in stream.carried]
    return rng.choice([stream, *filter(None, remade * 2)])


def finest_stream(stage):
    """Each node is a segment."""
    if not can_stream(stage):
        return None
    return stream_of(stage, [next(segments_from(stage, [node])) for node in stage.placements])


def stream_forms(stream):
    nodes = [node for segment in stream.segments for node in segment.nodes]
    found = {
        "carried rows": any(stream.carried.values()),
        "unpadded convolution": any(segment.unpadded for segment in stream.segments),
        "remade skip": len(nodes) > len(stream.nodes),
    }
    return {form for form, is_found in found.items() if is_found}


def carried_forms(region):
    factors = [placement.factor for placement in region.placements.values()]
    carrying = [factor for factor in factors if factor.carry]
    forms = {f.carry.merge.name.lower() if f.combiner else "recurrence" for f in carrying}
    return forms | {"groups" for factor in factors if factor.group_sizes}


def picks_from_stacks(model):
    """The Gathers that take rows of what a Scan has stacked."""

    def is_stack(value):
        node = value.producer()
        is_flat = node is not None and node.op_type in ("Reshape", "Flatten")
        return is_flat and (maker := node.inputs[0].producer()) and maker.op_type == "Scan"

    return [n for n in model.graph.all_nodes() if n.op_type == "Gather" and is_stack(n.inputs[0])]


def forms_in(model):
    nodes = list(model.graph.all_nodes())
    bodies = [node.attributes["body"].value for node in nodes if node.op_type == "Scan"]
    is_join = [node.graph is node.inputs[0].graph for node in picks_from_stacks(model)]
    pools = (node.attributes["kernel_shape"] for node in nodes if node.op_type == "AveragePool")
    found = {
        "joined in one copy": any(is_join),
        "read from a stack": not all(is_join),
        "through bodies": any(node.op_type == "If" for body in bodies for node in body),
        "nested": any(node.op_type == "Scan" for body in bodies for node in body),
        "blocked tile": any(list(taps.value) == [1, 1] for taps in pools),
    }
    return {form for form, is_found in found.items() if is_found}


def count_scans(model):
    return sum(node.op_type == "Scan" for node in model.graph.all_nodes())
