"""What may excuse a difference, and what may not."""

import json

import numpy as np
import pytest

from onnx_memopt.cli import main
from tests.files import proto, write
from tests.helpers import signal


@pytest.fixture
def verify(tmp_path):
    def verify(text, right, wrong, x, *flags, **weights):
        """The exit status and summary of `verify`, where `wrong` replaces `right` in one model."""
        assert right in text
        a, b = (
            str(write(proto(each, weights), tmp_path / name))
            for each, name in ((text, "a.onnx"), (text.replace(right, wrong), "b.onnx"))
        )
        np.savez(feed := tmp_path / "feed.npz", x=x)
        summary = tmp_path / "summary.json"
        flags = (f"--inputs={feed}", f"--json={summary}", "--no-measure", *flags)
        return main(["verify", a, b, *flags]), json.loads(summary.read_text())

    return verify


@pytest.mark.parametrize("flags", [(), ("--rtol=1e-3",)])
def test_a_banned_class_hides_no_error(verify, flags):
    text = """g (float[20, 4] x) => (float[20, 4] y) <float[4] bias = {-1e9, 0, 0, 0}> {
        y = Add(x, bias)
    }"""
    status, summary = verify(text, "0, 0}", "0, 0.5}", signal(20, 4), *flags)
    assert status == 1 and "differs by 0.5" in summary["mismatch"]


LABELS = """g (float[20, 4] x) => (int64[20] y)
<float[4] bias = {0, 0, 0, 0}, int64[4] names = {10, 20, 30, 40}> {
    shifted = Add(x, bias)
    scores = Softmax(shifted)
    best = ArgMax<axis = 1, keepdims = 0>(scores)
    y = Gather(names, best)
}"""


def scores(*first_row):
    return np.array([first_row, *[[2.1, 0.1, 0.2, 0.3]] * 19], np.float32)


@pytest.mark.parametrize("flags", [(), ("--rtol=0.9",)])
def test_one_label_of_twenty_is_a_mismatch(verify, flags):
    status, summary = verify(LABELS, "0, 0}", "0, 0.002}", scores(0.1, 0.1, 0.701, 0.7), *flags)
    assert status == 1 and "differs in 1 of its values" in summary["mismatch"]


def test_a_tied_label_may_change_and_is_counted(verify, capsys):
    status, summary = verify(LABELS, "0, 0}", "0, 2e-7}", scores(0.1, 0.1, 0.7, 0.7))
    assert (status, summary["comparisons"][0]["tied_labels"]) == (0, 1)
    assert "but for 1 of the labels" in " ".join(capsys.readouterr().out.split())


def test_a_tied_label_may_not_become_a_third_one(verify):
    assert verify(LABELS, "{0, 0,", "{0, 1,", scores(0.1, 0.1, 0.7, 0.7))[0] == 1


PIXELS = """g (float[20, 4] x) => (uint8[20, 4] y) <float bias = {0}> {
    twice = Add(x, x)
    shifted = Add(twice, bias)
    whole = Round(shifted)
    y = Cast<to = 2>(whole)
}"""


@pytest.mark.parametrize(("bias", "status"), [("{1e-6}", 0), ("{-1}", 1)])
def test_rounded_values_may_differ_only_at_a_half(verify, bias, status):
    assert verify(PIXELS, "{0}", bias, scores(2.25, 1.1, 1.1, 1.1) + 1)[0] == status


SUM = """g (float[1, 1, 2000000] x) => (float[1, 1, 1] y)
<int64[1] last = {2}, int64[1] end = {-1}, int64[1] all = {2000000},
int64 axis = {2}, float k = {1}> {
    sums = CumSum(x, axis)
    total = Slice(sums, end, all, last)
    y = Mul(total, k)
}"""


@pytest.mark.parametrize(("factor", "status"), [("{1}", 0), ("{1.1}", 1)])
def test_a_result_that_is_nearer_the_true_value_is_right(verify, factor, status):
    in_order = SUM[SUM.index("{1}") : SUM.index("    y =")]
    exact = f"""{factor}> {{
        wide = Cast<to = 11>(x)
        sum = ReduceSum(wide, last)
        total = Cast<to = 1>(sum)
    """
    found, summary = verify(SUM, in_order, exact, np.full((1, 1, 2_000_000), 0.1, np.float32))
    assert found == status and summary["largest_error"] > 1e-3
    assert any("float64" in note for note in summary["notes"]) == (status == 0)


def test_quantisers_that_the_runtime_no_longer_merges_are_no_noise(verify):
    text = """g (float[64, 8] x) => (float[64, 8] y)
    <float coarse = {0.25}, float fine = {0.02}, uint8 zero = {128}> {
        a = QuantizeLinear(x, coarse, zero)
        b = DequantizeLinear(a, coarse, zero)
        c = QuantizeLinear(b, fine, zero)
        d = DequantizeLinear(c, fine, zero)
        y = Neg(d)
    }"""
    apart = "minus = Neg(b) plus = Neg(minus) c = QuantizeLinear(plus,"
    assert verify(text, "c = QuantizeLinear(b,", apart, signal(64, 8))[0] == 1
