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
from onnx_memopt.validate.job import LOAD, Settings
from onnx_memopt.validate.numerics import differences
from tests.files import SQUEEZED, proto
from tests.helpers import run, signal


def run_in_child(folder, model, feeds, settings=None, **options):
    """`feeds` are pairs of a group and a feed."""
    bench = Bench(folder, settings or Settings())
    trials = [bench.stage_feed(feed, group) for group, feed in feeds]
    model_file = bench.stage_model(load_model(model))
    return child.run_model(model_file, trials, bench.settings, folder, **options)


def test_one_child_measures_the_target_and_tries_the_other_sizes(tmp_path):
    feeds = [("target", 8192, 8), ("odd", 5, 7), ("odd", 5, 8), ("odd", 3, 8)]
    feeds = [(group, {"x": signal(*shape)}) for group, *shape in feeds]
    runs = run_in_child(tmp_path, proto(), feeds, measure=True)
    assert (runs.output_files.keys(), runs.failures.keys()) == ({0, 2}, {1})
    np.testing.assert_allclose(runs.outputs(2)["y"], run(proto(), feeds[2][1])[0], atol=1e-6)
    # One tensor of 32 MiB, and the same again for the memory pattern of the second run.
    assert 64 * MIB < runs.measurement.peak_bytes < 90 * MIB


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
    feeds = [(group, {"x": signal(rows, 8)}) for group, rows in (("target", 2), ("a", 0), ("b", 1))]
    runs = run_in_child(tmp_path, proto(), feeds)
    assert runs.output_files.keys() == {0, 2}
    assert {index: failure.kind for index, failure in runs.failures.items()} == {1: kind}


LAUNCHES = """
import subprocess, sys
sys.exit(subprocess.call([sys.executable, "-c", sys.stdin.read() + {start!r}, *sys.argv[1:]]))
"""
HOARDS = f"""
import onnxruntime, time
def run(self, names, feed):
    hoard = b"x" * 300 * 2**20
    time.sleep(60)
onnxruntime.InferenceSession.run = run
{child._START}
"""


def test_the_memory_guard_finds_the_child_behind_a_launcher_that_reads_stdin(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_START", LAUNCHES.format(start=HOARDS))
    monkeypatch.setattr(child, "available_bytes", lambda: 200 * MIB)
    runs = run_in_child(tmp_path, proto(), [("target", {"x": signal(1, 8)})])
    assert runs.first_failure.message == "it needs over the 200 MiB free"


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
    runs = run_in_child(tmp_path, model, [("target", {"n": np.array([2**56])})])
    assert runs.first_failure.kind == "memory"


def test_a_model_that_does_not_load_says_why_without_the_runtimes_source_lines(tmp_path):
    model = proto("g (float[N, 8] x) => (float[N, 8] y) { y = local.Odd(x) }", {})
    message = (
        run_in_child(tmp_path, model, [("target", {"x": signal(1, 8)})]).failures[LOAD].message
    )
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
    runs = run_in_child(tmp_path, model, [("target", {"x": z.astype(bfloat16), "z": z})])
    wanted = {"narrow": z.astype(int4), "half": z.astype(bfloat16), "wide": z}
    assert [d.relative for d in differences(wanted, runs.outputs(0)).values()] == [0, 0, 0]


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
