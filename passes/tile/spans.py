"""Where a region may begin and end: at the steps across which little is alive."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from onnx_memopt.ops import families
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.passes.tile.growth import Growth
from onnx_memopt.target.timeline import Timeline

# The runtime fuses these into the node before them, unless an edge of a loop comes between.
_FOLLOWERS = families.ELEMENTWISE | families.VIEWS | families.SOFTMAXES
_FOLLOWERS |= {"BatchNormalization", "QuantizeLinear"}
_NEW_LOW = 0.8
_TIE = 1.1


def spans(timeline: Timeline, growth: Growth, seed: int, level_bytes: int) -> Iterator[range]:
    """A few ranges of steps around `seed` that are worth pricing, the shortest first."""
    steps = sorted(timeline.step_of[node] for node in growth.placements)
    # Each edge as the end of the nodes before it, and the start of those after: others lie between.
    edges = [
        (previous + 1, step)
        for previous, step in itertools.pairwise([steps[0] - 1, *steps])
        if operator_name(timeline.order[step]) not in _FOLLOWERS
        or any(node in timeline.bodies for node in timeline.order[previous + 1 : step])
    ]
    before = [start for _, start in reversed(edges) if start <= seed]
    after = [stop for stop, start in edges if start > seed]
    firsts = _valleys(timeline, before, steps[0], level_bytes, is_broken=growth.breaks[0])
    stops = _valleys(timeline, after, steps[-1] + 1, level_bytes, is_broken=growth.breaks[1])
    return (range(first, stop) for first in firsts for stop in stops)


def _valleys(
    timeline: Timeline, outwards: Iterable[int], end: int, level_bytes: int, *, is_broken: bool
) -> list[int]:
    def carried(step: int) -> int:
        return timeline.carried_bytes[step] if step < len(timeline.order) else 0

    lows: list[int] = []
    ties: list[int] = []
    for step in outwards:
        if not lows or carried(step) < _NEW_LOW * carried(lows[-1]):
            lows.append(step)
            ties = []
        elif carried(step) <= _TIE * carried(lows[-1]):
            ties.append(step)
    # A loop holds its inputs, and its results twice while it joins them.
    fitting = [[s for s in lows if carried(s) * share <= level_bytes][:1] for share in (2, 4)]
    picks = [*lows[:3], *fitting[0], *fitting[1], *lows[-1:], *ties[:1]]
    if not is_broken or not lows or carried(end) < carried(lows[-1]):
        picks.append(end)
    return sorted(set(picks), reverse=end <= min(picks))
