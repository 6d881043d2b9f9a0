"""Models with a cache, and further sizes."""

import pytest

from onnx_memopt import InputError, optimize
from onnx_memopt.analysis.sizes import resolve_sizes, step_dims, with_dims
from onnx_memopt.validate.feeds import make_feed
from onnx_memopt.validate.race import Race
from onnx_memopt.validate.reference import Reference
from tests.decoders import decoder, merged_decoder
from tests.helpers import parse, run


def prompt_and_step(model, **given):
    prompt = resolve_sizes(model, **given)
    return prompt, with_dims(model, prompt, step_dims(model, prompt), {})


@pytest.mark.parametrize("form", ["plain", "standard", "grouped"])
def test_a_cache_is_known_by_its_structure(form):
    model = decoder(form)
    prompt, step = prompt_and_step(model)
    assert [*prompt.shapes.values()] == [(1, 1024), (1, 1024), (1, 2, 0, 16), (1, 2, 0, 16)]
    assert [*step.shapes.values()] == [(1, 1), (1, 1024), (1, 2, 1023, 16), (1, 2, 1023, 16)]
    assert run(model, make_feed(model, step, {}))[1].shape == (1, 2, 1024, 16)


def test_a_mask_covers_the_past_whatever_its_axis_is_called():
    prompt, step = prompt_and_step(decoder(), dims={"S": 30, "P": 5})
    assert (prompt.shapes["mask"], step.shapes["mask"]) == ((1, 35), (1, 35))


def test_a_merged_decoder_steps_in_its_other_branch_with_the_same_context():
    prompt, step = prompt_and_step(merged_decoder(), dims={"seq": 9, "encoder_seq": 70})
    assert (prompt.values, step.values) == ({"switch": (0,)}, {"switch": (1,)})
    assert [shape[1] for shape in [*step.shapes.values()][:3]] == [1, 70, 8]


def test_inputs_that_are_merely_joined_are_no_cache():
    model = parse("""g (float[B,T,8] a, float[B,T] mask) => (float[B,U,8] y)
        { b = Tanh(a)  y = Concat<axis=1>(a, b) }""")
    sizes = resolve_sizes(model)
    assert (sizes.shapes["a"], step_dims(model, sizes)) == ((16, 512, 8), {})


def test_a_result_that_is_slow_only_at_a_further_size_is_dropped(monkeypatch):
    def race(self, child, trial, limit):
        ratio = 3.0 if trial.group == "S=7" and limit else 1.0
        return Race(ratio, ratio, ratio, 1.0, ratio, 3)

    monkeypatch.setattr(Reference, "_race", race)
    report = optimize(
        decoder(), dims={"S": 1500}, also_at=[{"S": 7}], passes="no-pattern", max_slowdown=2
    ).report
    assert not report.rewritten
    assert any("3.00 times the time at S=7" in note for note in report.notes)
    assert [(each.description, each.shapes["mask"]) for each in report.also_at] == [
        ("one token with a full cache", (1, 1500)),
        ("S=7", (1, 7)),
    ]
    assert any(each.sizes.startswith("ids 1x1, mask 1x1500") for each in report.comparisons)


def test_a_further_size_must_name_a_dimension():
    with pytest.raises(InputError, match="no dynamic dimension 'tokens'"):
        optimize(decoder(), also_at=[{"tokens": 1}], verify=False, measure=False)
