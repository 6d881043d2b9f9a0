"""The child process: runs a model on stock ONNX Runtime, and imports little else."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import math
import operator
import os
import pickle
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import proclimits
import psutil

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.runtime.cuda import CUDA, prepare_cuda, unavailable
from onnx_memopt.validate.job import (
    REPLY_MARK,
    Failure,
    Measurement,
    RawTensor,
    Reply,
    Request,
    Settings,
    Timing,
    fetch,
    store,
)
from onnx_memopt.validate.meters import Meter, PrivateMeter, cuda_meter, host_meter, waited_seconds

_OUT_OF_MEMORY = re.compile(
    r"bad.alloc|failed to allocate|out of memory|cannot allocate|alloc(ation)?_failed", re.I
)
_TYPE_THAT_NUMPY_LACKS = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")
_SOURCE_LOCATION = re.compile(
    r"\S+\.(cc|h|cu):\d+ (\S+ )*?[\w:<>]+\(.*?\)( const)?( \[with .*?\])? "
)
_ERROR_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")

_LEAST_TIMED_SECONDS = 0.02
"""How long a short run is repeated, as a process that has just woken finds cold caches. A run of
0.21 ms takes 0.54 alone, 0.34 at best within 2 ms, and 0.21 within this time."""


def main() -> None:
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    with contextlib.suppress(OSError):  # If memory runs out, Linux is to kill this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    ort.set_default_logger_severity(4)
    ort.disable_telemetry_events()
    _send(os.getpid())
    worker = Worker(on_load=lambda: _send(None))
    with contextlib.suppress(EOFError):
        while True:
            _send(worker.answer(pickle.load(sys.stdin.buffer)))
    os._exit(0)  # Tearing a large session down takes time and serves nobody.


def _send(message: object) -> None:
    os.write(sys.stdout.fileno(), f"{REPLY_MARK}{pickle.dumps(message).hex()}\n".encode())


def _end_with(parent_pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)


class Worker:
    """Answers requests about one model. It keeps its session, and the last feed."""

    def __init__(self, on_load: Callable[[], None] = lambda: None) -> None:
        self._on_load = on_load
        self._sessions: list[tuple[Settings, Any]] = []
        self._feeds: dict[Path, dict[str, Any]] = {}

    def answer(self, request: Request) -> Reply | Failure:
        if (feed_file := request.trial.feed_file) not in self._feeds:
            self._feeds.clear()
            self._feeds[feed_file] = fetch(feed_file)
        if request.settings.in_pieces:  # This process ends by a kill, and its parent clears up.
            tempfile.tempdir = str(feed_file.parent)
        session = None
        try:
            meter = _start_meter(request.settings) if request.measure else None
            session = self._session(request)
            self._on_load()
            return _run(request, session, self._feeds[feed_file], meter)
        except Exception as error:  # The runtime's errors share no base class.
            return dataclasses.replace(_failure(error), at_load=session is None)

    def _session(self, request: Request) -> Any:
        if request.is_apart:
            return _open(request.model_file, request.settings)
        if not self._sessions or self._sessions[0][0] != request.settings:
            self._sessions.clear()
            self._sessions.append((request.settings, _open(request.model_file, request.settings)))
        return self._sessions[0][1]


def _failure(error: Exception) -> Failure:
    if isinstance(error, InputError):
        return Failure("setup", str(error))
    text = _SOURCE_LOCATION.sub("", _ERROR_CODE.sub("", first_line(error, 2000)))
    is_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text)
    return Failure("memory" if is_memory else "error", first_line(text))


def _device_id(settings: Settings) -> int | None:
    device, _, number = settings.provider.partition(":")
    return int(number or 0) if device == "cuda" else None


def _start_meter(settings: Settings) -> Meter:
    if (device_id := _device_id(settings)) is None:
        return PrivateMeter() if settings.counts_mapped_apart else host_meter()
    prepare_cuda()
    return cuda_meter(device_id)


def usable_cores() -> int:
    """Within the process's affinity, and a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, proclimits.get_cpu_limit() or math.inf))


