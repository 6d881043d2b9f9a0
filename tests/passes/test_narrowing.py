"""Slicing and dropping outputs."""

import re
import shlex

import numpy as np
import pytest

from onnx_memopt import InputError, optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.analysis.wanted import read_wanted
from onnx_memopt.cli import main
from onnx_memopt.modelio import save_model
from onnx_memopt.passes.canonicalise import narrowing
from onnx_memopt.passes.canonicalise.narrowing import narrowed
from onnx_memopt.units import format_bytes
from tests.helpers import parse, session, signal


def encoder():
    text = """g (float[B,T,8] x, float[B,U,32] bias) => (float[B,T,32] y, float[B,T,8] keys) {
        keys = MatMul(x, w)
        turned = Transpose<perm=[0,2,1]>(keys)
        scores = MatMul(x, turned)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        rows = Shape<end=2>(x)
        split = Concat<axis=0>(rows, heads)
        headed = Reshape(mixed, split)
        normed = Softmax(headed)
        flat = Reshape(normed, joined)
        wide = MatMul(flat, up)
        y = Add(wide, bias)
    }"""
    shapes = {"heads": np.array([2, 4]), "joined": np.array([0, 0, 8])}
    return parse(text, {"w": (8, 8), "up": (8, 32), **shapes})


def merged():
    branch = (
        "{0} () => (float[B,T,32] {0}y, float[B,T,8] {0}k) "
        "{{ {0}k = {1}(x) {0}h = Tanh(x) {0}y = MatMul({0}h, up) }}"
    )
    text = f"""g (float[B,T,8] x, bool[1] first) => (float[B,T,32] y, float[B,T,8] keys) {{
        y, keys = If(first) <then_branch = {branch.format("a", "Neg")},
                             else_branch = {branch.format("b", "Abs")}>
    }}"""
    return parse(text, {"up": (8, 32)})


def narrow(model, feed, slices=(), dropped=()):
    sizes = resolve_sizes(model, feed=feed)
    wanted = read_wanted(model, sizes, slices, dropped)
    result = narrowed(model, wanted, sizes)
    return result, wanted, infer_shapes(result, sizes)


def outputs(runner, feed):
    return dict(
        zip((each.name for each in runner.get_outputs()), runner.run(None, feed), strict=True)
    )


def assert_gives_parts(model, result, wanted, feeds):
    before, after = session(model), session(result)
    for feed in feeds:
        parts, got = wanted.of(outputs(before, feed)), outputs(after, feed)
        assert list(got) == list(parts)
        for name, part in parts.items():
            np.testing.assert_allclose(got[name], part, 1e-4, 1e-5, strict=True)


def tokens(batch, length, bias_length=None):
    return {"x": signal(batch, length, 8), "bias": signal(batch, bias_length or length, 32)}


@pytest.mark.parametrize(
    "text",
    ["[:, -1:]", "[:, 0]", "[:, -1]", "[:, :3]", "[:, -4:]", "[:, 2:5]", "[:, ::2]", "[:, :-1]",
     "[0, -1, 3:9]", "[..., 5]", "[:1]", "[:]", "[0, 0, 0]"],
)  # fmt: skip
def test_a_slice_is_numpys_at_every_size(text):
    model = encoder()
    result, wanted, _ = narrow(model, tokens(2, 9), f"y{text}")
    feeds = [tokens(2, 9), tokens(1, 1), tokens(3, 2), tokens(2, 7, 1), tokens(2, 1, 6)]
    assert_gives_parts(model, result, wanted, feeds)


@pytest.mark.parametrize(("text", "declared"), [("y[:, -1:]", "[B,1,32]"), ("y[:, 0]", "[B,32]")])
def test_only_the_wanted_row_attends(text, declared):
    result, _, shapes = narrow(encoder(), tokens(2, 9), text)
    made = {value.name: shapes.concrete(value) for node in result.graph for value in node.outputs}
    assert (made["scores"], made["keys"]) == ((2, 1, 9), (2, 9, 8))
    assert str(result.graph.outputs[0].shape) == declared


def test_a_dropped_output_takes_its_work_and_weights_along():
    result, _, _ = narrow(encoder(), tokens(2, 9), dropped="y")
    assert ([n.op_type for n in result.graph], [*result.graph.initializers]) == (["MatMul"], ["w"])


