"""An original of fixed shape that does not fit in memory."""

import pytest

from onnx_memopt import optimize
from onnx_memopt.cli import main
from onnx_memopt.report.summary import UNCHECKED
from onnx_memopt.units import MIB
from onnx_memopt.validate import child, reference
from tests.files import MLP, proto, write

FIXED = MLP.replace("N,", "65536,")
"""Each of its two intermediates takes 256 MiB."""


@pytest.fixture(autouse=True)
def little_memory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (child, reference):
        monkeypatch.setattr(module, "available_bytes", lambda: 200 * MIB)


@pytest.mark.slow
def test_it_runs_in_pieces_and_the_result_is_measured():
    report = optimize(proto(FIXED)).report
    assert report.rewritten and report.after.peak_bytes < 100 * MIB
    assert report.before.peak_bytes is None and "a run in pieces" in report.notes[0]
    assert report.comparisons[0].sizes == "65536x8" and report.largest_error < 1e-5


@pytest.mark.slow
def test_a_wrong_model_is_caught_that_way(tmp_path, capsys):
    write(proto(FIXED), tmp_path / "a.onnx")
    wrong = proto(FIXED.replace("Tanh", "Softsign"))
    optimize(wrong, verify=False, measure=False).save("b.onnx")
    assert main(["verify", "a.onnx", "b.onnx", "--no-measure"]) == 1
    assert "output 'y' differs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_result_that_does_not_fit_either_is_called_unchecked():
    report = optimize(proto(FIXED), passes="weights", measure=False).report
    assert UNCHECKED in report.notes and report.largest_error is None


def test_without_any_reference_that_is_said_even_when_quiet(tmp_path, capsys):
    with_text = FIXED.replace("8] x", "8] x, string[1] word")
    write(proto(with_text), tmp_path / "a.onnx")
    assert main(["a.onnx", "-o", "b.onnx", "--no-measure", "-q"]) == 0
    assert capsys.readouterr().err == f"onnx-memopt: {UNCHECKED}\n"
    assert main(["verify", "a.onnx", "b.onnx", "--no-measure"]) == 2
    assert "no outputs could be compared: the original does not fit" in capsys.readouterr().err
