import random

import pytest

from onnx_memopt.passes import TilePass
from tests.helpers import assert_same_outputs
from tests.passes.tile.random_graphs import image_case, token_case
from tests.tiling import count_scans, forced_tilings


def seeds(quick, thorough):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough)]
    return [*range(quick), *slow]


@pytest.mark.parametrize("make", [image_case, token_case])
@pytest.mark.parametrize("seed", seeds(20, 100))
def test_any_region_keeps_the_values(make, seed):
    model, feeds = make(seed)
    rng = random.Random(seed)
    tiled = 0
    for index in (0, rng.randrange(len(model.graph)), -1):
        for copy, _ in forced_tilings(model, feeds[0], index, units=rng.randint(1, 4)):
            assert_same_outputs(model, copy, feeds)
            tiled += 1
    assert tiled


@pytest.mark.parametrize("make, scale", [(image_case, 8), (token_case, 24)])
@pytest.mark.parametrize("batch", seeds(1, 4))
def test_squeezed_graphs_keep_the_values(make, scale, batch):
    tiled = 0
    for seed in range(6 * batch, 6 * batch + 6):
        model, feeds = make(seed, scale)
        result = model.clone()
        shapes = {name: array.shape for name, array in feeds[0].items()}
        outcome = TilePass(shapes=shapes, budget="1MiB", max_slowdown=100)(result)
        assert outcome.modified == (count_scans(result) > 0)
        assert_same_outputs(model, result, feeds)
        tiled += outcome.modified
    assert tiled
