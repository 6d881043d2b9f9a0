"""Loops that carry rows, and loops that read the stacks of others."""

import functools
import random

import numpy as np
import pytest

from onnx_memopt.graph.editing import remove_unused_weights
from onnx_memopt.passes.tile.segments import (
    can_stream,
    segment_of,
    segments_from,
    stream_of,
    with_skip_remade,
)
from onnx_memopt.target.control import carried_count
from tests.fuzz.differences import load
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import profile
from tests.tiling import finest_stream, forced_tilings, picks_from_stacks, random_stream

SAME = "Conv<pads = [1, 1, 1, 1]>"
POOL = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>"
NETWORKS = {
    "a chain": " ".join(f"x{i + 1} = {SAME}(x{i}, w)" for i in range(7)) + " y = Tanh(x7)",
    "no padding": "a = Conv(x0, w) b = Conv<strides = [2, 1]>(a, w) c = Sin(b) y = Conv(c, w)",
    "reflection": f"""a = Pad<mode = "reflect">(x0, pads) b = Conv(a, w) c = {SAME}(b, w)
        d = Pad<mode = "reflect">(c, pads) e = Conv(d, w) y = Add(e, b)""",
    "a U-Net": f"""a = {SAME}(x0, w) b = {POOL}(a) c = {SAME}(b, w) d = {POOL}(c) e = {SAME}(d, w)
        f = Resize<mode = "linear">(e, "", twice) h = Add(f, c) i = {SAME}(h, w)
        j = ConvTranspose<strides = [2, 2], pads = [1, 1, 0, 0]>(i, w) k = Add(j, a)
        y = {SAME}(k, w)""",
    "a statistic": f"""a = {SAME}(x0, w) b = {SAME}(a, w) c = InstanceNormalization(b, v, v)
        d = {SAME}(c, w) e = {SAME}(d, w) y = Add(e, a)""",
}
WEIGHTS = {
    "w": (4, 4, 3, 3),
    "v": (4,),
    "pads": np.array([0, 0, 1, 1] * 2),
    "twice": np.float32([1, 1, 2, 2]),
}
FEEDS = [{"x0": signal(n, 4, h, w)} for n, h, w in ((1, 64, 40), (2, 148, 36), (1, 12, 12))]


def network(nodes, weights=None):
    model = parse(
        f"g (float[N, 4, H, W] x0) => (float[N, 4, ?, ?] y) {{ {nodes} }}",
        WEIGHTS | (weights or {}),
    )
    remove_unused_weights(model.graph.initializers.values())
    return model


def along_rows(model, **options):
    """The tiling that cuts the height."""
    tilings = forced_tilings(model, FEEDS[0], **options)
    return next(
        tiled
        for tiled, region in tilings
        if {cut.axis for cut in region.stages[0].made.values()} == {2}
    )


def states_of(model):
    return sum(map(carried_count, model.graph))


@pytest.mark.parametrize("nodes", NETWORKS.values(), ids=NETWORKS)
def test_carried_rows_keep_the_values(nodes):
    model = network(nodes)
    states = 0
    for seed in range(8):
        rng = random.Random(seed)
        units, stream = rng.choice([1, 2, 7]), functools.partial(random_stream, rng=rng)
        for tiled, _ in forced_tilings(model, FEEDS[0], units=units, stream=stream):
            assert_same_outputs(model, tiled, FEEDS, share=1e-5)
            states += states_of(tiled)
    assert bool(states) == ("pads" in nodes)


def test_a_plain_chain_computes_no_row_twice():
    model = network(" ".join(f"x{i + 1} = {SAME}(x{i}, w)" for i in range(7)) + " y = Sin(x7)")

    def repeated_rows(result, height):
        """Beyond those of the original, by the bytes that the convolutions write."""
        feed = {"x0": signal(1, 4, height, 8)}
        before, after = (
            sum(kernel.output_bytes for kernel in profile(each, feed) if kernel.op_type == "Conv")
            for each in (model, result)
        )
        return (after - before) * 7 * height / before

    with_halos = along_rows(model, units=8)
    carrying = along_rows(model, units=8, stream=finest_stream)
    # Only the first convolution keeps a halo, and the first trips are a fixed cost.
    trips = profile(carrying, {"x0": signal(1, 4, 400, 8)})
    assert sum(kernel.op_type == "Sin" for kernel in trips) == 400 // 40 + 1
    assert repeated_rows(carrying, 800) - repeated_rows(carrying, 400) == 2 * 400 // 40
    assert repeated_rows(with_halos, 800) - repeated_rows(with_halos, 400) == 7 * 14 * 400 // 40


