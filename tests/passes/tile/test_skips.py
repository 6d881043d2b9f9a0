"""A skip that the last loop makes again, where the levels between need loops of their own."""

from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import TilePass
from onnx_memopt.search.search import Search
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use
from tests.tiling import forced_tilings

SAME = "Conv<pads = [1, 1, 1, 1]>"
FEEDS = [{"x": signal(n, 1, h, w)} for n, h, w in ((1, 768, 512), (2, 72, 40), (1, 8, 8))]
SKIP_BYTES = 16 * FEEDS[0]["x"].nbytes


def test_the_skip_is_never_whole():
    model = parse(
        f"""g (float[N, 1, H, W] x) => (float[N, 1, ?, ?] y) <float[4] up = {{1, 1, 8, 8}}> {{
            a = {SAME}(x, first) skip = Relu(a)
            low = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(skip)
            m = LpNormalization<axis = 2>(low) n = LpNormalization<axis = 3>(m)
            b = Conv(n, wide) c = Sin(b) d = Conv(c, narrow)
            e = LpNormalization<axis = 2>(d) g = LpNormalization<axis = 3>(e)
            high = Resize(g, "", up) both = Add(skip, high) y = Conv(both, last) }}""",
        {
            "first": (16, 1, 3, 3),
            "wide": (2048, 16, 1, 1),
            "narrow": (16, 2048, 1, 1),
            "last": (1, 16, 1, 1),
        },
    )
    search = Search(model, Goal(Sizes({"x": FEEDS[0]["x"].shape})), [TilePass()])
    lean = next(each for each in search.recipes.selections if each.live_bytes < SKIP_BYTES / 2)
    result = search.emit(lean.recipe)
    assert_same_outputs(model, result, FEEDS, share=1e-5)
    assert most_in_use(result, FEEDS[0]) < SKIP_BYTES < most_in_use(model, FEEDS[0])


def test_an_output_that_a_later_loop_makes_again_stays_where_it_was():
    """Taken from that loop instead, it would come after a reader that the loop waits for."""
    model = parse(
        """g (float[N, 1] x) => (float[N, 64] early, float[N, 64] y) {
            early = Add(x, row) top = Hardmax<axis = 0>(early) y = Add(early, top) }""",
        {"row": (1, 64)},
    )
    feeds = [{"x": signal(rows, 1)} for rows in (32, 3)]
    tilings = list(forced_tilings(model, feeds[0], span=range(2, 3), remade_bytes=0))
    assert any(region.generated for _, region in tilings)
    for result, _ in tilings:
        assert_same_outputs(model, result, feeds)
