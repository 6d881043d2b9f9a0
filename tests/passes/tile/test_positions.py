"""Rows that are picked or assigned by indices with a coordinate for the row itself."""

import numpy as np
import pytest

from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

FEEDS = [{"input": signal(rows, 6, 3)} for rows in (7, 12, 5, 2, 1, 0)]
NUMBERS = {"zero": 0, "one": 1, "nine": 9, "last": [-1], "column": [-1, 1], "picks": [4, -5]}
USES = {
    "gather": "r = GatherND(x, places)",
    "scatter": "part = GatherND(x, places) new = Exp(part) r = ScatterND(x, places, new)",
}


def indexing(rows, use):
    """As PyTorch writes `x[:, picks]`: a grid of pairs, of which the first are `rows`."""
    text = f"""g (float[B, 6, 3] input) => (float[] y) {{
        x = Sin(input) sizes = Shape(x) n = Gather(sizes, zero) {rows}
        down = Reshape(rows, column) sum = Add(down, picks) grid = Shape(sum)
        a = Expand(down, grid) b = Expand(picks, grid)
        first = Unsqueeze(a, last) second = Unsqueeze(b, last)
        places = Concat<axis = -1>(first, second) {use} y = Cos(r) }}"""
    return parse(text, {name: np.array(number) for name, number in NUMBERS.items()})


def cuts_rows_throughout(model, feeds):
    found = False
    for seed_index in (0, -1):
        for tiled, region in forced_tilings(model, feeds[0], seed_index):
            assert_same_outputs(model, tiled, feeds)
            cuts = {n.op_type: p.outputs[0].axis for n, p in region.stages[0].placements.items()}
            found |= len(region.stages) == 1 and cuts.get("Sin") == cuts.get("Cos") == 0
    return found


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    ("rows", "is_cut"),
    [
        ("rows = Range(zero, n, one)", True),
        # Only at the target size do these count all the rows.
        ("k = Min(n, nine) rows = Range(zero, k, one)", True),
        ("rows = Range(one, n, one)", False),
        ("up = Range(zero, n, one) top = Sub(n, one) rows = Sub(top, up)", False),
    ],
)
def test_only_indices_that_count_the_rows_are_cut_with_them(rows, is_cut, use):
    assert cuts_rows_throughout(indexing(rows, use), FEEDS) == is_cut


@pytest.mark.parametrize(("order", "is_cut"), [(range(7), True), ([0, 1, 2, 3, 4, 6, 5], False)])
def test_stored_indices_are_read(order, is_cut):
    text = f"""g (float[7, 6, 3] input) => (float[] y) {{
        x = Sin(input) {USES["scatter"]} y = Cos(r) }}"""
    places = np.stack(np.meshgrid(order, NUMBERS["picks"], indexing="ij"), -1)
    model = parse(text, {"places": places})
    assert cuts_rows_throughout(model, FEEDS[:1]) == is_cut
