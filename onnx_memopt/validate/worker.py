"""The child process: runs a model on stock ONNX Runtime, and imports little else."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import proclimits
import psutil

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.runtime.cuda import CUDA, prepare_cuda, unavailable
from onnx_memopt.validate.cuda import cuda_meter
from onnx_memopt.validate.job import (
    LOAD,
    PID_FILE,
    Failure,
    Job,
    Measurement,
    RaceJob,
    RawTensor,
    Settings,
    fetch,
    store,
)
from onnx_memopt.validate.meters import Meter, PrivateMeter, host_meter
from onnx_memopt.validate.race import WARM_UP_RUNS, run_race

_OUT_OF_MEMORY = re.compile(
    r"bad.alloc|failed to allocate|out of memory|cannot allocate|alloc(ation)?_failed", re.I
)
_TYPE_THAT_NUMPY_LACKS = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")
_SOURCE_LOCATION = re.compile(
    r"\S+\.(cc|h|cu):\d+ (\S+ )*?[\w:<>]+\(.*?\)( const)?( \[with .*?\])? "
)
_ERROR_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")

_MOST_RUNS = 200
_LEAST_TIMED_SECONDS = 0.2


def main() -> None:
    threading.Thread(target=_end_with, args=[int(sys.argv[2])], daemon=True).start()
    with contextlib.suppress(OSError):  # If memory runs out, Linux is to kill this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    ort.set_default_logger_severity(4)
    job = fetch(Path(sys.argv[1]))
    store(job.folder / PID_FILE, os.getpid())
    (_race if isinstance(job, RaceJob) else _run_trials)(job)
    os._exit(0)  # Tearing a large session down takes time and serves nobody.


def _end_with(parent_pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)


def _race(job: RaceJob) -> None:
    # Otherwise the idle model's threads spin on the cores that the other needs.
    config = {**job.settings.config, "session.force_spinning_stop": "1"}
    settings, feed = dataclasses.replace(job.settings, config=config), fetch(job.trial.feed_file)
    original, other = (
        functools.partial(_seconds_of, _runner(_open(file, settings), feed))
        for file in job.model_files
    )
    store(job.result_file, run_race(original, other, job.limit))


def _seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _run_trials(job: Job) -> None:
    """Run the trials in order, leaving a verdict for each; stop if the target fails."""
    session, settled = None, set()
    for position, (index, trial) in enumerate(job.trials.items()):
        if trial.group in settled:
            continue
        feed = fetch(trial.feed_file)
        meter = None
        try:
            if session is None or job.reload:
                session = None
                if job.measure and position == 0:
                    meter = _start_meter(job.settings)
                session = _open(job.model_file, job.settings)
                store(job.verdict_file(LOAD), None)
        except Exception as error:  # The runtime's errors share no base class.
            store(job.verdict_file(LOAD), _failure(error))
            return
        try:
            store(job.verdict_file(index), _run_trial(job, index, session, feed, meter))
            settled.add(trial.group)
        except Exception as error:
            store(job.verdict_file(index), _failure(error))
            if trial.group == "target":
                return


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


def _run_trial(
    job: Job, index: int, session: Any, feed: dict[str, Any], meter: Meter | None
) -> Measurement | None:
    load_peak_bytes = meter.peak_bytes() if meter else 0
    run = _runner(session, feed)
    start = time.perf_counter()
    outputs = run()
    seconds = [time.perf_counter() - start]
    if job.keep != "nothing":
        convert = _from_runtime if job.keep == "values" else _shape_of
        store(job.outputs_file(index), {name: convert(value) for name, value in outputs.items()})
    del outputs
    if meter is None:
        return None
    seconds.append(_seconds_of(run))  # The second run allocates the memory pattern.
    while job.settings.times_warm_runs and _needs_another_run(seconds):
        seconds.append(_seconds_of(run))
    meter.stop()
    mapped_bytes = meter.mapped_bytes() if isinstance(meter, PrivateMeter) else None
    return Measurement(
        meter.peak_bytes(), min(seconds), load_peak_bytes, meter.is_own, mapped_bytes
    )


def _needs_another_run(seconds: list[float]) -> bool:
    return len(seconds) < _MOST_RUNS and sum(seconds[WARM_UP_RUNS:]) < _LEAST_TIMED_SECONDS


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
