"""A Gather by a Range as a Slice."""

import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.gathers import gathered_span, slice_span
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal

FEEDS = [{"x": signal(3, n)} for n in (9, 4, 3, 1)]


def gathering(start, step=1, axis=-1):
    model = parse(f"""g (float[3, N] x) => (float[] y)
        <int64 start = {{{start}}}, int64 step = {{{step}}}, int64 one = {{1}}> {{
        shape = Shape(x) n = Gather(shape, one) end = Sub(n, one)
        at = Range(start, end, step) y = Gather<axis = {axis}>(x, at) }}""")
    return model, infer_shapes(model, sizes_of(FEEDS[0]))


@pytest.mark.parametrize("start", [0, 2])
def test_neighbours_are_sliced(start):
    model, shapes = gathering(start)
    slice_span(model, shapes, model.graph[-1], gathered_span(model.graph[-1], shapes))
    assert model.graph[-1].op_type == "Slice"
    assert_same_outputs(gathering(start)[0], model, FEEDS, share=0)


@pytest.mark.parametrize(("start", "step", "axis"), [(-2, 1, -1), (0, 2, -1), (0, 1, 0)])
def test_what_wraps_skips_or_copies_whole_rows_stays_a_gather(start, step, axis):
    model, shapes = gathering(start, step, axis)
    assert gathered_span(model.graph[-1], shapes) is None
