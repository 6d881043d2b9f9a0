"""Holding a result to what else accepts its original: the checker, a reload and old runtimes."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from tests.helpers import session

OLD_VERSIONS = ("1.19.2", "1.22.1", "1.26.0")
_OLD_FOLDER = Path.home() / ".cache" / "memopt-runtimes"
_SERVER = """
import pickle, sys, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
while sys.stdin.buffer.peek():
    data, feed = pickle.load(sys.stdin.buffer)
    try:
        answer = ort.InferenceSession(data, options).run(None, feed)
    except Exception as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


def install_old_runtimes():
    for version in OLD_VERSIONS:
        if not (folder := _OLD_FOLDER / version).exists():
            pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder]
            subprocess.run([*pip, f"onnxruntime=={version}"], check=True)


@functools.cache
def _old_runtime(version):
    """A child process, which ends with this one's end of its pipe."""
    settings = os.environ | {"PYTHONPATH": str(_OLD_FOLDER / version), "ORT_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-c", _SERVER], env=settings, **pipes)


def _on_old_runtime(version, proto, feed):
    child = _old_runtime(version)
    try:
        pickle.dump((proto.SerializeToString(), feed), child.stdin)
        child.stdin.flush()
        answer = pickle.load(child.stdout)
    except (EOFError, BrokenPipeError):
        _old_runtime.cache_clear()
        answer = f"the process ended with {child.wait()}"
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return answer


def _checked(proto, _):
    onnx.checker.check_model(proto, full_check=True)
    return []


def _reloaded(proto, feed):
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(Path(folder) / "saved.onnx")
        session(proto, options)
        return session(onnx.load(options.optimized_model_filepath)).run(None, feed)


_STEPS = {"checker": _checked, "reload": _reloaded}
_STEPS |= {version: functools.partial(_on_old_runtime, version) for version in OLD_VERSIONS}


class Portability:
    """The steps that one original passes on one feed, with its outputs there."""

    def __init__(self, model, feed, outputs, compare):
        """`compare` takes the original's outputs and others, and raises if they differ."""
        self._compare = compare
        self._feed, self._ranks, self.passed = feed, [each.ndim for each in outputs], {}
        for name, step in _STEPS.items():
            try:
                found = step(self._proto(model), feed)
                compare(outputs[: len(found)], found)  # STFT of complex numbers is wrong in 1.19
            except Exception:  # the runtime's errors share no base class
                continue
            self.passed[name] = found

    def _proto(self, model):
        """The checker wants the ranks of the outputs."""
        model = model.clone()
        for value, rank in zip(model.graph.outputs, self._ranks, strict=True):
            value.shape = value.shape or ir.Shape([None] * rank)
        return ir.to_proto(model)

    def hold(self, result):
        for name, wanted in self.passed.items():
            try:
                self._compare(wanted, _STEPS[name](self._proto(result), self._feed))
            except Exception as error:
                raise AssertionError(f"not portable ({name}): {error}") from None
