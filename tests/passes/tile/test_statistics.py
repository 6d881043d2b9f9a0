"""A chain of statistics costs passes over the tiles, and not the widest map."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.passes import TilePass
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.region import keeping_inputs
from onnx_memopt.passes.tile.rewrite import apply_region
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use
from tests.tiling import forced_tilings, regions

WIDTHS = [16, 128, 32, 16, 16]


def group_norms(shape="N, 16, H, W"):
    """A convolution and a group norm, as PyTorch exports it, four times over."""
    lines = []
    weights = {"groups": np.array([0, 8, -1]), "ones": np.ones(8, np.float32), "bias": (8,)}
    for i, (before, width) in enumerate(itertools.pairwise(WIDTHS)):
        lines.append(f"""
            c{i} = Conv<pads = [{i % 2}, 0, {i % 2}, 0]>(v{i}, w{i}) g{i} = Reshape(c{i}, groups)
            n{i} = InstanceNormalization(g{i}, ones, bias) s{i} = Shape(c{i})
            r{i} = Reshape(n{i}, s{i}) m{i} = Mul(r{i}, scale{i}) a{i} = Add(m{i}, shift{i})
            v{i + 1} = Relu(a{i})""")
        weights |= {f"scale{i}": (width, 1, 1), f"shift{i}": (width, 1, 1) if i else (1,)}
        weights[f"w{i}"] = (width, before, 1 + 2 * (i % 2), 1)
    text = f"g (float[{shape}] v0) => (float[{shape}] v4) {{ {' '.join(lines)} }}"
    return parse(text, weights)


def test_the_smaller_inputs_are_kept_first_and_each_choice_is_right():
    feeds = [{"v0": signal(2, 16, 24, 5)}, {"v0": signal(1, 16, 7, 9)}]
    found = []
    for choice in range(3):
        model = group_norms()
        timeline, shapes, region = next(
            each for each in regions(model, feeds[0], 0, None) if len(each[2].stages) == 5
        )
        region = keeping_inputs(Grower(timeline, shapes), region)[choice]
        found.append({value.name for stage in region.stages for value in stage.exports})
        apply_region(model, timeline, shapes, region, [4] * 5, moves_filters=True)
        model.graph.sort()
        assert_same_outputs(group_norms(), model, feeds)
    assert found == [{"c2", "c3", "v4"}, {"c1", "c2", "c3", "v4"}, {"c0", "c1", "c2", "c3", "v4"}]


def test_the_widest_map_never_exists():
    model, feed = group_norms("1, 16, 256, 256"), {"v0": signal(1, 16, 256, 256)}
    assert TilePass(max_slowdown=2)(model).modified
    assert_same_outputs(group_norms(), model, [feed])
    assert most_in_use(model, feed) < feed["v0"].nbytes * max(WIDTHS) / WIDTHS[0]


@pytest.mark.parametrize(
    ("sides", "channels"), [((24,), 8), ((12, 5), 4), ((12, 5), 8), ((6, 4, 5), 8)]
)
def test_a_tile_is_scaled_once_for_the_norm_and_its_affine(sides, channels):
    shape = ", ".join(["N", str(channels), *"DHW"[: len(sides)]])
    text = f"""g (float[{shape}] x) => (float[{shape}] y) {{
        g = Reshape(x, groups) n = InstanceNormalization(g, gain, bias) s = Shape(x)
        r = Reshape(n, s) m = Mul(r, scale) y = Add(m, shift) }}"""
    weights = {"groups": np.array([0, 4, -1]), "gain": (4,), "bias": (4,)}
    model = parse(text, weights | dict.fromkeys(("scale", "shift"), (channels, *[1] * len(sides))))
    feeds = [{"x": signal(2, channels, *sides)}, {"x": signal(3, channels, *sides[::-1])}]
    tilings = forced_tilings(model, feeds[0], span=range(6))
    tiled = next(each for each, region in tilings if len(region.stages) == 2)
    assert_same_outputs(model, tiled, feeds)
    *_, body = (node.attributes["body"].value for node in tiled.graph if node.op_type == "Scan")
    floats = [node.op_type for node in body if node.outputs[0].dtype == ir.DataType.FLOAT]
    assert (floats.count("Mul"), floats.count("Add")) == (1, 1)
