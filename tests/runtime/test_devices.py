"""The same Session on each provider. The CUDA cases skip where there is no GPU."""

import numpy as np
import onnxruntime as ort
import pytest

from models import training_chain
from onnx_memopt import InputError
from onnx_memopt.units import MIB
from tests.helpers import run, signal
from tests.runtime.session_helpers import mlp, open_session

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),
}
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


@on_each_device
def test_the_arena_serves_changing_sizes(device):
    session = open_session(mlp(), providers=[PROVIDERS[device]])
    for rows in (4096, 3, 8191):
        feed = {"x": signal(rows, 32)}
        assert_close(session.run(None, feed)[0], run(mlp(), feed)[0])
    assert session.stats.unplanned is None and session.stats.overwrites


@on_each_device
def test_memory_of_the_device_is_bound(device):
    x = signal(512, 32)
    given = ort.OrtValue.ortvalue_from_numpy(x, device, 0)
    result = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(x), device, 0)
    open_session(mlp(), providers=[PROVIDERS[device]]).bind({"x": given}, {"y": result}).run()
    assert_close(result.numpy(), run(mlp(), {"x": x})[0])
    assert np.array_equal(given.numpy(), x)


@pytest.mark.parametrize("evict", [False, True])
def test_a_budget_is_refused_on_cuda(evict, monkeypatch):
    monkeypatch.setattr("onnx_memopt.runtime.launcher.prepare_cuda", lambda: None)
    with pytest.raises(InputError, match="budget cannot be kept on CUDA"):
        open_session(mlp(), providers=[PROVIDERS["cuda"]], budget=100 * MIB, evict=evict)


def test_eviction_keeps_the_values():
    chain, feed = training_chain.build(32), {"h0": signal(16384, 64)}
    session = open_session(chain, budget=100 * MIB, evict=True)
    assert_close(session.run(None, feed)[0], run(chain, feed)[0])
    assert session.stats.evictions


@pytest.mark.gpu
def test_host_memory_is_not_copied_in_silence():
    session = open_session(mlp(), providers=[PROVIDERS["cuda"]])
    with pytest.raises(InputError, match="must be on cuda"):
        session.bind({"x": signal(8, 32)})


@pytest.mark.gpu
def test_pending_work_of_another_stream_is_waited_for():
    cupy = pytest.importorskip("cupy")
    x = signal(2**18, 32)
    with cupy.cuda.Stream(non_blocking=True):
        given, result = cupy.asarray(x / 2) * 2, cupy.empty(x.shape, np.float32)
        open_session(mlp(), providers=[PROVIDERS["cuda"]]).bind({"x": given}, {"y": result}).run()
        assert_close(result.get(), run(mlp(), {"x": x})[0])
