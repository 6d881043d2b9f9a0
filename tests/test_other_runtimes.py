"""Results on other and older runtimes. Each test skips where its runtime is not installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_memopt import optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.portability import make_portable
from onnx_memopt.emit.views import settle_views
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.units import GIB
from tests import halves
from tests.files import ROOT
from tests.fuzz.portability import OLD_VERSIONS
from tests.helpers import parse, run, signal
from tests.portable import LONE, MODELS, rewritten, sizes_of
from tests.tiling import forced_tilings

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "models" / "example.onnx"
SIZES = [(8, 512), (3, 301), (1, 1)]
WEB = """
const ort = require("onnxruntime-web"), fs = require("fs");
ort.env.wasm.numThreads = 1;
ort.InferenceSession.create(fs.readFileSync(process.argv[1])).then(async (session) => {
  const feed = {};
  for (const [name, rows] of Object.entries(JSON.parse(fs.readFileSync(0))))
    feed[name] = new ort.Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
  const [output] = Object.values(await session.run(feed));
  console.log(JSON.stringify(Array.from(output.data)));
});
"""
OLD_RUNTIMES = Path(os.environ.get("ONNX_MEMOPT_OLD_RUNTIMES", "~/.cache/memopt-runtimes"))
OLD = """
import sys, numpy as np, onnxruntime as ort
assert ort.__version__ == sys.argv[1]
options = ort.SessionOptions()
options.optimized_model_filepath = "loaded.onnx"
session = ort.InferenceSession("model.onnx", options)
np.savez("got.npz", *session.run(None, dict(np.load("feed.npz"))))
"""


def tokens(shape):
    ids = np.random.default_rng(0).integers(0, 100, shape)
    return {"input_ids": ids, "attention_mask": np.ones(shape, np.int64)}


def optimised(folder, *, flat):
    result = optimize(EXAMPLE, inputs=tokens(SIZES[0]), flat=flat, verify=False, measure=False)
    assert next(each.changed for each in result.report.passes if each.name == "tile")
    result.save(folder / "out.onnx")
    return folder / "out.onnx"


def assert_right(got, feed):
    (wanted,) = run(onnx.load(EXAMPLE), feed)
    np.testing.assert_allclose(np.ravel(got), wanted.ravel(), 0, 1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("flat", [False, True])
def test_a_result_runs_on_onnxruntime_web(flat, tmp_path):
    probe = ["node", "-e", "require.resolve('onnxruntime-web')"]
    if not shutil.which("node") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs Node.js, with onnxruntime-web on NODE_PATH")
    command = ["node", "-e", WEB, optimised(tmp_path, flat=flat)]
    for feed in map(tokens, SIZES):
        rows = json.dumps({name: array.tolist() for name, array in feed.items()})
        done = subprocess.run(command, input=rows, capture_output=True, text=True, check=True)
        assert_right(json.loads(done.stdout), feed)


@pytest.fixture(params=OLD_VERSIONS)
def assert_runs_on_old(request, tmp_path):
    """In a process of its own, which such a runtime may abort."""
    folder = OLD_RUNTIMES.expanduser().absolute() / request.param
    if not folder.is_dir():
        pytest.skip(f"needs onnxruntime {request.param} in {folder}")

    def check(original, result, feed):
        ir.save(result, tmp_path / "model.onnx")
        np.savez(tmp_path / "feed.npz", **feed)
        command, path = [sys.executable, "-c", OLD, request.param], {"PYTHONPATH": str(folder)}
        subprocess.run(command, cwd=tmp_path, env=os.environ | path, check=True)
        with np.load(tmp_path / "got.npz") as saved:
            for got, wanted in zip(saved.values(), run(original, feed), strict=True):
                np.testing.assert_allclose(got, wanted, 0, 1e-4 * np.abs(wanted).max())

    return check


@pytest.mark.parametrize("name", [*LONE, "gated", "causal", "causal with padding"])
def test_a_tiled_result_runs_on_an_old_runtime(name, assert_runs_on_old):
    assert_runs_on_old(MODELS[name][0], rewritten(name), MODELS[name][1])


@pytest.mark.parametrize(
    ("batch", "rows", "stride"), [(1, 6, 1), ("N", 3, 2)], ids=["static views", "always one trip"]
)
def test_tiles_are_joined_on_an_old_runtime(batch, rows, stride, assert_runs_on_old):
    made = -(-rows // stride)
    text = f"""g (float[{batch}, 4, {rows}, 64] x) => (float[{batch}, 4, {made}, 64] y) {{
        c = Conv<strides = [{stride}, 1], pads = [1, 1, 1, 1]>(x, k) y = Tanh(c) }}"""
    model, feed = parse(text, {"k": (4, 4, 3, 3)}), {"x": signal(1, 4, rows, 64)}
    results = [result for result, _ in forced_tilings(model, feed, units=8)]
    assert results
    for result in results:
        settle_views(result, sizes_of(feed))
        make_portable(result, sizes_of(feed))
        assert_runs_on_old(model, result, feed)


@pytest.mark.parametrize("name", halves.MODELS)
def test_halved_weights_are_widened_in_each_run_on_an_old_runtime(
    name, assert_runs_on_old, tmp_path
):
    model, feed = halves.MODELS[name]
    assert_runs_on_old(model, halves.halved(model, feed), feed)
    weights = onnx.load(tmp_path / "loaded.onnx").graph.initializer
    assert all(np.prod(w.dims) < 2**15 or w.data_type != onnx.TensorProto.FLOAT for w in weights)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere unwritten pages may be charged")
def test_a_huge_reservation_runs_on_an_old_runtime(assert_runs_on_old):
    model, feed = parse("g (float[N] x) => (float[N] y) { y = Exp(x) }"), {"x": signal(8)}
    result = model.clone()
    shapes = infer_shapes(result, sizes_of(feed))
    assert wrap(result, shapes, moves_filters=True, reserved_bytes=8 * GIB + 1)
    assert_runs_on_old(model, result, feed)


def test_a_flat_result_runs_on_openvino(tmp_path):
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(optimised(tmp_path, flat=True), "CPU", settings)
    for feed in map(tokens, SIZES):
        assert_right(compiled(feed)[0], feed)