@pytest.mark.parametrize("stream", [finest_stream, lambda _: None], ids=["carried", "halos"])
def test_a_result_between_two_loops_is_never_joined(stream):
    model = network(f"a = {SAME}(x0, w) b = {SAME}(a, w) c = {SAME}(b, w) y = {SAME}(c, w)")
    first = along_rows(model, seed_index=1, span=range(2), stream=stream)
    count = len(first.graph)
    both = along_rows(first, span=range(count - 2, count), stream=stream)
    assert_same_outputs(model, both, FEEDS)
    assert [
        node.outputs[0].name for node in picks_from_stacks(both) if node.graph is both.graph
    ] == ["y"]
    whole_bytes = FEEDS[0]["x0"].nbytes
    kernels = (each for each in profile(both, FEEDS[0]) if each.output_bytes >= whole_bytes)
    copies = [each.op_type for each in kernels if each.op_type not in ("Reshape", "Flatten")]
    assert copies == ["Scan", "Scan", "Gather"]


CHECKED = {
    "a divisor": "d = Cast<to = 6>(c) e = Cast<to = 6>(a) f = Div(e, d) y = Cast<to = 1>(f)",
    "a modulus": "d = Cast<to = 6>(c) e = Cast<to = 6>(a) f = Mod(e, d) y = Cast<to = 1>(f)",
    "an index": "d = Div(c, c) e = Cast<to = 7>(d) f = Gather(v, e) y = Add(f, a)",
}


@pytest.mark.parametrize("nodes", CHECKED.values(), ids=CHECKED)
def test_blank_rows_reach_no_operator_that_refuses_some_values(nodes):
    def last_four_together(stage):
        if not can_stream(stage):
            return None
        order = list(stage.placements)
        groups = [*([node] for node in order[:-4]), order[-4:]]
        return stream_of(stage, [list(segments_from(stage, each))[-1] for each in groups])

    at_least_one = f"""x1 = {SAME}(x0, w) x2 = {SAME}(x1, w) a = {SAME}(x2, w)
        b = Abs(a) c = Add(b, one)"""
    model = network(f"{at_least_one} {nodes}", {"one": np.array(1, np.float32)})
    for stream in (finest_stream, last_four_together):
        assert_same_outputs(model, along_rows(model, units=1, stream=stream), FEEDS)


def test_a_shape_that_a_loop_reads_gives_no_warning():
    model = network(
        f"""a = {SAME}(x0, w) b = Pad(a, pads) c = Shape(a) d = Slice(b, origin, c)
        e = Add(a, d) f = Shape(e) h = Pad(e, pads) i = Slice(h, origin, f) y = Add(i, e)""",
        {"origin": np.zeros(4, np.int64)},
    )
    results = [tiled for tiled, _ in forced_tilings(model, FEEDS[0], stream=finest_stream)]
    assert {load(tiled)[1] for tiled in results} == {""}


def test_a_chain_hands_on_whole_tiles_and_does_its_arithmetic_before_the_loop():
    tiled = along_rows(network(NETWORKS["a chain"]), units=8, stream=finest_stream)
    body = next(node for node in tiled.graph if node.op_type == "Scan").attributes["body"].value
    assert not {"Add", "Sub", "Mul", "Min", "Max"} & {node.op_type for node in body}
    whole_tiles = [n for n in body if n.op_type == "Conv" and "Concat" in readers_of(n)]
    assert len(whole_tiles) >= 5


def readers_of(node):
    return {reader.op_type for reader in node.successors()}


def test_a_skip_is_remade_though_its_other_reader_shares_its_segment():
    def remade(stage):
        nodes = list(stage.placements)
        groups = [nodes[:2], *([node] for node in nodes[2:])]
        stream = stream_of(stage, [segment_of(stage, group) for group in groups])
        result = with_skip_remade(stage, stream, nodes[0].outputs[0])
        assert sum(result.carried.values()) < sum(stream.carried.values())
        return result

    model = network(NETWORKS["a U-Net"])
    assert_same_outputs(model, along_rows(model, units=2, stream=remade), FEEDS, share=1e-5)


def test_a_finer_segment_that_has_not_begun_reads_equal_rows_of_each_input():
    nodes = f"""a = {SAME}(x0, w) b = {POOL}(a) c = Conv<pads = [0, 1, 4, 1]>(b, long)
        d = Resize(c, "", twice) e = Concat<axis = 1>(a, d)
        y = Conv<pads = [1, 1, 0, 1]>(e, wide)"""
    model = network(nodes, {"wide": (4, 8, 2, 3), "long": (4, 4, 5, 3)})

    def stream(stage):
        *early, join, last = stage.placements
        groups = [*([node] for node in early), [join, last]]
        return (
            stream_of(stage, [segment_of(stage, g) for g in groups]) if can_stream(stage) else None
        )

    assert_same_outputs(model, along_rows(model, units=1, stream=stream), FEEDS)
