"""A folder in, a folder out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_memopt import InputError, ValidationError, optimize_folder
from onnx_memopt.cli import main
from tests.files import MLP, listing, proto, run_file, write
from tests.helpers import run, signal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")

UNCHECKED = ["--no-verify", "--no-measure"]
QUICK = {"verify": False, "measure": False, "passes": "tile"}
EMBEDDER = """g (int64[batch, sequence] input_ids) => (float[batch, sequence, 8] y) {
    x = Gather(table, input_ids)  wide = MatMul(x, up)  h = Tanh(wide)  y = MatMul(h, down) }"""
TINY = "g (float[2] a) => (float[2] b) { b = Neg(a) }"
OTHER = MLP.replace("Tanh", "Sigmoid")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(proto(), Path("in/onnx/model.onnx"))
    Path("in/config.json").write_text("{}")
    return Path("in")


def contents(folder):
    """The bytes of each file, and where each link leads."""
    return {
        path.relative_to(folder).as_posix(): path.readlink()
        if path.is_symlink()
        else path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def put(path, text="text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path).absolute()


def assert_runs_as(path, text=MLP):
    feed = {"x": signal(1031, 8)}
    np.testing.assert_allclose(run_file(path, feed), run(proto(text), feed), atol=1e-5)


def test_a_repository_comes_out_whole_and_for_its_own_length(source, capsys):
    weights = {"table": (50, 8), "up": (8, 1024), "down": (1024, 8)}
    write(proto(EMBEDDER, weights), source / "onnx/model.onnx")
    blob = write(proto(EMBEDDER.replace("Tanh", "Relu"), weights), Path("hub/blobs/1").absolute())
    (source / "onnx/linked.onnx").symlink_to(blob)
    limit = put("hub/blobs/2", '{"model_max_length": 256}')
    (source / "tokenizer_config.json").symlink_to(limit)
    put(source / "1_Pooling/config.json")
    (source / "2_Normalize").mkdir()
    before = contents(source), contents("hub")
    assert main(["in", "-o", "new/out/", "--json=s.json", "--no-measure"]) == 0
    assert (contents(source), contents("hub")) == before
    shutil.rmtree("hub")
    after = contents("new/out")
    assert after.keys() == before[0].keys() and listing(Path("new")) == ["out"]
    assert all(isinstance(each, bytes) for each in after.values())
    assert Path("new/out/2_Normalize").is_dir() and after["1_Pooling/config.json"] == b"text"
    for model in json.loads(Path("s.json").read_text())["models"]:
        report = model["report"]
        assert model["is_optimised"] and report["shapes"] == {"input_ids": [16, 256]}
        assert report["largest_error"] < 1e-5 and b"Scan" in after[model["path"]]
    assert "sequence=256 from model_max_length in ../tokenizer" in capsys.readouterr().out


def test_a_model_that_fails_or_gains_nothing_comes_as_it_was(source, capsys):
    put(source / "broken.onnx", "version https://git-lfs")
    write(proto(TINY, {}), source / "tiny.onnx")
    assert main(["in", "-o", "out", *UNCHECKED]) == 2
    before, after, printed = contents(source), contents("out"), capsys.readouterr()
    assert [name for name in before if before[name] != after[name]] == ["onnx/model.onnx"]
    assert "as it was: no rewrite pays" in printed.out and "as it was: failed" in printed.out
    assert "broken.onnx was copied as it was: " in printed.err and "Git LFS" in printed.err


@pytest.mark.parametrize(("error", "code"), [(ValidationError, 1), (KeyError, 70)])
def test_the_exit_code_is_that_of_the_failure(source, monkeypatch, error, code):
    def fail(*_):
        raise error("planted")

    monkeypatch.delenv("ONNX_MEMOPT_DEBUG")
    monkeypatch.setattr("onnx_memopt.pipeline.optimize.read_wanted", fail)
    assert main(["in", "-o", "out", "-q"]) == code
    assert contents("out") == contents(source)


def test_a_missed_budget_is_told_after_writing():
    assert main(["in", "-o", "out", "--budget=1MiB", "--passes=tile", *UNCHECKED]) == 3
    assert_runs_as("out/onnx/model.onnx")


def test_a_pattern_chooses_and_equal_files_are_worked_on_once(source):
    odd = ["model_q8 [é] *.ONNX", "model_q8_arm.onnx", "._model_q8.onnx"]
    for name in odd:
        write(proto(), source / "onnx" / name)
    steps = []
    report = optimize_folder(source, "out", only="*_q8*", progress=steps.append, **QUICK)
    assert [each.reason for each in report.models] == ["not chosen", None, None]
    before, after = contents(source), contents("out")
    assert {name for name in before if before[name] != after[name]} == {
        f"onnx/{n}" for n in odd[:2]
    }
    assert steps.count("Loading the model") == 1
    assert_runs_as(f"out/onnx/{odd[1]}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes")
@pytest.mark.parametrize("name", ["m" * 250 + ".onnx", os.fsdecode(b"\xe9.onnx"), "-\n\x1b.onnx"])
def test_any_name_comes_through(source, name):
    (source / "onnx/model.onnx").rename(source / name)
    put(source / f"{name[:-5]}.txt")
    assert main(["in", "-o", "out", "--json=s.json", "--passes=tile", *UNCHECKED]) == 0
    assert contents("out").keys() == contents(source).keys()
    assert_runs_as(Path("out", name).rename("plain.onnx"))


def test_a_name_in_an_option_holds_for_the_models_that_have_it(source):
    two = OTHER.replace("N", "M").replace("8] y)", "8] y, float[M, 1024] h)")
    write(proto(two), source / "other.onnx")
    report = optimize_folder(source, "out", dims={"N": 7}, drop_outputs="h*", **QUICK)
    assert [each.report.shapes["x"] for each in report.models] == [(7, 8), (4096, 8)]
    assert_runs_as("out/other.onnx", OTHER)


def test_a_data_file_keeps_its_name(source):
    write(proto(), source / "onnx/model.onnx", "model.onnx_data")
    assert optimize_folder(source, "out", **QUICK).models[0].is_optimised
    assert contents("out").keys() == contents(source).keys()
    assert_runs_as("out/onnx/model.onnx")


@pytest.mark.parametrize("only", ["model.onnx", "*"])
def test_shared_data_stays_while_a_model_reads_it(source, only):
    write(proto(), source / "onnx/model.onnx", "model.onnx.data")
    write(proto(OTHER), source / "onnx/other.onnx", "model.onnx.data")
    optimize_folder(source, "out", only=only, **QUICK)
    assert Path("out/onnx/model.onnx.data").exists() == (only != "*")
    assert_runs_as("out/onnx/model.onnx")
    assert_runs_as("out/onnx/other.onnx", OTHER)


def test_weights_in_a_file_of_another_format_leave_that_file_alone(source):
    path = write(proto(), source / "onnx/model.onnx", "model.safetensors")
    model, data = onnx.load(path, load_external_data=False), path.with_suffix(".safetensors")
    for tensor in model.graph.initializer:
        tensor.external_data[1].value = str(int(tensor.external_data[1].value) + 8)
    path.write_bytes(model.SerializeToString())
    data.write_bytes(b"a header" + data.read_bytes())
    optimize_folder(source, "out", **QUICK)
    assert contents("out")["onnx/model.safetensors"] == data.read_bytes()
    assert_runs_as("out/onnx/model.onnx")


def test_no_link_or_record_brings_a_private_file_along(source):
    secret = put("home/key", "secret")
    (source / "vocab.txt").symlink_to(secret)
    (source / "key.onnx").symlink_to(secret)
    (source / "home").symlink_to(secret.parent)
    (source / "remote").symlink_to(put(source / ".git/config", "secret"))
    (source / "onnx/up").symlink_to("../..")
    (source / "loop").symlink_to("loop")
    (source / "alias.json").symlink_to("config.json")
    put(source / ".cache/huggingface/model.metadata", "secret")
    put(source / ".gitattributes")
    os.mkfifo(source / "pipe")
    report = optimize_folder(source, "out", **QUICK)
    after = contents("out")
    copied = {name for name, each in after.items() if isinstance(each, bytes)}
    assert copied == {".gitattributes", "alias.json", "config.json", "onnx/model.onnx"}
    assert after["vocab.txt"] == secret and len(report.notes) == 9


def test_copies_are_writable_and_no_more_public(source):
    for path in contents(source):
        (source / path).chmod(0o400)
    (source / "onnx").chmod(0o500)
    optimize_folder(source, "out", **QUICK)
    modes = [Path("out", name).stat().st_mode & 0o777 for name in ("onnx", *contents(source))]
    assert modes == [0o700, 0o600, 0o600]


def test_an_existing_folder_keeps_its_other_files_and_what_its_links_lead_to(source):
    kept = [put(name) for name in ("out/onnx/notes.txt", "out/.git/HEAD", "cache/blob")]
    put(source / ".git/HEAD", "another")
    Path("out/config.json").symlink_to(kept[-1])
    os.link(source / "onnx/model.onnx", "out/onnx/model.onnx")
    before = contents(source)
    optimize_folder(source, "out", **QUICK)
    assert [path.read_text() for path in kept] == ["text"] * 3 and contents(source) == before
    assert contents("out")["config.json"] == b"{}" and b"Scan" in contents("out")["onnx/model.onnx"]


def test_a_kept_model_keeps_its_weights(source):
    write(proto(OTHER), Path("out/onnx/earlier.onnx"), "model.onnx.data")
    optimize_folder(source, "out", external_data=True, **QUICK)
    assert "onnx/model.onnx.1.data" in contents("out")
    write(proto(), source / "onnx/model.onnx", "model.onnx.data")
    with pytest.raises(InputError, match=r"earlier\.onnx reads that file"):
        optimize_folder(source, "out", **QUICK)
    assert_runs_as("out/onnx/earlier.onnx", OTHER)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("in -o in", "it lies in in"),
        ("in -o in/lean/deep", "it lies in in"),
        ("in -o alias/lean", "it lies in in"),
        ("in -o linked", "linked/onnx: it lies in in"),
        ("in -o cache", "in reads that file"),
        ("in -o file/out", "is not a writable folder"),
        ("in -o clash", "a folder has that name"),
        ("in -o out.onnx", "a folder gives a folder"),
        ("in --output=", "name is empty"),
        ("clash -o out", "holds no .onnx file"),
        ("in -o out --only fp16", "in holds: onnx/model.onnx"),
        ("in/onnx/model.onnx -o out --only *", "is no folder"),
        ("in -o out --dim n=3", "the size of 'n' suits no model in in; the first has 'N', 'x'"),
        ("in -o out --shape 3x9", "axis 1 is fixed at 8"),
        ("in -o out --drop-output y", "every output is dropped"),
        ("in -o out --inputs absent.npz", "cannot read absent.npz"),
        ("in -o out --custom-ops absent.so", "no library"),
        ("in -o out --budget lots", "MiB or GiB"),
        ("in -o out --report r.html", "for one model"),
        ("in -o out --json in/config.json", "already uses that file"),
        ("in -o out --json out/config.json", "already uses that file"),
        ("in -o out --json out/onnx/model.onnx.data", "is for the weights"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(source, capsys, words, cause):
    put("file"), put("clash/config.json/inside"), Path("linked").mkdir()
    (source / "vocab.txt").symlink_to(put("cache/vocab.txt"))
    Path("alias").symlink_to("in")
    Path("linked/onnx").symlink_to("../in/onnx")
    before = contents("."), listing(Path())
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and (contents("."), listing(Path())) == before


def test_a_stop_at_any_rename_undoes_all_and_no_model_lies_among_other_files(source, monkeypatch):
    write(proto(TINY, {}), source / "onnx/model.onnx")
    put(source / "onnx/z.txt"), put(source / "z/new.txt")
    for name in ("config.json", "onnx/model.onnx", "onnx/z.txt"):
        put(f"out/{name}", "earlier")
    earlier, rename, states = contents("out"), Path.rename, []

    def stopping(path, target):
        rename(path, target)
        states.append(contents("out"))
        if len(states) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", stopping)
    for last in range(1, 9):
        states.clear()
        assert main(["in", "-o", "out", "-q", "--passes=weights", *UNCHECKED]) == 130 * (last < 8)
        assert contents("out") == (earlier if last < 8 else contents(source))
        assert all(s in (earlier, contents(source)) or "onnx/model.onnx" not in s for s in states)
    assert listing(Path()) == ["in", "out"]


@pytest.mark.slow
def test_a_kill_leaves_no_output_and_the_next_run_clears_up(source):
    write(proto(OTHER), source / "other.onnx")
    command = [sys.executable, "-m", "onnx_memopt", "in", "-o", "out", *UNCHECKED]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tool:
        assert any(line.startswith("Model 2 of 2") for line in tool.stderr)
        tool.kill()
    assert not Path("out").exists() and len(listing(Path())) == 2
    optimize_folder(source, "out", **QUICK)
    assert listing(Path()) == ["in", "out"]
