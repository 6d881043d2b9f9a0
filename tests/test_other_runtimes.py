"""Results on onnxruntime-web and OpenVINO. Each test skips where its runtime is not installed."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from onnx_memopt import optimize
from tests.files import ROOT
from tests.helpers import run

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


def test_a_flat_result_runs_on_openvino(tmp_path):
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(optimised(tmp_path, flat=True), "CPU", settings)
    for feed in map(tokens, SIZES):
        assert_right(compiled(feed)[0], feed)
