import json
import subprocess

import onnx_ir as ir
import pytest

from onnx_memopt.cli import main
from onnx_memopt.units import MIB
from tests.halves import exact
from tests.helpers import parse

SIZES = ["--dim", "batch=16", "--dim", "sequence=512"]


@pytest.fixture
def attention(tmp_path):
    model = parse(
        """g(float[batch,sequence,32] x) => (float[batch,sequence,32] y) {
        q = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, t)
        [scores] e = Erf(s)  y = MatMul(e, x) }""",
        {"w": (32, 32)},
    )
    scopes = "['', 'encoder', 'encoder.attention', 'matmul']"
    model.graph[2].metadata_props["pkg.torch.onnx.name_scopes"] = scopes
    ir.save(model, path := tmp_path / "model.onnx")
    return path


def analysed(capsys, *words):
    assert main(["analyze", *map(str, words), "--json", "-"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_names_the_peak_without_running_or_writing_anything(attention, capsys, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    content = attention.read_bytes()
    found = analysed(capsys, attention, *SIZES, "--budget", "1GiB")
    estimate = found["estimate"]
    assert estimate["peak_node"] == {"name": "scores", "op_type": "Erf", "layer": "scores"}
    assert [(t["made_by"]["layer"], t["size_bytes"]) for t in estimate["alive"]] == [
        ("encoder.attention", 16 * MIB),
        ("scores", 16 * MIB),
    ]
    assert sum(estimate["parts"].values()) == estimate["peak_bytes"]
    assert [(g["dimension"], g["degree"]) for g in found["growth"]] == [
        ("batch", 1),
        ("sequence", 2),
    ]
    assert found["measured"] is None
    assert (list(attention.parent.iterdir()), attention.read_bytes()) == ([attention], content)


def test_more_fits_a_budget_after_optimising(attention, capsys):
    found = analysed(capsys, attention, *SIZES, "--dim", "batch=16", "--budget", "200MiB")
    assert [fit["dimension"] for fit in found["largest"]] == ["batch", "sequence"]
    assert all(fit["after"]["size"] > 2 * fit["before"]["size"] > 0 for fit in found["largest"])


def test_the_terminal_shows_the_assumed_sizes_and_the_growth(attention, capsys):
    assert main(["analyze", str(attention)]) == 0
    shown = capsys.readouterr().out
    for words in ("Assumed batch=", "Weights", "Activations", "Scratch", "quadratic in sequence"):
        assert words in shown


def test_names_stay_text_in_the_terminal(tmp_path, capsys):
    model = parse("g(float[n,8] x) => (float[n,8] y) { y = Exp(x) }")
    model.graph[0].name = "[bold]a[/red]\x1b[2J:smile:"
    model.graph.inputs[0].shape = ir.Shape(["[/n]\x07", 8])
    ir.save(model, tmp_path / "model.onnx")
    assert main(["analyze", str(tmp_path / "model.onnx"), "--budget", "1GiB"]) == 0
    shown = capsys.readouterr().out
    assert "[bold]a[/red]\\x1b[2J:smile:" in shown
    assert "linear in [/n]\\x07" in shown
    assert not {"\x1b", "\x07"} & set(shown)


def test_the_measured_peak_is_near_the_estimate(attention, capsys):
    found = analysed(capsys, attention, *SIZES, "--measure")
    assert found["estimate"]["peak_bytes"] == pytest.approx(found["measured"]["peak_bytes"], 0.2)


def test_sizes_that_depend_on_the_data_need_a_run(tmp_path, capsys):
    ir.save(parse("g(float[n,8] x) => (int64[2,k] y) { y = NonZero(x) }"), path := tmp_path / "m")
    assert main(["analyze", str(path)]) == 0
    assert "The estimate is too low" in capsys.readouterr().out
    assert analysed(capsys, path, "--measure")["estimate"]["unsized"] == []


@pytest.mark.slow
def test_advice_is_measured(attention, capsys):
    advice = analysed(capsys, attention, *SIZES, "--advise")["advice"]
    assert "options.enable_mem_pattern = False" in advice["code"]
    assert advice["peak_bytes"] < 0.8 * advice["default_peak_bytes"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--budget", "much"], "not an amount of memory"),
        (["--dim", "rows=3"], "'batch', 'sequence'"),
        (["--report", "{model}"], "already uses that file"),
    ],
)
def test_bad_input_gets_one_line(attention, capsys, words, cause):
    assert main(["analyze", str(attention), *(w.format(model=attention) for w in words)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_it_says_how_much_of_the_weights_is_exact_in_16_bits(tmp_path, capsys):
    text = "g (float[T, 512] x) => (float[T, 512] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    ir.save(
        parse(text, {"a": exact("a", (512, 512)), "b": (512, 512)}), path := tmp_path / "m.onnx"
    )
    assert analysed(capsys, path)["exact_in_16_bits_bytes"] == MIB
    assert main(["analyze", str(path)]) == 0
    assert "1.0 MiB of the float32 weights are exact in 16 bits" in capsys.readouterr().out


def test_the_callers_that_are_said_to_fit_do_and_one_more_does_not(attention, capsys):
    budget = ["--budget", "300MiB"]
    callers = analysed(capsys, attention, *SIZES, *budget)["callers"]["now"]
    peaks = [
        analysed(capsys, attention, *SIZES, "--concurrency", count)["estimate"]["peak_bytes"]
        for count in (callers, callers + 1)
    ]
    assert callers > 1 and peaks[0] <= 300 * MIB < peaks[1]
