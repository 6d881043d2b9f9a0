"""Rows beyond a tile's false edge must not reach an operator that can fail on them."""

import numpy as np
import pytest

from tests.helpers import assert_same_outputs, parse
from tests.tiling import finest_stream, forced_tilings

BRANCH = "() => (float[] {0}) {{ {0} = Gather(table, gap) }}"
READERS = [
    "y = Gather(table, gap)",
    "y = GatherElements(grid, gap)",
    "near = Less(gap, six) one = Cast<to = 7>(near) q = Div(x, one) y = Cast<to = 1>(q)",
    "r = Cast<to = 1>(x) y = ScatterElements<axis = 1>(r, gap, r)",
    "r = Cast<to = 1>(x) n = ReduceMin<axes = [1], keepdims = 0>(gap)"
    " y = ReverseSequence<batch_axis = 0, time_axis = 1>(r, n)",
    "y = ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 2, 3, 4, 5], zeros = 0>(gap)",
    f"y = If(c) <then_branch = t {BRANCH.format('a')}, else_branch = e {BRANCH.format('b')}>",
]


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("is_backward", [False, True])
def test_only_true_differences_of_neighbours_are_read(reader, opset, is_backward):
    pads, start, end = ([0, 0, 1, 0], 1, 2**62) if is_backward else ([1, 0, 0, 0], 0, -1)
    weights = {"pads": pads, "start": [start], "end": [end], "axes": [0], "six": 6}
    model = parse(
        f"""g (int64[N, 6] x, bool c) => (float[] y) {{ padded = Pad(x, pads)
        other = Slice(padded, start, end, axes) gap = Sub(x, other) {reader} }}""",
        {name: np.array(each) for name, each in weights.items()} | {"table": (6,), "grid": (6, 6)},
        opset,
    )
    times = [np.random.default_rng(0).integers(1, 6, (n, 6)).cumsum(0) for n in (24, 37, 5, 1)]
    feeds = [{"x": x[::-1].copy() if is_backward else x, "c": np.array(True)} for x in times]
    tiled, region = next(forced_tilings(model, feeds[0], units=6, stream=finest_stream))
    assert any(region.stages[0].halo)
    assert region.stages[0].false_rows
    assert_same_outputs(model, tiled, feeds)
