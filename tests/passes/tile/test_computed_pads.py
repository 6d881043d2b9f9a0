"""Padding that makes up for a stride, as audio codecs and ports of TensorFlow compute it."""

import random

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.ops.dims import dim, maximum, unknown
from onnx_memopt.ops.remainders import remainder_range
from onnx_memopt.target.control import trip_count
from tests.fuzz.differences import assert_shapes_hold, sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import finest_stream, forced_tilings, random_stream


def layer(name, source, taps, stride, mode):
    """Causal, and filled up to a whole frame."""
    text = f"""
        @length = Shape<start = 2>({source})
        @span = Sub(@length, @stride)
        @real = Cast<to = 1>(@span)
        @steps = Div(@real, @divisor)
        @frames = Add(@steps, one)
        @rounded = Ceil(@frames)
        @count = Cast<to = 7>(@rounded)
        @filled = Mul(@count, @stride)
        @extra = Sub(@filled, @length)
        @pads = Concat<axis = 0>(@before, zeros, @extra)
        @padded = Pad<mode = "{mode}">({source}, @pads)
        {name} = Conv<strides = [{stride}]>(@padded, @filters)"""
    weights = {
        "stride": np.array([stride]),
        "divisor": np.array(stride, np.float32),
        "before": np.array([0, 0, taps - stride]),
        "filters": (1, 1, taps),
    }
    return text.replace("@", f"{name}_"), {f"{name}_{key}": each for key, each in weights.items()}


def codec(*layers, mode="constant"):
    text, weights = "", {"one": np.array(1, np.float32), "zeros": np.array([0, 0])}
    for index, (taps, stride) in enumerate(layers):
        lines, own = layer(f"v{index + 1}", f"v{index}", taps, stride, mode)
        text, weights = text + lines, weights | own
    return parse(f"g (float[B, 1, T] v0) => (float[B, 1, ?] v{len(layers)}) {{ {text} }}", weights)


def feeds(*lengths):
    return [{"v0": signal(1, 1, length)} for length in lengths]


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_a_loop_along_time_passes_them(mode, seed):
    model = codec((7, 1), (4, 2), (3, 1), (10, 5), mode=mode)
    stream = finest_stream if seed is None else lambda s: random_stream(s, random.Random(seed))
    ((tiled, region),) = forced_tilings(model, feeds(600)[0], units=12, stream=stream)
    assert sum(node.op_type == "Pad" for node in region.placements) == 4
    assert not any(node.op_type in ("Pad", "Conv") for node in tiled.graph)
    assert_same_outputs(model, tiled, feeds(600, *range(591, 600), 1777, 131, 23))


def test_the_halo_allows_for_any_remainder():
    model = codec((8, 8), (3, 1))
    ((tiled, _),) = forced_tilings(model, feeds(800)[0], units=8)
    assert_same_outputs(model, tiled, feeds(*range(793, 802)))
    (scan,) = (node for node in tiled.graph if node.op_type == "Scan")
    for feed in feeds(*range(793, 801)):
        assert trip_count(scan, infer_shapes(tiled, sizes_of(feed))) > 4


def test_an_amount_beyond_the_halo_gives_one_tile():
    text = """g (float[B, 1, T] v0) => (float[B, 1, ?] y) {
        length = Shape<start = 2>(v0) lack = Sub(full, length) pads = Concat<axis = 0>(zeros, lack)
        padded = Pad(v0, pads) y = Conv(padded, taps) }"""
    model = parse(text, {"full": np.array([100]), "zeros": np.zeros(5, int), "taps": (1, 1, 3)})
    ((tiled, _),) = forced_tilings(model, feeds(98)[0], units=16)
    assert_same_outputs(model, tiled, feeds(*range(93, 106), 40))


@pytest.mark.parametrize(
    "amount",
    [
        lambda n: -n % 64,
        lambda n: (7 - n % 7) % 7,
        lambda n: maximum(-n % 4 - 1, 0),
        lambda n: (n + 31) // 32 * 32 - n,
        lambda n: (n // 5 + 1) * 5 - n,
        lambda n: ((n + 3) // 4 * 4 + 3 - n) // 2,
    ],
)
def test_the_range_of_a_remainder(amount):
    amounts = [amount(dim(n)).value for n in range(200)]
    assert remainder_range(amount(unknown(64))) == (min(amounts), max(amounts))


def test_lengths_that_float32_rounds_keep_their_shapes():
    long = {"v0": np.zeros((1, 1, 2**24 + 2), np.float32)}
    assert_shapes_hold(codec((1, 1)), [*feeds(9), long])
