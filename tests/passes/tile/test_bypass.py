"""A decoder's prompt is cut by query rows, and its step runs no loop."""

import pytest

from onnx_memopt.analysis.sizes import resolve_sizes, step_dims, with_dims
from onnx_memopt.goal import Goal
from onnx_memopt.passes import TilePass
from onnx_memopt.target.estimate import estimate_peak
from tests.decoders import decoder, decoder_feed
from tests.helpers import assert_same_outputs


def operators_run(program):
    return {k.node.op_type for k in program.kernels}.union(
        *(operators_run(k.body) for k in program.kernels if k.body)
    )


@pytest.mark.parametrize("form", ["plain", "standard", "multi-head"])
def test_a_prompt_is_tiled_and_a_step_is_not(form):
    original, result = decoder(form), decoder(form)
    prompt = resolve_sizes(original, dims={"S": 3000})
    step = with_dims(original, prompt, step_dims(original, prompt), {})
    # The step of so small a model takes little longer than an If.
    TilePass.for_goal(Goal(prompt, max_slowdown=4, also_at=(step,)))(result)

    was, now = (estimate_peak(model, Goal(prompt)) for model in (original, result))
    assert now.peak_bytes < was.peak_bytes / 3
    assert "Scan" not in operators_run(estimate_peak(result, Goal(step)).program)
    sizes = [(1, 0), (1, 900), (5, 7), (1201, 0), (1100, 33), (700, 9, 2, 5), (700, 0, 2, 300)]
    assert_same_outputs(original, result, [decoder_feed(*each) for each in sizes])
