"""Faults that show only away from the target feed are planted, and must be caught."""

from collections import Counter
from dataclasses import replace

import psutil
import pytest

from onnx_memopt.pipeline.baseline import open_original, run_original
from onnx_memopt.validate.bench import Bench, open_bench
from onnx_memopt.validate.child import Child
from onnx_memopt.validate.job import Settings, Timing
from onnx_memopt.validate.numerics import Tolerance
from tests.files import proto, write


@pytest.fixture
def compare(tmp_path):
    def compare(text, right, wrong, **dims):
        """The reference for `text`, and how the model does in which `wrong` replaces `right`."""
        original = open_original(proto(text, {}), None, dims, None)
        bench = Bench(tmp_path, Settings())
        reference = run_original(original, bench, Tolerance(), measure=False, progress=print)
        other = write(proto(text.replace(right, wrong), {}), tmp_path / "other.onnx")
        return reference, reference.check(other), other

    return compare


def test_a_model_that_is_wrong_only_with_a_past_is_caught_whatever_the_names(compare):
    text = """g (float[1, A] x, float[1, P] p, float[1, Z] m) => (float[1, Y] y) {
        kept = Identity(p)
        all = Concat<axis = 1>(kept, x)
        y = Mul(all, m)
    }"""
    reference, check, other = compare(text, "Identity", "Neg", A=300, P=0, Z=300)
    assert "output 'y' differs" in check.problem and check.failed_trial.group == "grown"
    assert check.failed_trial.sizes == "x 1x97, p 1x7, m 1x104"
    assert reference.check(other, only=[check.failed_trial]).problem == check.problem
    assert reference.check(other, only=[reference.target]).problem is None


def test_a_model_that_mixes_rows_is_caught_from_a_batch_of_one(compare):
    text = """g (float[batch, 16] x) => (float[batch, 16] y) <int64[1] rows = {0}> {
        most = ReduceMax(x, rows)
        y = Add(x, x)
    }"""
    assert "at 3x16" in compare(text, "Add(x, x)", "Add(x, most)", batch=1)[1].problem


def test_a_model_that_takes_two_equal_axes_for_one_is_caught(compare):
    text = """g (float[1, 1, H, W] x) => (int64[1] y) { y = Shape<start = 2, end = 3>(x) }"""
    check = compare(text, "2, end = 3", "3, end = 4", H=96, W=96)[1]
    assert check.failed_trial.group == "unequal"


HALF = """g (float16[N, 8] x) => (float16[N, 8] y) <float most = {inf}> {
    wide = Cast<to = 1>(x)
    square = Mul(wide, wide)
    held = Min(square, most)
    root = Sqrt(held)
    y = Cast<to = 10>(root)
}"""


def test_a_model_that_is_wrong_only_on_large_float16_values_is_caught(compare):
    assert "with values up to 4096" in compare(HALF, "{inf}", "{65504}", N=1000)[1].problem


def test_large_values_are_lowered_until_the_original_stays_finite(compare):
    squares = HALF.replace("Sqrt", "Identity")
    reference, check, _ = compare(squares, "Min", "Min", N=1000)
    assert check.problem is None
    assert [c.sizes for c in check.comparisons] == [trial.sizes for trial in reference.outputs]
    assert check.comparisons[-1].sizes.endswith("with values up to 64")


def test_large_values_that_make_the_original_chaotic_neither_fail_nor_count(compare):
    text = """g (float16[N, 8] x) => (float16[N, 8] y) <float gain = {10.0}> {
        wide = Cast<to = 1>(x)
        angle = Mul(wide, gain)
        wave = Sin(angle)
        y = Cast<to = 10>(wave)
    }"""
    reference, check, _ = compare(text, "10.0", "10.0001", N=1000)
    assert check.problem is None and list(reference.outputs)[-1].group == "large"
    assert len(check.comparisons) == len(reference.outputs) - 1
    assert max(c.error for c in check.comparisons) < 2e-3


@pytest.mark.parametrize("has_room", [True, False])
def test_a_slow_model_runs_three_times_at_the_target_and_so_does_the_other(
    tmp_path, monkeypatch, has_room
):
    runs, ask, others = Counter(), Child._ask, {*psutil.Process().children()}

    def slow(self, request, *timeout):
        reply = ask(self, request, *timeout)
        runs[request.model_file.name, request.trial.group] += len(reply.timings)
        return replace(reply, timings=[Timing(10.0)] * len(reply.timings))

    monkeypatch.setattr(Child, "_ask", slow)
    monkeypatch.setattr(Child, "leaves_room_for_another", lambda self: has_room)
    original = open_original(write(proto(), tmp_path / "a.onnx"), None, {"N": 64}, None)
    original.also_at = [{"N": 2}]
    with open_bench(Settings()) as bench:
        reference = run_original(original, bench, Tolerance(), measure=True, progress=print)
        assert len({*psutil.Process().children()} - others) == has_room
        check = reference.check(write(proto(), tmp_path / "b.onnx"), limit=1.1)
    assert (check.problem, check.race.ratio, [*check.further_races]) == (None, 1, ["N=2"])
    for name in ("a.onnx", "b.onnx"):
        assert (runs[name, "target"], runs[name, "N=2"], runs[name, "ragged"]) == (3, 3, 1)
    assert {*psutil.Process().children()} <= others


@pytest.mark.parametrize("side", ["S", "32"])
def test_a_detector_that_finds_nothing_in_plain_pictures_is_shown_normalised_ones(compare, side):
    text = f"""g (float[1, 3, {side}, {side}] x) => (float[1, 3, {side}, {side}] y) {{
        dark = Neg(x)
        y = Relu(dark)
    }}"""
    assert compare(text, "y = Relu(dark)", "found = Relu(dark) y = Sqrt(found)")[1].problem
