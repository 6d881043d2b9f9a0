"""No output takes the place of a file in use, and links and pipes stay what they are."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_memopt import InputError, optimize
from onnx_memopt.cli import main
from tests.files import listing, proto, run_file, write
from tests.helpers import run, signal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")

QUICK = ["--no-verify", "--no-measure", "--quiet", "--passes=buffer-share"]
FEED = {"x": signal(3, 8)}
READ = {
    "m.onnx": "",
    "weights": "",
    "feed.npz": "--inputs=feed.npz",
    "x.npy": "--inputs=x:x.npy",
    "a:b.npy": "--inputs=x=a:b.npy",
    "home/x.npy": "--inputs=x:~/x.npy",
    "data/test_data_set_0/input_0.pb": "--inputs=data",
    "ops.so": "--custom-ops=ops.so",
}
WRITERS = [
    "m.onnx -o",
    "m.onnx -o out.onnx --json",
    "m.onnx -o out.onnx --report",
    "analyze m.onnx --json",
    "analyze m.onnx --report",
    "verify m.onnx embedded.onnx --json",
    "verify embedded.onnx m.onnx --json",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(proto(), tmp_path / "m.onnx", "weights")
    write(proto(), tmp_path / "embedded.onnx")
    Path("home").mkdir()
    Path("data/test_data_set_0").mkdir(parents=True)
    np.savez("feed.npz", **FEED)
    for name in ("x.npy", "a:b.npy", "home/x.npy"):
        np.save(name, FEED["x"])
    onnx.save_tensor(onnx.numpy_helper.from_array(FEED["x"]), "data/test_data_set_0/input_0.pb")
    Path("ops.so").write_text("a library")
    return tmp_path


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(words, cause, capsys):
    before = contents()
    assert main(words.split()) == 2, words
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot write" in line and cause in line
    assert contents() == before


@pytest.mark.parametrize("name", READ)
def test_no_command_writes_over_a_file_that_it_reads_by_any_name(name, capsys):
    Path("soft").symlink_to(name)
    Path("hard").hardlink_to(name)
    Path("here").symlink_to(".")
    for writer in WRITERS:
        is_in_place = (writer, name) == ("m.onnx -o", "m.onnx")
        for output in ["soft", "hard"] + [name, f"here/{name}"] * (not is_in_place):
            assert_refused(f"{writer} {output} {READ[name]}", "already uses that file", capsys)


@pytest.mark.parametrize("name", [name for name in READ if name != "m.onnx"])
def test_a_result_is_not_saved_over_a_file_that_its_run_read(name):
    flag, _, text = READ[name].partition("=")
    given = {flag.strip("-").replace("-", "_"): [text]} if flag else {}
    result, before = optimize("m.onnx", verify=False, measure=False, **given), contents()
    with pytest.raises(InputError, match="already uses that file"):
        result.save(name)
    assert contents() == before


@pytest.mark.parametrize("name", ["new/", "new/.", "new/..", "home", "home/", "embedded.onnx/"])
def test_a_folder_is_no_output(name, capsys):
    for writer in WRITERS:
        assert_refused(f"{writer} {name}", "a folder", capsys)
    with pytest.raises(InputError, match="a folder"):
        optimize("m.onnx", verify=False, measure=False).save(name)


@pytest.mark.parametrize(
    "name", ["a.ort", "a.ORT", ".ort", "a.json", "a.PbTxt", "a.onnxtxt", "link"]
)
def test_a_model_takes_no_name_of_another_format(name, capsys):
    Path("link").symlink_to("a.ort")
    assert_refused(f"m.onnx -o {name}", "another format", capsys)
    with pytest.raises(InputError, match="another format"):
        optimize("m.onnx", verify=False, measure=False).save(name)


@pytest.mark.parametrize("words", ["m.Ort -o out.onnx", "analyze m.Ort", "verify m.Ort m.onnx"])
def test_a_model_that_the_runtime_would_misread_is_refused(words, capsys):
    Path("embedded.onnx").rename("m.Ort")
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "rename it" in line


@pytest.mark.parametrize("inputs", ["data/test_data_set_0/INPUT_0.PB", "data/"])
def test_protobuf_files_may_be_named_in_capitals(inputs, capsys):
    real = Path("data/test_data_set_0/input_0.pb").rename("data/test_data_set_0/INPUT_0.PB")
    Path("embedded.onnx").rename("M.PB")
    assert main(["M.PB", "-o", "OUT.PB", "--inputs", inputs, *QUICK]) == 0
    np.testing.assert_array_equal(run_file("OUT.PB", FEED), run_file("M.PB", FEED))
    assert_refused(f"M.PB -o {real} --inputs {inputs}", "already uses", capsys)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-o out --json out", "already uses"),
        ("-o out --json s --report ./s", "already uses"),
        ("-o out --json out.data", "for the weights of out"),
        ("-o new/out --report new/out.12.data", "for the weights of new/out"),
        ("-o out --json to-data", "for the weights of out"),
        ("-o to-home --json home/real.data", "for the weights of to-home"),
        ("-o earlier --json twin", "already uses that file, as earlier.data"),
        ("-o new/out --json new", "would have to be a folder"),
        ("-o loop", "symbolic links"),
        ("-o pipe", "not an ordinary file"),
        ("-o to-pipe", "not an ordinary file"),
    ],
)
def test_outputs_that_clash_or_cannot_hold_a_model_are_refused(words, cause, capsys):
    os.mkfifo("pipe")
    links = {"to-data": "out.data", "to-home": "home/real", "loop": "loop", "to-pipe": "pipe"}
    for link, place in links.items():
        Path(link).symlink_to(place)
    Path("earlier.data").write_text("weights")
    Path("twin").hardlink_to("earlier.data")
    assert_refused(f"m.onnx {words}", cause, capsys)


@pytest.mark.parametrize("kind", ["inputs", "model", "link", "pipe"])
def test_weights_step_around_a_name_that_is_taken(kind):
    words = ["m.onnx"]
    if kind == "inputs":
        words.append(f"--inputs={Path('feed.npz').rename('out.data')}")
    elif kind == "model":
        words = [str(Path("m.onnx").rename("out.data"))]
    else:
        os.mkfifo("out.data") if kind == "pipe" else Path("out.data").symlink_to("ops.so")
    before, entry = contents(), Path("out.data").lstat().st_ino
    assert main([*words, "-o=out", *QUICK]) == 0
    assert before.items() <= contents().items() and Path("out.data").lstat().st_ino == entry
    np.testing.assert_array_equal(run_file("out", FEED), run(proto(), FEED))


def test_links_are_written_through_and_the_model_opens_by_both_names():
    Path("out.onnx").symlink_to("home/real.onnx")
    Path("s.json").symlink_to("home/real.json")
    for _ in ("dangling", "existing"):
        assert main(["m.onnx", "-o=out.onnx", "--json=s.json", *QUICK]) == 0
        assert Path("out.onnx").is_symlink() and Path("s.json").is_symlink()
        assert listing(Path("home")) == ["real.json", "real.onnx", "real.onnx.data", "x.npy"]
        for name in ("out.onnx", "home/real.onnx"):
            np.testing.assert_array_equal(run_file(name, FEED), run(proto(), FEED))


def test_a_summary_is_streamed_to_a_pipe():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert main(["m.onnx", "-o=out.onnx", "--json=pipe", *QUICK]) == 0
        assert json.load(reader)["provider"] == "cpu"
    assert Path("pipe").is_fifo()


def test_a_summary_sent_to_the_commands_own_log_is_added_to_it():
    Path("log").write_text("earlier\n")
    Path("stdout").symlink_to("log")
    command = [sys.executable, "-m", "onnx_memopt", "analyze", "m.onnx", "--json=stdout", "-q"]
    with Path("log").open("a") as log:
        subprocess.run(command, stdout=log, check=True)
    earlier, summary = Path("log").read_text().split("\n", 1)
    assert earlier == "earlier" and json.loads(summary)["provider"] == "cpu"
