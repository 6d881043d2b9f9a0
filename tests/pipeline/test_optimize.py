"""The pipeline with its real passes."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_memopt
from onnx_memopt import InputError, optimize, read_plan
from onnx_memopt.modelio import load_model
from onnx_memopt.units import MIB
from onnx_memopt.validate import child
from onnx_memopt.validate.plan_check import check_plan
from tests.files import EXAMPLE, MLP, SQUEEZED, proto, run_file, write
from tests.helpers import assert_same_outputs, run, signal
from tests.random_models import SIZES, feeds, random_model

UNHURRIED = {"max_slowdown": 100}


def seeds(quick, count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]


def test_every_public_name_imports():
    for package in (onnx_memopt, __import__("onnx_memopt.passes").passes):
        assert all(getattr(package, name).__name__ == name for name in package.__all__)
        assert set(package.__all__) <= set(dir(package))


@pytest.mark.parametrize("kind", ["proto", "ir"])
def test_the_argument_is_left_unchanged(kind):
    model = proto() if kind == "proto" else ir.from_proto(proto())
    result = optimize(model, **SQUEEZED)
    assert result.report.rewritten
    assert (model if kind == "proto" else ir.to_proto(model)) == (
        proto() if kind == "proto" else ir.to_proto(ir.from_proto(proto()))
    )
    assert read_plan(result.to_proto()) == result.plan


@pytest.mark.parametrize("seed", seeds(2, 16))
def test_random_graphs_keep_their_values_and_get_a_valid_plan(seed, tmp_path):
    model = random_model(seed)
    result = optimize(model, shapes={"x": (*SIZES[0], 8)}, **SQUEEZED)
    assert_same_outputs(model, result.to_proto(), feeds())
    result.save(tmp_path / "out.onnx", external_data=seed % 2 == 1)
    saved = load_model(tmp_path / "out.onnx")
    assert read_plan(saved).matches(saved)
    check_plan(saved, read_plan(saved))


def test_optimising_a_result_again_is_harmless():
    unchecked = {"dims": {"batch": 4}, "verify": False, "measure": False}
    once = optimize(EXAMPLE, **unchecked)
    twice = optimize(once.to_proto(), **unchecked)
    assert once.report.rewritten
    assert twice.report.after.estimated_peak_bytes <= 1.05 * once.report.after.estimated_peak_bytes
    ids = np.random.default_rng(0).integers(0, 256, (3, 401))
    feed = {"input_ids": ids, "attention_mask": (ids > 20).astype(np.int64)}
    squeezed = optimize(twice.model, dims={"batch": 4}, **SQUEEZED)
    for result in (twice, squeezed):
        assert_same_outputs(onnx.load(EXAMPLE), result.to_proto(), [feed])


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    branching = write(ir.to_proto(random_model(3)), tmp_path / "random.onnx")
    for model, sizes in ((EXAMPLE, "--dim=batch=4"), (branching, "--shape=4x96x8")):
        written = []
        for hash_seed in "12":
            flags = [sizes, "--budget=1", "--no-verify", "--no-measure", "--external-data"]
            command = [sys.executable, "-m", "onnx_memopt", model, "-o", tmp_path / "out", *flags]
            done = subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": hash_seed})
            assert done.returncode == 3
            written.append([(tmp_path / name).read_bytes() for name in ("out", "out.data")])
        assert written[0] == written[1]


def test_without_measurement_no_figure_claims_to_be_measured():
    report = json.loads(json.dumps(optimize(proto(), **SQUEEZED).report.to_dict()))
    assert report["before"]["peak_bytes"] is report["after"]["peak_bytes"] is None
    assert report["before"]["estimated_peak_bytes"] > report["after"]["estimated_peak_bytes"]
    assert (report["largest_error"], report["budget_met"]) == (None, False)


def test_passes_can_be_chosen_and_skipped():
    options = {**SQUEEZED, "passes": "buffer-share, inplace_inferer,tile", "skip": ["tile"]}
    result = optimize(proto(), **options)
    assert [one.name for one in result.report.passes] == ["inplace-inferer", "buffer-share"]
    assert result.to_proto().graph == proto().graph
    assert result.plan.arena_bytes == result.report.plan.arena_bytes >= 16 * MIB
    assert optimize(proto(), **SQUEEZED, skip="buffer-share").plan is None


def test_random_operators_are_verified_with_the_same_draws():
    noisy = MLP.replace(
        "y = MatMul(h, down)", "z = MatMul(h, down) n = RandomNormalLike(z) y = Add(z, n)"
    )
    result = optimize(proto(noisy), budget=1, measure=False, **UNHURRIED)
    assert result.report.rewritten and result.report.largest_error < 1e-5
    assert not any("seed" in node.attributes for node in result.model.graph.all_nodes())


def test_a_sample_run_sizes_what_depends_on_the_data():
    text = """g (float[N, 8] x, bool[N] keep) => (float[K, 8] y) {
        kept = Compress<axis = 0>(x, keep)
        wide = MatMul(kept, up)
        h = Tanh(wide)
        y = MatMul(h, down)
    }"""
    feed = {"x": signal(8192, 8), "keep": np.arange(8192) % 2 == 0}
    result = optimize(proto(text), inputs=feed, **SQUEEZED)
    assert result.plan.sizes.observed["kept"] == (4096, 8)
    assert result.report.rewritten
    assert_same_outputs(proto(text), result.to_proto(), [feed])


def test_assumed_sizes_give_way_to_ones_that_the_model_takes():
    text = "g (float[batch, 8] x) => (float[8] y) <int64[1] flat = {8}> { y = Reshape(x, flat) }"
    report = optimize(proto(text, {}), measure=False).report
    assert report.assumed == {"batch": 1}
    assert "refuses 4096x8, so the result is for 1x8, a mere guess" in report.notes[0]
    with pytest.raises(InputError, match=r"cannot run the model at 3x8: .*--inputs"):
        optimize(proto(text, {}), dims={"batch": 3})


@pytest.mark.slow
def test_an_original_that_does_not_fit_is_compared_at_a_smaller_size(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "available_bytes", lambda: 200 * MIB)
    result = optimize(proto(), dims={"N": 2**17}, **UNHURRIED)
    report = result.report
    assert report.before.peak_bytes is None and report.after.peak_bytes < 100 * MIB
    assert "does not fit at 131072x8" in report.notes[0]
    assert report.comparisons[0].sizes in report.notes[0] and report.largest_error < 1e-5
    feed = {"x": signal(5, 8)}
    (path,) = result.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(run_file(path, feed), run(proto(), feed), atol=1e-5)


def test_custom_operators_need_their_library(tmp_path):
    extensions = pytest.importorskip("onnxruntime_extensions")
    model = proto(
        MLP.replace("(float[N, 8] y)", "(float[N, 8] y, string[1] loud)").replace(
            "8] x", "8] x, string[1] word"
        )
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    model.graph.node.add(
        op_type="StringUpper", domain="ai.onnx.contrib", input=["word"], output=["loud"]
    )
    with pytest.raises(InputError, match=r"StringUpper.*--custom-ops"):
        optimize(model)
    library = extensions.get_library_path()
    report = optimize(model, custom_ops=[library], budget=1, measure=False, **UNHURRIED).report
    assert report.rewritten and report.largest_error < 1e-5
