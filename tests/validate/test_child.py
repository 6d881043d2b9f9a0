import contextlib
import os
import signal as signals
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import proclimits
import psutil
import pytest

from onnx_memopt import InputError, optimize
from onnx_memopt.modelio import load_model
from onnx_memopt.units import MIB
from onnx_memopt.validate import child, worker
from onnx_memopt.validate.bench import Bench, make_settings
from onnx_memopt.validate.job import Settings, fetch
from onnx_memopt.validate.numerics import differences
from tests.files import SQUEEZED, proto
from tests.helpers import run, signal


def run_in_child(folder, model, *feeds, measure=False):
    """The outputs or the failure for each feed, and the measurement on the first."""
    with contextlib.closing(Bench(folder, Settings())) as bench:
        one, file, results = bench.child(bench.stage_model(load_model(model))), folder / "y", []
        for feed in feeds:
            failure = one.run(bench.stage_feed(feed), file, measure=measure and not results)
            results.append(failure or fetch(file))
    return [*results, one.measurement] if measure else results


def test_one_child_measures_the_target_and_tries_the_other_sizes(tmp_path):
    feeds = [{"x": signal(*shape)} for shape in [(8192, 8), (5, 7), (5, 8)]]
    _, refused, odd, measurement = run_in_child(tmp_path, proto(), *feeds, measure=True)
    assert (refused.kind, refused.at_load) == ("error", False)
    np.testing.assert_allclose(odd["y"], run(proto(), feeds[2])[0], atol=1e-6)
    # One tensor of 32 MiB, and the same again for the memory pattern of the second run.
    assert 64 * MIB < measurement.peak_bytes < 90 * MIB


DIES_ON_EMPTY = f"""
import os, onnxruntime
real = onnxruntime.InferenceSession.run
def run(self, names, feed):
    if not feed["x"].size:
        os.kill(os.getpid(), {{signal}})
    return real(self, names, feed)
onnxruntime.InferenceSession.run = run
{child._START}
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(("name", "kind"), [("SIGKILL", "memory"), ("SIGTERM", "crash")])
def test_a_death_is_a_verdict_and_the_other_trials_go_on(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(child, "_START", DIES_ON_EMPTY.format(signal=int(getattr(signals, name))))
    first, death, last = run_in_child(tmp_path, proto(), *({"x": signal(n, 8)} for n in (2, 0, 1)))
    assert (first["y"].shape, last["y"].shape) == ((2, 8), (1, 8))
    assert (death.kind, death.at_load) == (kind, False)


def test_a_child_has_no_telemetry_and_may_print_anything(tmp_path, monkeypatch):
    start = (
        "import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'; os.write(1, b'a\\n\\xff')"
    )
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(child, "_START", f"{start}; {child._START}")
    assert run_in_child(tmp_path, proto(), {"x": signal(1, 8)})[0]["y"].shape == (1, 8)


LAUNCHES = """
import subprocess, sys
sys.exit(subprocess.call([sys.executable, "-c", {start!r}, *sys.argv[1:]]))
"""
HOARDS = f"""
import onnxruntime, time
def run(self, names, feed):
    hoard = b"x" * 300 * 2**20
    time.sleep(60)
onnxruntime.InferenceSession.run = run
{child._START}
"""


def test_the_memory_guard_finds_the_child_behind_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_START", LAUNCHES.format(start=HOARDS))
    monkeypatch.setattr(child, "available_bytes", lambda: 200 * MIB)
    (failure,) = run_in_child(tmp_path, proto(), {"x": signal(1, 8)})
    assert failure.message == "it needs over the 200 MiB free"


def test_a_child_ends_with_its_parent():
    watch = "import sys, onnx_memopt.validate.worker as w; print(flush=True); w._end_with({})"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        command = [sys.executable, "-c", watch.format(parent.pid)]
        watcher = psutil.Popen(command, stdout=subprocess.PIPE)
        assert watcher.stdout.readline() and watcher.poll() is None
        parent.communicate(b"\n")
    assert watcher.wait(60) == 1


def test_a_containers_limits_bound_memory_and_threads(monkeypatch):
    budget = SimpleNamespace(available=80 * MIB)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: budget)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 1.5)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (child.available_bytes(), worker.usable_cores()) == (70 * MIB, 2)


def test_a_failed_allocation_is_a_lack_of_memory(tmp_path):
    model = proto("g (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }", {})
    assert run_in_child(tmp_path, model, {"n": np.array([2**56])})[0].kind == "memory"


def test_a_model_that_does_not_load_says_why_without_the_runtimes_source_lines(tmp_path):
    model = proto("g (float[N, 8] x) => (float[N, 8] y) { y = local.Odd(x) }", {})
    (failure,) = run_in_child(tmp_path, model, {"x": signal(1, 8)})
    message = failure.message
    assert failure.at_load
    assert (
        "Odd" in message and "ONNXRuntimeError" not in message and os.sep + "model" not in message
    )


def test_types_that_numpy_lacks_go_in_and_come_out(tmp_path):
    text = """g (bfloat16[N] x, float[N] z) => (int4[N] narrow, bfloat16[N] half, float[N] wide) {
        wide = Cast<to = 1>(x)
        half = Cast<to = 16>(z)
        narrow = Cast<to = 22>(z)
    }"""
    model = proto(text, {}, opset=21)
    bfloat16, int4 = (load_model(model).graph.outputs[i].dtype.numpy() for i in (1, 0))
    z = np.array([1, -2, 3], np.float32)
    (got,) = run_in_child(tmp_path, model, {"x": z.astype(bfloat16), "z": z})
    wanted = {"narrow": z.astype(int4), "half": z.astype(bfloat16), "wide": z}
    assert [d.relative for d in differences(wanted, got).values()] == [0, 0, 0]


def test_a_bad_library_of_custom_operators_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="no library of custom operators"):
        make_settings("cpu", [tmp_path / "ops.so"])
    (tmp_path / "ops.so").write_text("not a library")
    with pytest.raises(InputError, match="cannot load the custom operators"):
        optimize(proto(), custom_ops=[tmp_path / "ops.so"])


@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="has CUDA")
def test_without_cuda_there_is_no_fall_back_but_one_can_optimise_for_it():
    with pytest.raises(InputError, match=r"CUDA cannot be used.*onnxruntime-gpu"):
        optimize(proto(), provider="cuda:1")
    assert optimize(proto(), provider="cuda:1", **SQUEEZED).plan.provider == "cuda:1"


CLAIMS_CUDA = f"""
import onnxruntime
real = onnxruntime.InferenceSession
onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
onnxruntime.preload_dlls = lambda: None
def open_session(path, options, providers):
    assert providers == [("CUDAExecutionProvider", {{"device_id": "1", "use_tf32": "0"}})]
    return real(path, options, providers=["CPUExecutionProvider"])
onnxruntime.InferenceSession = open_session
{child._START}
"""


def test_cuda_compares_without_tf32_and_notices_the_runtimes_silent_fall_back(monkeypatch):
    monkeypatch.setattr(child, "_START", CLAIMS_CUDA)
    with pytest.raises(InputError, match="the CUDA provider does not start on device 1"):
        optimize(proto(), provider="cuda:1", measure=False)


@pytest.mark.gpu
def test_a_model_is_validated_and_measured_on_cuda():
    report = optimize(proto(), provider="cuda", dims={"N": 2**19}, max_slowdown=3).report
    assert report.before.peak_bytes > 2048 * MIB > report.after.peak_bytes
    assert report.largest_error < 1e-4
