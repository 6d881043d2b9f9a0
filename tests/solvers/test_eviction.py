import math

import pytest

from onnx_memopt.solvers.dataflow import FlowStep, peak_bytes
from onnx_memopt.solvers.eviction import plan_evictions, replay
from onnx_memopt.solvers.eviction_costs import Uses
from tests.solvers.dataflows import flow_of, random_flow, training_chain


def play(flow, budget, most_seconds=math.inf):
    runs = plan_evictions(Uses(flow, range(len(flow.blocks))), budget, most_seconds)
    return runs and replay(flow, runs)


def peak(played):
    return peak_bytes(played.flow, range(len(played.runs)))


def repeated(played):
    return [run.block for run in played.runs if run.renews is not None]


def idle_pair(first, second):
    """Tensors 0 and 1 wait while 2 is the peak; then each is read, 1 last."""
    steps = [
        first,
        second,
        FlowStep((), (2,)),
        FlowStep((2,), (3,)),
        FlowStep((3, 0), (4,)),
        FlowStep((4, 1), (5,)),
    ]
    return flow_of(steps, [10, 10, 15, 1, 1, 1], {5})


@pytest.mark.parametrize("layers", [16, 64, 256])
def test_a_chain_keeps_a_square_root_for_one_more_forward_pass(layers):
    budget = 2 * math.isqrt(layers) + 1
    played = play(training_chain(layers), budget)
    assert peak(played) <= budget
    assert played.added_seconds <= layers


def test_nothing_is_repeated_when_everything_fits():
    assert repeated(play(training_chain(16), 17)) == []


def test_the_cheaper_tensor_is_dropped():
    cheap, dear = {"seconds": 1.0}, {"seconds": 9.0}
    assert repeated(
        play(idle_pair(FlowStep((), (0,), **cheap), FlowStep((), (1,), **dear)), 26)
    ) == [0]
    assert repeated(
        play(idle_pair(FlowStep((), (0,), **dear), FlowStep((), (1,), **cheap)), 26)
    ) == [1]


def test_what_cannot_be_repeated_is_kept_however_cheap():
    flow = idle_pair(FlowStep((), (0,), repeatable=False), FlowStep((), (1,), seconds=9.0))
    assert repeated(play(flow, 1)) == [1]


def test_a_view_is_dropped_with_its_buffer_and_made_again_after_it():
    steps = [
        FlowStep((), (0,)),
        FlowStep((0,), (1,)),
        FlowStep((), (2,)),
        FlowStep((2,), (3,)),
        FlowStep((3, 1), (4,)),
    ]
    played = play(flow_of(steps, [10, 0, 10, 1, 1], {4}, [0, 0, 2, 3, 4]), 12)
    assert repeated(played) == [0, 1]
    assert peak(played) == 12


def test_a_small_input_is_held_in_place_of_a_large_result():
    steps = [FlowStep((), (0,), seconds=100.0), FlowStep((0,), (1,), seconds=1.0)]
    steps += [FlowStep((), (2,)), FlowStep((2,), (3,)), FlowStep((3, 1), (4,))]
    played = play(flow_of(steps, [2, 20, 20, 1, 1], {4}), 24)
    assert repeated(played) == [1]
    assert peak(played) == 23


def test_gives_up_beyond_the_time_allowed():
    assert play(training_chain(64), 17, most_seconds=10) is None


def test_random_flows_compute_the_same_outputs_and_repeat_only_what_may_be():
    def outputs(flow, names):
        values = {}
        for step, name in zip(flow.steps, names, strict=True):
            arguments = tuple(values[tensor] for tensor in step.reads)
            values.update((t, hash((name, i, arguments))) for i, t in enumerate(step.writes))
        return {values[tensor] for tensor in flow.outputs}

    lowered = 0
    for seed in range(150):
        flow = random_flow(seed, 30)
        before = peak_bytes(flow, range(30))
        if played := play(flow, before * 3 // 4):
            assert outputs(played.flow, [r.block for r in played.runs]) == outputs(flow, range(30))
            assert all(flow.steps[block].repeatable for block in repeated(played))
            lowered += peak(played) < before
    assert lowered > 100
