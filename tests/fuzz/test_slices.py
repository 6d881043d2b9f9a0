"""A slice that is pushed back through a drawn chain gives that part of the original's output."""

import numpy as np
import pytest

from onnx_memopt.analysis.wanted import WHOLE, Wanted
from onnx_memopt.passes.canonicalise.narrowing import narrowed
from tests.fuzz.differences import sizes_of
from tests.fuzz.graphs import Chain
from tests.helpers import session

PICKS = [slice(-1, None), slice(None, 1), slice(None, 3), slice(-2, None), slice(1, 4, 2)]


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 600), marks=pytest.mark.slow)])
def test_a_pushed_slice_is_that_part_of_the_whole(seeds):
    pushed = 0
    for seed in seeds:
        chain = Chain(seed)
        if chain.last is None or chain.real is np.float16:  # where it rounds depends on neighbours
            continue
        model = chain.model()
        original, name = session(model), model.graph.outputs[0].name
        feeds = [trial.feed for trial in chain.trials if trial.special is None and trial.gain == 1]
        wholes = [original.run([name], feed)[0] for feed in feeds]
        for axis in range(wholes[0].ndim if wholes else 0):
            picks = (*[WHOLE] * axis, chain.random.choice(PICKS))
            result = narrowed(model, Wanted({name: picks}), sizes_of(feeds[0]))
            pushed += result.graph.outputs[0].producer().inputs[0].producer().op_type != "Slice"
            running = session(result)
            for feed, whole in zip(feeds, wholes, strict=True):
                got, error = running.run([name], feed)[0], f"seed {seed}, {picks}: {chain.lines}"
                largest = np.abs(whole[np.isfinite(whole)].astype(float)).max(initial=0)
                np.testing.assert_allclose(
                    got, whole[picks], 0, 1e-4 * largest, True, error, strict=True
                )
    assert pushed > len(seeds) / 2