def _open(model_file: Path, settings: Settings) -> Any:
    options = ort.SessionOptions()
    if (cores := usable_cores()) < (os.cpu_count() or 0):
        # The runtime would start a thread for each core of the host, however few it may use.
        options.intra_op_num_threads = cores
    # Otherwise an idle model's threads spin on the cores that the other needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.options.items():
        setattr(options, name, value)
    for key, text in settings.config.items():
        options.add_session_config_entry(key, text)
    for library in settings.custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            cause = _failure(error).message
            raise InputError(f"cannot load the custom operators in {library}: {cause}") from error

    if settings.in_pieces:
        from onnx_memopt.validate.spilling import SpillingSession

        return SpillingSession(model_file, options)
    if (device_id := _device_id(settings)) is None:
        provider = ("CPUExecutionProvider", dict(settings.provider_options))
    else:
        prepare_cuda()
        provider = (CUDA, {"device_id": str(device_id), **settings.provider_options})
    session = ort.InferenceSession(str(model_file), options, providers=[provider])
    if provider[0] not in session.get_providers():  # The runtime fell back to the CPU.
        raise unavailable(f"the CUDA provider does not start on device {device_id}")
    session.disable_fallback()
    return session


def _runner(session: Any, feed: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """A function that runs the session on `feed`, and returns the outputs by name."""
    names = [output.name for output in session.get_outputs()]
    is_raw = any(_TYPE_THAT_NUMPY_LACKS.fullmatch(output.type) for output in session.get_outputs())
    feed = {name: _to_runtime(value, always=is_raw) for name, value in feed.items()}
    run = session.run_with_ort_values if is_raw else session.run
    return lambda: dict(zip(names, run(names, feed), strict=True))


def _run(request: Request, session: Any, feed: dict[str, Any], meter: Meter | None) -> Reply:
    load_peak_bytes = meter.peak_bytes() if meter else 0
    run = _runner(session, feed)
    timing, outputs = _timed(run, _LEAST_TIMED_SECONDS if request.repeats else 0)
    if request.outputs_file:
        convert = _shape_of if request.only_shapes else _from_runtime
        store(request.outputs_file, {name: convert(value) for name, value in outputs.items()})
    del outputs
    if meter is None:
        return Reply([timing])
    timings = [timing, _timed(run, 0)[0]]  # The second run allocates the memory pattern.
    if (callers := request.settings.concurrency) > 1:
        with ThreadPoolExecutor(callers) as pool:
            for _ in range(2):
                list(pool.map(operator.call, [run] * callers))
    meter.stop()
    mapped_bytes = meter.mapped_bytes() if isinstance(meter, PrivateMeter) else None
    seconds = min(each.seconds for each in timings)
    return Reply(
        timings,
        Measurement(meter.peak_bytes(), seconds, load_peak_bytes, meter.is_own, mapped_bytes),
    )


def _timed(run: Callable[[], dict[str, Any]], least: float) -> tuple[Timing, dict[str, Any]]:
    """The best of as many runs as take `least` seconds, and the outputs of the last."""
    waited, total, seconds = waited_seconds(), 0.0, []
    while True:
        start = time.perf_counter()
        outputs = run()
        seconds.append(time.perf_counter() - start)
        if (total := total + seconds[-1]) >= least:
            share = max(0, waited_seconds() - waited) / total
            return Timing(min(seconds), share, len(seconds)), outputs
        del outputs


def _to_runtime(value: Any, *, always: bool) -> Any:
    if isinstance(value, RawTensor):
        made = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), value.element_type)
        ctypes.memmove(made.data_ptr(), value.data, len(value.data))
        return made
    return ort.OrtValue.ortvalue_from_numpy(value) if always else value


def _from_runtime(value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        if not _TYPE_THAT_NUMPY_LACKS.fullmatch(value.data_type()):
            return value.numpy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return RawTensor(value.element_type(), tuple(value.shape()), data)
    return value


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, ort.OrtValue):
        return tuple(value.shape()) if value.is_tensor() else None
    return value.shape if isinstance(value, np.ndarray) else None