def test_both_branches_of_a_merged_model_are_narrowed():
    model, feeds = merged(), [{"x": signal(2, 5, 8), "first": np.array([b])} for b in (True, False)]
    result, wanted, shapes = narrow(model, feeds[0], "y[:, -1:]", "keys")
    assert_gives_parts(model, result, wanted, feeds)
    nodes = [n for n in result.graph.all_nodes() if n.op_type in ("Tanh", "Neg", "Abs")]
    assert [shapes.concrete(node.outputs[0]) for node in nodes] == [(2, 1, 8)] * 2


@pytest.mark.parametrize(
    ("slices", "dropped", "message"),
    [
        ("y", (), "is not a slice of an output"),
        ("y[:, a]", (), "is not a slice of an output"),
        ("y[::-1]", (), "steps from 1 up"),
        ("y[:,, 1]", (), "is not a slice of an output"),
        ("y[..., ...]", (), "is not a slice of an output"),
        ("z[0]", (), "no output 'z'; its outputs are: 'y', 'keys'"),
        ("y[0, 0, 0, 0]", (), "too many axes: the output is 2x9x32"),
        ("y[:, 9]", (), "keeps nothing of axis 1"),
        ("y[:, 4:2]", (), "keeps nothing of axis 1"),
        (["y[0]", "y[1]"], (), "sliced twice"),
        ("y[0]", "y", "both sliced and dropped"),
        ((), "z", "no output 'z'"),
        ((), ["y", "keys"], "every output is dropped"),
    ],
)
def test_a_bad_request_is_refused(slices, dropped, message):
    with pytest.raises(InputError, match=re.escape(message)):
        narrow(encoder(), tokens(2, 9), slices, dropped)


def test_the_commands_compare_with_the_same_part_of_the_original(tmp_path):
    original, result = str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")
    save_model(encoder(), original)
    flags = ["--dim", "B=2,T=9,U=9", "--no-measure", "-q", "--drop-output", "keys"]
    # The least size has no token 3, and is left out.
    assert main([original, "-o", result, *flags, "--slice-output", "y[:, 3]"]) == 0
    assert main(["verify", original, result, *flags, "--slice-output", "y[:, 4]"]) == 1


def test_a_slice_that_goes_wrong_inside_is_taken_at_the_end(monkeypatch):
    monkeypatch.setattr(narrowing._Slicer, "_restate_length", lambda *_: None)
    result = optimize(encoder(), inputs=tokens(2, 9), slice_outputs="y[:, -1:]", measure=False)
    assert any("computed whole and then sliced" in note for note in result.report.notes)
    assert outputs(session(result.model), tokens(2, 9))["y"].shape == (2, 1, 32)


def test_the_summary_names_the_flag_for_an_output_that_dominates():
    model = parse(
        "g (float[B,T,8] x) => (float[B,T,4096] y) { y = MatMul(x, w) }", {"w": (8, 4096)}
    )
    unchecked = {"shapes": {"x": (1, 4096, 8)}, "verify": False, "measure": False}
    whole = optimize(model, **unchecked).report
    assert any("--slice-output 'y[:, -1:]'" in note for note in whole.notes)
    last = optimize(model, slice_outputs=["y[:, -1:]"], **unchecked).report
    assert last.after.estimated_peak_bytes < last.before.estimated_peak_bytes / 4


MAPS = """g (float[N,8] x) => (float[N,8] y, float[N,512] m0, float[N,512] m1, float[N,512] m2) {
    a = MatMul(x, up)  m0 = Tanh(a)  m1 = Sin(m0)  m2 = Cos(m1)  y = MatMul(m2, down) }"""


def with_maps(stem):
    model = parse(MAPS, {"up": (8, 512), "down": (512, 8)})
    for index, value in enumerate(model.graph.outputs[1:]):
        value.name = f"{stem}.{index}"
    return model


@pytest.mark.parametrize("stem", ["attentions", "it's [a] $(map)"])
def test_the_hint_for_many_outputs_has_a_flag_and_the_peak_that_it_gives(stem):
    options = {"dims": {"N": 2**14}, "verify": False, "measure": False}
    whole = optimize(with_maps(stem), **options).report
    (hint,) = (note for note in whole.notes if note.startswith("3 outputs take 96"))
    flag, pattern = shlex.split(re.search("without, (.*) gives", hint)[1])
    lean = optimize(with_maps(stem), drop_outputs=pattern, **options)
    assert flag == "--drop-output" and [value.name for value in lean.model.graph.outputs] == ["y"]
    assert f"about {format_bytes(lean.report.after.estimated_peak_bytes)}" in hint


def test_no_hint_drops_a_cache():
    notes = optimize(with_maps("present"), verify=False, measure=False).report.notes
    assert not any("do without" in note for note in notes)
