"""Where as arithmetic."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.branchless import add_mask, fill_side
from tests.fuzz.differences import sizes_of
from tests.helpers import parse, run, signal, weight

LOWEST = np.finfo(np.float32).min
FEEDS = [{"mask": signal(n, 5) > 0, "at": np.arange(n * 5).reshape(n, 5) % 4} for n in (7, 1, 0)]


def masked(sides, fill, table=None):
    text = f"""g (bool[N, 5] mask, int64[N, 5] at) => (float[] y) <float zero = {{0}}> {{
        bias = Gather<axis = 1>(table, at) grown = Exp(bias) y = Where(mask, {sides}) }}"""
    table = weight("table", (3, 4)) if table is None else np.full((3, 4), table, np.float32)
    model = parse(text, {"table": table, "fill": np.array(fill, np.float32)})
    return model, infer_shapes(model, sizes_of(FEEDS[0]))


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e9])
@pytest.mark.parametrize("sides", ["zero, fill", "fill, zero", "bias, fill", "fill, bias"])
def test_an_added_mask_gives_the_same_bits(sides, fill):
    model, shapes = masked(sides, fill)
    wanted = [run(model, feed)[0] for feed in FEEDS]
    add_mask(model, shapes, model.graph[-1], fill_side(model.graph[-1], shapes))
    assert "Where" not in {node.op_type for node in model.graph}
    for feed, expected in zip(FEEDS, wanted, strict=True):
        (got,) = run(model, feed)
        assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("sides", "fill", "table"),
    [
        ("bias, fill", -1e4, None),
        ("grown, fill", LOWEST, None),
        ("bias, fill", LOWEST, -1e38),
        ("bias, fill", -np.inf, np.inf),
        ("bias, fill", LOWEST, np.nan),
        ("zero, fill", np.nan, None),
    ],
)
def test_what_would_show_through_the_fill_keeps_its_where(sides, fill, table):
    model, shapes = masked(sides, fill, table)
    assert fill_side(model.graph[-1], shapes) is None
