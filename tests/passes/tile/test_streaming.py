"""Loops that carry rows, and loops that read the stacks of others."""

import random

import numpy as np
import pytest

from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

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


def states_of(model):
    return sum(len(node.inputs) - 1 for node in model.graph if node.op_type == "Scan")


@pytest.mark.parametrize("nodes", NETWORKS.values(), ids=NETWORKS)
def test_carried_rows_keep_the_values(nodes):
    model = parse(f"g (float[N, 4, H, W] x0) => (float[N, 4, ?, ?] y) {{ {nodes} }}", WEIGHTS)
    states = 0
    for seed in range(8):
        rng = random.Random(seed)
        for tiled, _ in forced_tilings(model, FEEDS[0], units=rng.choice([1, 2, 7]), rng=rng):
            assert_same_outputs(model, tiled, FEEDS, share=1e-5)
            states += states_of(tiled)
    assert bool(states) == ("pads" in nodes)
