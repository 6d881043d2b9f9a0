import functools
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import settings

from onnx_memopt.ops.families import BUILT_IN, OPERATORS

# The pipeline steps around a pass that breaks down; a test must see the breakdown.
os.environ["ONNX_MEMOPT_DEBUG"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def own_operator_table():
    """What one test registers, no other must find."""
    yield
    OPERATORS.clear()
    OPERATORS.update(BUILT_IN)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@functools.cache
def why_no_gpu():
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider (see docs/cuda.md)"
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    try:
        ort.preload_dlls()
        model = onnx.parser.parse_model(text).SerializeToString()
        session = ort.InferenceSession(model, providers=["CUDAExecutionProvider"])
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:
        return f"the CUDA provider does not run: {error}"
    return None if "CUDAExecutionProvider" in session.get_providers() else "there is no GPU"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))
