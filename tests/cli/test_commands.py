import json
import os
import signal as signals
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from onnx_memopt import __version__
from onnx_memopt.cli import main
from onnx_memopt.pipeline.catalogue import PASSES
from tests.files import EXAMPLE, MLP, listing, proto, run_file, write
from tests.helpers import run, signal, weight

UNCHECKED = ["--no-verify", "--no-measure"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(proto(), tmp_path / "m.onnx")
    return tmp_path


def test_the_example_shrinks_with_only_an_output_given(folder, capsys):
    # The slowdown is lifted so that a busy machine cannot fail the test.
    assert main([str(EXAMPLE), "-o", "new/out.onnx", "--json=s.json", "--max-slowdown=3"]) == 0
    summary, printed = json.loads((folder / "s.json").read_text()), capsys.readouterr()
    assert summary["before"]["peak_bytes"] > 5 * summary["after"]["peak_bytes"]
    assert summary["plan"]["arena_bytes"] >= summary["plan"]["lower_bound_bytes"] > 0
    assert len(summary["comparisons"]) >= 3 and summary["largest_error"] < 1e-4
    assert "Assumed batch=16, sequence=512" in printed.out and "x lower" in printed.out
    assert "\ntile " in printed.out and "shrink-memory" not in printed.out
    assert listing(folder / "new") == ["out.onnx"]
    first, *steps = printed.err.splitlines()
    assert first.startswith("Sizes: 16x512 (assumed batch=16, sequence=512; set yours with")
    assert (steps[0], steps[-1]) == ("Running the original at 16x512", "Writing new/out.onnx")


def test_on_a_terminal_the_sizes_stay_and_the_steps_do_not(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["m.onnx", "-o", "out.onnx", *UNCHECKED]) == 0
    # Each step is erased before the next; only a finished line is safe from that.
    kept = [line.rpartition("\x1b[2K")[2] for line in capsys.readouterr().err.split("\n")]
    assert kept[0].startswith("Sizes: 4096x8 (assumed N=4096")
    assert not any("Running" in line for line in kept)


def test_a_missed_budget_still_writes_the_best_result(folder, capsys):
    flags = ["--budget", "1MiB", "--max-slowdown=100", "--quiet", *UNCHECKED]
    assert main(["m.onnx", "-o", "m.onnx", *flags]) == 3
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1
    assert "the budget of 1.0 MiB is not met" in printed.err and "in the way: " in printed.err
    feed = {"x": signal(1031, 8)}
    np.testing.assert_allclose(run_file("m.onnx", feed), run(proto(), feed), atol=1e-5)


def test_json_can_have_standard_output_and_a_report_is_written(folder, capsys):
    flags = ["--shape", "7x8", "--json", "-", "--report", "r.html", "--external-data", *UNCHECKED]
    assert main(["m.onnx", "-o", "out.onnx", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["shapes"] == {"x": [7, 8]}
    assert listing(folder) == ["m.onnx", "out.onnx", "out.onnx.data", "r.html"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required: MODEL, -o/--output"),
        ("absent.onnx -o out.onnx", "absent.onnx: cannot be read"),
        ("m.onnx -o .", "it names a folder"),
        ("m.onnx -o out.onnx --bugdet 1", "unrecognized arguments"),
        ("m.onnx -o out.onnx --budget lots", "MiB or GiB"),
        ("m.onnx -o out.onnx --max-slowdown 0.1", "at least 1"),
        ("m.onnx -o out.onnx --max-slowdown nan", "at least 1"),
        ("m.onnx -o out.onnx --provider tpu", "cpu, cuda or cuda:N"),
        ("m.onnx -o out.onnx --skip tiles", "the passes are: weights, "),
        ("m.onnx -o out.onnx --shape y:1x8", "its inputs are: 'x' (float, Nx8)"),
        ("m.onnx -o out.onnx --shape 1x8 --shape 2x8", "two different sizes"),
        ("m.onnx -o out.onnx --shape 9999999999x8 -q", "the inputs alone take"),
        ("m.onnx -o out.onnx --dim batch=1", "its dynamic dimensions are: 'N'"),
        ("m.onnx -o out.onnx --inputs m.onnx", "not a NumPy file"),
        ("m.onnx -o out.onnx --json m.onnx", "already uses that file"),
        ("m.onnx -o out.onnx --rtol -1", "rtol must be"),
        ("verify m.onnx", "see `onnx-memopt verify --help`"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(folder, capsys, words, cause):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert listing(folder) == ["m.onnx"]


def test_names_from_a_model_stay_text(folder, capsys):
    model = proto()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "[/bold]\x1b[2J\nN"
    write(model, folder / "m.onnx")
    assert main(["m.onnx", "-o", "out.onnx", *UNCHECKED]) == 0
    assert r"Assumed [/bold]\x1b[2J\nN=" in capsys.readouterr().out


def test_a_mismatch_leaves_an_earlier_output_as_it_was(folder, capsys, monkeypatch):
    def spoiled(model):
        model = model.clone()
        model.graph[1].op_type = "Sigmoid"
        return model

    monkeypatch.setattr("onnx_memopt.validate.bench.seeded", spoiled)
    (folder / "out.onnx").write_text("earlier")
    assert main(["m.onnx", "-o", "out.onnx", "--passes=weights", "--no-measure", "--atol=0"]) == 1
    assert "nothing was written: the model differs from itself" in capsys.readouterr().err
    assert (folder / "out.onnx").read_text() == "earlier"


def test_verify_compares_any_two_models(folder, capsys):
    scaled = {"up": (8, 1024), "down": weight("down", (1024, 8)) * np.float32(1.01)}
    write(proto(weights=scaled), folder / "b.onnx", "b.data")
    assert main(["verify", "m.onnx", "b.onnx", "--rtol=0.02", "--json=v.json"]) == 0
    summary = json.loads((folder / "v.json").read_text())
    assert summary["largest_error"] == pytest.approx(0.01, rel=0.01)
    assert summary["after"]["peak_bytes"] == pytest.approx(summary["before"]["peak_bytes"], rel=0.1)
    assert main(["verify", "m.onnx", "b.onnx", "--no-measure", "--rtol=0.001"]) == 1
    assert "b.onnx does not match m.onnx: output 'y' differs" in capsys.readouterr().err
    write(proto(MLP.replace("x", "z")), folder / "c.onnx")
    assert main(["verify", "m.onnx", "c.onnx"]) == 2


def test_passes_are_listed_in_order(capsys):
    assert main(["passes"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == [entry.name for entry in PASSES]


@pytest.mark.parametrize("words", ["--version", "analyze --help", "verify --help"])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "onnx_memopt", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (__version__ if words == "--version" else "examples:") in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_an_interrupt_leaves_no_file_and_no_child(folder):
    (folder / "temporary").mkdir()
    command = [sys.executable, "-m", "onnx_memopt", EXAMPLE, "-o", "out.onnx", "-q"]
    environment = {**os.environ, "TMPDIR": str(folder / "temporary")}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as tool:
        while tool.poll() is None and not list(folder.glob("temporary/*/outputs*")):
            time.sleep(0.01)
        (child,) = tool.children()
        tool.send_signal(signals.SIGTERM)
        assert (tool.stderr.read(), tool.wait()) == ("onnx-memopt: interrupted\n", 130)
    assert not child.is_running()
    assert listing(folder) == ["m.onnx", "temporary"]
    # Importing the runtime leaves these, the log only in some versions.
    left = listing(folder / "temporary")
    assert [name for name in left if name != ".ses" and not name.startswith("mat-debug-")] == []
