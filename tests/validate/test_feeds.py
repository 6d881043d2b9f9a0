import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.validate.feeds import make_feed, resize_feed
from onnx_memopt.validate.other_sizes import other_shapes, smaller_shapes
from tests.files import EXAMPLE
from tests.helpers import parse, run

SPEECH = parse(
    "g (int64[B, T] ids, int64[B] ids_lengths, float[3] scales) => (float y) { y = Neg(scales) }"
)
IMAGE = parse("g (float[B, 3, H, W] x) => (float y) { y = Neg(x) }")


def test_generated_ids_are_in_range_and_masks_have_padding():
    model = ir.load(EXAMPLE)
    ids, mask = make_feed(model, resolve_sizes(model), {}).values()
    assert (ids.min(), ids.max()) == (0, 255)
    assert mask[0].all() and mask[:, 0].all() and not mask.all()
    assert (np.diff(mask) <= 0).all()


def test_given_inputs_are_kept_and_the_rest_are_generated():
    given = {"scales": np.array([0, 1, 0], np.float32)}
    feed = make_feed(SPEECH, resolve_sizes(SPEECH, {"ids": (5, 30)}, feed=given), given)
    assert feed["scales"] is given["scales"]
    assert (feed["ids"].shape, feed["ids_lengths"].max()) == ((5, 30), 30)


def test_other_sizes_keep_fixed_inputs_and_clamp_lengths():
    feed = {
        "ids": np.arange(20).reshape(2, 10),
        "ids_lengths": np.array([10, 3]),
        "scales": np.ones(3, np.float32),
    }
    resized = resize_feed(SPEECH, feed, {"ids": (3, 7), "ids_lengths": (3,), "scales": (3,)})
    np.testing.assert_array_equal(resized["ids"], feed["ids"][[0, 1, 0], :7])
    assert resized["ids_lengths"].tolist() == [7, 3, 7]
    assert resized["scales"] is feed["scales"]


def test_other_sizes_are_ragged_and_fall_back_to_multiples_of_a_stride():
    found = [(group, shapes["x"]) for group, shapes in other_shapes(IMAGE, {"x": (8, 3, 640, 480)})]
    assert found[:2] == [("ragged", (5, 3, 509, 383)), ("ragged", (5, 3, 13 * 32, 11 * 32))]
    assert {("small", (3, 3, 89, 71)), ("least", (1, 3, 1, 1))} <= set(found)


def test_a_total_length_follows_its_parts():
    model = parse(
        "g (int64[B, seq] x, int64[B, total] mask, float[B, past, 8] kv) => (float y) {y = Neg(kv)}"
    )
    for _, shapes in other_shapes(model, {"x": (2, 100), "mask": (2, 140), "kv": (2, 40, 8)}):
        assert shapes["mask"][1] == shapes["x"][1] + shapes["kv"][1]


def test_smaller_sizes_drop_rows_first_and_come_to_an_end():
    shapes, seen = {"x": (3, 3, 2560, 1920)}, []
    while shapes := smaller_shapes(IMAGE, shapes):
        seen.append(shapes["x"])
    assert seen[:3] == [(2, 3, 2560, 1920), (1, 3, 2560, 1920), (1, 3, 1792, 1344)]
    assert seen[-1] == (1, 3, 1, 1)


@pytest.mark.parametrize(("new", "past"), [(1, 0), (1, 1), (100, 0), (1, 100), (100, 40)])
@pytest.mark.parametrize("total", ["Z", "A"])
def test_a_past_and_a_batch_grow_with_their_total_although_no_name_says_so(new, past, total):
    model = parse(
        f"g (int64[B, A] x, int64[B, {total}] m, float[B, P, 8] k, float[B, P, 8] v) => (float y)"
        "{ y = Neg(k) }"
    )
    target = {"x": (1, new), "m": (1, new + past), "k": (1, past, 8), "v": (1, past, 8)}
    valid = [
        (*shapes["x"], shapes["k"][1])
        for _, shapes in other_shapes(model, target)
        if shapes["k"] == shapes["v"]
        and shapes["m"] == (shapes["k"][0], shapes["x"][1] + shapes["k"][1])
        and shapes["x"][0] == shapes["k"][0]
    ]
    assert any(min(sizes) > 1 for sizes in valid)


def test_equal_axes_come_apart_at_a_small_size():
    found = [
        s["x"] for group, s in other_shapes(IMAGE, {"x": (8, 3, 640, 640)}) if group == "unequal"
    ]
    assert found == [(2, 3, 61, 62), (2, 3, 56, 64), (2, 3, 64, 128)]


def test_a_costly_model_gets_a_quarter_of_the_work_as_its_ragged_size():
    first = {}
    for group, shapes in other_shapes(IMAGE, {"x": (1, 3, 2048, 2048)}, is_costly=True):
        first.setdefault(group, shapes["x"])
    assert (first["ragged"], first["small"]) == ((1, 3, 1021, 1021), (3, 3, 283, 283))


@pytest.mark.parametrize(
    ("declared", "is_picture"),
    [
        ("float[1, 3, 32, 32] x", True),
        ("float[1, 32, 32, 3] x", True),
        ("float[3, 32, 32] image", True),
        ("float[1, 3, 32, 32] pixel_values", False),
        ("float[1, 4, 32, 32] x", False),
        ("float[3, 32, 32] x", False),
    ],
)
def test_pictures_lie_between_zero_and_one(declared, is_picture):
    model = parse(f"g ({declared}) => (float y) {{ y = Neg({declared.split()[-1]}) }}")
    (array,) = make_feed(model, resolve_sizes(model), {}).values()
    assert (0 <= array.min() < 0.01 and 0.99 < array.max() < 1) == is_picture


GRAPH = parse(
    """g (float[n, 4] x, int64[2, e] edges, int64[n] segments, float[s, 4] u) => (float[e, 4] y)
    <int64 zero = {0}> {
        own = Gather(u, segments)
        h = Add(x, own)
        sources = Gather(edges, zero)
        y = Gather(h, sources)
    }"""
)


def test_indices_span_the_rows_of_another_input_and_stay_within_them_when_cut():
    sizes = resolve_sizes(GRAPH, dims={"n": 500, "e": 9000, "s": 20})
    feed = make_feed(GRAPH, sizes, {})
    assert (feed["edges"].max(), feed["segments"].max()) == (499, 19)
    for _, shapes in other_shapes(GRAPH, sizes.shapes):
        if shapes["x"][0] == shapes["segments"][0]:
            cut = resize_feed(GRAPH, feed, shapes)
            assert (np.diff(cut["segments"]) >= 0).all()
            run(GRAPH, cut)
