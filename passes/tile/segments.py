"""A deep stage as a row of short segments, which hand rows on so that few are computed twice.

Each segment runs its nodes unchanged on a window with a halo of its own, ahead of those that read
it. The last rows of what it hands on are carried to the next trip. Positions are in the stage's
units, as fractions; a segment whose tensors are all large moves in parts of a unit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.ops.factors import Window
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.passes.tile.halos import Halos
from onnx_memopt.passes.tile.region import Stage

_MOST_WINDOWS_IN_A_SEGMENT = 4
_MOST_GROUPS = 10


@dataclass(frozen=True)
class Segment:
    nodes: tuple[ir.Node, ...]
    taken: tuple[ir.Value, ...]
    """What it reads of earlier segments."""
    parts: int
    """Of a unit."""
    halo: tuple[int, int]
    least: int
    """Both in parts."""
    unpadded: Mapping[ir.Node, tuple[int, int]]
    """Convolutions that read rows of an earlier segment in place of padding, and how many."""

    @property
    def is_exact(self) -> bool:
        """Whether it makes only right rows, and only those that are due."""
        return self.halo == (0, 0) and self.least == 1

    def paddings(self, value: ir.Value) -> list[tuple[int, int]]:
        """For each way in which it reads a value: the rows that it needs beyond its window."""
        found = [rows for node, rows in self.unpadded.items() if node.inputs[0] is value]
        others = (n for n in self.nodes if value in n.inputs[n in self.unpadded :])
        return list(dict.fromkeys(found + [(0, 0)] * any(True for _ in others)))


@dataclass(frozen=True)
class Stream:
    segments: Sequence[Segment]
    leads: Sequence[int]
    """For each segment: the parts by which it runs ahead of the loop's results."""
    carried: dict[tuple[int, ir.Value], int]
    """For each segment and value that it hands on: the rows that are kept for later segments."""
    nodes: Sequence[ir.Node]
    """All of its stage."""
    uncropped: set[tuple[int, ir.Value, tuple[int, int]]]
    """The reads that end with all of their maker's tile: by segment, value and rows for padding."""

    @property
    def lead_units(self) -> int:
        return max(-(-lead // s.parts) for s, lead in zip(self.segments, self.leads, strict=True))


class _Need(NamedTuple):
    """Where a reader's window ends and begins, ahead of the results; and its least length."""

    ahead: Fraction
    back: Fraction
    least: Fraction
    read: tuple[int, ir.Value, tuple[int, int]] | None = None
    """Given if the window ends exactly at `ahead` whenever it is of use."""
    shortest: Fraction = Fraction(0)
    """Its length at the end of the whole."""
    idle: Fraction = Fraction(0)
    """Its length before the reader has begun."""


def results_of(stage: Stage) -> list[ir.Value]:
    """What the loop stacks or reduces, of the values that it makes."""
    reduced = (node.inputs[0] for node in stage.reducers)
    return list(dict.fromkeys([*stage.exports, *(v for v in reduced if v and v in stage.made)]))


def can_stream(stage: Stage) -> bool:
    """Whether the stage can carry rows: it has no dequantiser, and cuts each value one way."""
    cuts = [*stage.made.values(), *(cut for _, cut in stage.sliced)]
    return (
        any(stage.halo)
        and stage.takes_zeros  # which a segment reads until those before it have made rows
        and all(cut.runs == 1 and cut.step.value for cut in cuts)
        and not any(value in stage.made for value, _ in stage.sliced)
        and not any(map(is_dequantiser, stage.placements))
        and not any(
            each.factor.shift or each.factor.is_sequential
            for each in (stage.placements | stage.reducers).values()
        )
    )


def segments_from(stage: Stage, nodes: Sequence[ir.Node]) -> Iterator[Segment]:
    """A segment for each prefix of the nodes."""
    halos, parts = Halos(), 0
    taken: dict[ir.Value, None] = {}
    unpadded: dict[ir.Node, tuple[int, int]] = {}
    for count, node in enumerate(nodes, 1):
        placement = stage.placements[node]
        for value, cut in zip(node.inputs, placement.inputs, strict=True):
            if value is not None and cut and value in stage.made and value not in halos.spoiled:
                taken[value] = None
        window = placement.factor.window
        if window and window.pads_with_zeros and node.inputs[0] in taken:
            unpadded[node] = int(window.before), int(window.after)
            window = Window(window.ratio)
        halos.add(node, placement, window)
        cuts = filter(None, placement.inputs + placement.outputs)
        parts = math.gcd(parts, *(cut.step.value or 1 for cut in cuts))
        before, after = (math.ceil(parts * side) for side in halos.most)
        least = math.ceil(parts * halos.least) or 1
        yield Segment(
            tuple(nodes[:count]), tuple(taken), parts, (before, after), least, dict(unpadded)
        )


def segment_of(stage: Stage, nodes: Sequence[ir.Node]) -> Segment:
    return list(segments_from(stage, nodes))[-1]


class Partitions:
    """The ways to part a stage's nodes, before any of those in `starts`."""

    def __init__(self, stage: Stage, starts: set[ir.Node]) -> None:
        nodes = list(stage.placements)
        edges = [0, *(i for i, node in enumerate(nodes) if i and node in starts), len(nodes)]
        self.options: list[tuple[int, int, Segment]] = []
        for first, start in enumerate(edges[:-1]):
            last, windows = first + 1, 0
            for segment in segments_from(stage, nodes[start:]):
                windows += stage.placements[segment.nodes[-1]].factor.window is not None
                if start + len(segment.nodes) == edges[last]:
                    self.options.append((first, last, segment))
                    last += 1
                    if windows >= _MOST_WINDOWS_IN_A_SEGMENT or (
                        windows and last > first + _MOST_GROUPS
                    ):
                        break

    def cheapest(self, costs: Iterable[float]) -> list[Segment]:
        """The shortest path, given the cost of each option."""
        paths: dict[int, tuple[float, list[Segment]]] = {0: (0, [])}
        for (first, last, segment), own in zip(self.options, costs, strict=True):
            cost = paths[first][0] + own
            if last not in paths or cost < paths[last][0]:
                paths[last] = cost, [*paths[first][1], segment]
        return paths[max(paths)][1]


def stream_of(stage: Stage, segments: Sequence[Segment]) -> Stream:
    """The stream of these segments. Each reads a value from the latest before it that makes it."""
    needs = {value: [_Need(Fraction(0), Fraction(0), Fraction(0))] for value in results_of(stage)}
    leads, carried, uncropped = [0] * len(segments), {}, set()
    for index, segment in reversed(list(enumerate(segments))):
        made = {v: needs.pop(v) for node in segment.nodes for v in node.outputs if v in needs}
        ahead = max((need.ahead for found in made.values() for need in found), default=0)
        lead = leads[index] = math.ceil(ahead * segment.parts)
        part = Fraction(1, segment.parts)
        for value, found in made.items():
            uncropped |= {
                need.read
                for need in found
                if need.read and segment.is_exact
                if need.ahead == lead * part and min(need.shortest, need.idle) >= part
            }
            # A reader that has not begun takes any rows, of which a whole tile gives some.
            units = max(
                max(lead * part - n.back, n.shortest, n.least - part * (n.read in uncropped))
                for n in found
            )
            carried[index, value] = math.ceil(units * (stage.made[value].step.value or 1))
        (before, after), least = segment.halo, segment.least
        for value in segment.taken:
            for rows in segment.paddings(value):
                up, down = (Fraction(count, stage.made[value].step.value or 1) for count in rows)
                need = _Need(
                    ahead=(lead + max(after, least - 1)) * part + down,
                    back=(lead - before - max(least - 1 - after, 0)) * part - up,
                    least=(before + after + least) * part + up + down,
                    read=(index, value, rows) if least - 1 <= after else None,
                    shortest=(before + least) * part + up,
                    idle=max(after, least) * part + up + down,
                )
                needs.setdefault(value, []).append(need)
    in_order = dict(reversed(carried.items()))
    return Stream(segments, leads, in_order, list(stage.placements), uncropped)


def moved_to(stage: Stage, stream: Stream) -> Stream | None:
    """The same segments, of a stage that is built alike."""
    if len(stream.nodes) != len(stage.placements) or not can_stream(stage):
        return None
    twin = dict(zip(stream.nodes, stage.placements, strict=True))
    groups = ([twin[node] for node in segment.nodes] for segment in stream.segments)
    return stream_of(stage, [segment_of(stage, nodes) for nodes in groups])


def with_skip_remade(stage: Stage, stream: Stream, value: ir.Value) -> Stream | None:
    """The value made again for its last reader, so that it is not carried until then."""
    readers = [index for index, segment in enumerate(stream.segments) if value in segment.taken]
    wanted, cone = {value}, set()
    for node in reversed(stage.placements):
        if not wanted.isdisjoint(node.outputs):
            cone.add(node)
            wanted.update(
                v
                for v, cut in zip(node.inputs, stage.placements[node].inputs, strict=True)
                if v and cut
            )
    if not readers or len(value.consumers()) < 2 or 2 * len(cone) > len(stage.placements):
        return None
    segments, last = list(stream.segments), readers[-1]
    groups = [[node for node in each.nodes if node in cone] for each in segments[:last]]
    *groups, tail = filter(None, groups)
    # In the reader's own segment, it stays in the layout that the reader needs.
    nodes = {*tail, *segments[last].nodes}
    groups.append([node for node in stage.placements if node in nodes])
    segments[last : last + 1] = [segment_of(stage, group) for group in groups]
    return stream_of(stage, segments)
