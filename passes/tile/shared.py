"""Tensors that go only if several nodes all lie in loops: masks, biases, skips, second layouts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.ops.dims import dim
from onnx_memopt.ops.factors.cuts import SEED_STEP, Cut
from onnx_memopt.passes.tile.growth import Grower, Placements
from onnx_memopt.passes.tile.region import Region
from onnx_memopt.solvers.planner import Shared
from onnx_memopt.target.prices import Prices
from onnx_memopt.target.timeline import Buffer, Timeline

_MOST_FAMILIES = 3  # The planner tries every subset of them.
_LEAST_SHARE_WAITED = 0.25


@dataclass(frozen=True)
class Family:
    """Shared tensors that go together, with the nodes that make and read them."""

    values: set[ir.Value]
    """Those that a loop can make again, from each other and in the end from small ones."""
    makers: Collection[ir.Node]
    buffers: list[Buffer]
    readers: list[ir.Node]
    shared: Shared

    def is_replaced_by(self, region: Region) -> bool:
        """Whether the region's loops make all that its steps need of them."""
        made = {value for stage in region.stages for value in stage.made}
        read = {value for stage in region.stages for n in stage.placements for value in n.inputs}
        exports = {value for stage in region.stages for value in stage.exports}
        if not self.values.isdisjoint((read - made) | exports):
            return False
        return all(
            node in region.placements
            and all(
                cut is not None and value in made
                for value, cut in zip(node.inputs, region.placements[node].inputs, strict=False)
                if value in self.values
            )
            for node, step in zip(self.readers, self.shared.readers, strict=True)
            if step in region.span
        )


def shared_families(grower: Grower, prices: Prices, least_bytes: int) -> list[Family]:
    """The few largest groups of tensors that several readers share."""
    skips = list(_longest_skip(grower, prices, least_bytes))
    grower.skips = {value for family in skips for value in family.values}
    makers = {
        node: [node]
        for node in grower.timeline.order
        if node.outputs
        and (grower.shapes.nbytes(node.outputs[0]) or 0) >= least_bytes
        and node.outputs[0] not in grower.skips
        and grower.is_generated(node.outputs[0])
    }
    remade: set[ir.Node] = set()
    for node in reversed(list(makers)):
        for source in () if node in remade else _remade_with(grower, node):
            remade.add(source)
            if source in makers and makers[source] is not makers[node]:
                makers[source] += makers[node]
                makers.update(dict.fromkeys(makers[node], makers[source]))
    groups = {id(nodes): nodes for nodes in makers.values()}.values()
    families = [family for nodes in groups if (family := _family(grower, prices, nodes))]
    taken = {buffer for family in skips for buffer in family.buffers}
    copies = _plain_copies(grower.timeline, least_bytes)
    families += [*skips, *(each for each in copies if taken.isdisjoint(each.buffers))]
    return sorted(families, key=lambda each: -max(each.shared.step_bytes))[:_MOST_FAMILIES]


def _remade_with(grower: Grower, node: ir.Node) -> Placements:
    """What tiles of its longest axis make too. A table that they read whole stays."""
    shape = grower.shapes.concrete(node.outputs[0]) or ()
    axes = sorted(range(len(shape)), key=lambda axis: -shape[axis])
    generators = (grower.generator(node.outputs[0], Cut(a, dim(SEED_STEP))) for a in axes)
    return next(filter(None, generators))


def _longest_skip(grower: Grower, prices: Prices, least_bytes: int) -> Iterator[Family]:
    """The largest map that waits for a reader longer than windows take to make it again."""
    timeline, shapes = grower.timeline, grower.shapes
    seconds = (_seconds(timeline, prices, [node]) for node in timeline.order)
    elapsed = list(itertools.accumulate(seconds))
    large = [each for each in timeline.buffers if each.values and each.nbytes >= least_bytes]
    for buffer in sorted(large, key=lambda each: -each.nbytes):
        value = buffer.values[-1]
        steps = sorted(timeline.step_of.get(n, 0) for n in value.consumers() if reads_bytes(n))
        waiting = max(
            (elapsed[b - 1] - elapsed[a] for a, b in itertools.pairwise(steps)), default=0
        )
        shape = shapes.concrete(value) or ()
        if waiting < _LEAST_SHARE_WAITED * elapsed[-1] or not shape:
            continue
        cone = grower.find_generator(value, Cut(shape.index(max(shape)), dim(SEED_STEP)), True)
        if cone and any(each.factor.window for each in cone.values()):
            family = _family(grower, prices, [*cone], {value})
            if family and family.shared.seconds < waiting:
                yield family
                return


def _seconds(timeline: Timeline, prices: Prices, nodes: Iterable[ir.Node]) -> float:
    return sum(prices.seconds(k.work) for n in nodes for k in timeline.kernels_of.get(n, ()))


def _family(
    grower: Grower, prices: Prices, nodes: list[ir.Node], values: set[ir.Value] | None = None
) -> Family | None:
    timeline, values = grower.timeline, values or {node.outputs[0] for node in nodes}
    found = {n for value in values for n in value.consumers() if reads_bytes(n)}.difference(nodes)
    is_private = found <= timeline.step_of.keys() and not values & set(timeline.graph.outputs)
    if len(found) < 2 or not is_private:
        return None
    readers = sorted(found, key=timeline.step_of.__getitem__)
    buffers = [buffer for buffer in timeline.buffers if _holds(buffer, values, nodes)]
    shared = _shared(timeline, buffers, readers, _seconds(timeline, prices, nodes))
    return Family(values, nodes, buffers, readers, shared)


def _holds(buffer: Buffer, values: set[ir.Value], makers: list[ir.Node]) -> bool:
    return not values.isdisjoint(buffer.values) and buffer.values[0].producer() in makers


def _plain_copies(timeline: Timeline, least_bytes: int) -> Iterator[Family]:
    """Copies that exist beside a tensor in the blocked layout. Between loops it has only one."""
    first: dict[ir.Value, Buffer] = {}
    for buffer in timeline.buffers:
        if buffer.values and buffer.nbytes >= least_bytes:
            value = buffer.values[0]
            twin, maker = first.setdefault(value, buffer), value.producer()
            if (
                twin is not buffer
                and twin.last_step > buffer.last_step
                and maker in timeline.step_of
            ):
                late = [
                    n for n in value.consumers() if timeline.step_of.get(n, 0) > buffer.last_step
                ]
                readers = [*filter(None, [maker]), *late]
                yield Family(set(), (), [buffer], readers, _shared(timeline, [buffer], readers, 0))


def _shared(
    timeline: Timeline, buffers: Sequence[Buffer], readers: Sequence[ir.Node], seconds: float
) -> Shared:
    step_bytes = [0] * len(timeline.order)
    for buffer in buffers:
        for step in range(buffer.first_step, buffer.last_step + 1):
            step_bytes[step] += buffer.nbytes
    return Shared(step_bytes, [timeline.step_of[node] for node in readers], seconds)
