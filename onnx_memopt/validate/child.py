"""Runs a model in a child process, so that a crash or a lack of memory becomes a message."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import proclimits
import psutil

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.units import MIB, format_bytes
from onnx_memopt.validate.job import (
    LOAD,
    PID_FILE,
    Failure,
    Job,
    Measurement,
    RaceJob,
    Settings,
    Trial,
    fetch,
    store,
)

_RESERVE_BYTES = 256 * MIB
_WATCH_SECONDS = 0.05
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from onnx_memopt.validate.worker import main; main()"
)


@dataclass
class Runs:
    """What became of each trial, by its index."""

    measurement: Measurement | None = None
    output_files: dict[int, Path] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)

    @property
    def first_failure(self) -> Failure | None:
        """Why the model did not load or the first trial did not run."""
        return self.failures.get(LOAD) or self.failures.get(0)

    def outputs(self, index: int) -> Mapping[str, Any]:
        outputs: Mapping[str, Any] = fetch(self.output_files[index])
        return outputs


def available_bytes() -> int:
    """The memory that a child can take without harm, within a container's limit too."""
    room = int(psutil.virtual_memory().available)
    if budget := proclimits.get_memory_budget():
        room = min(room, budget.available)
    return room - min(_RESERVE_BYTES, room // 8)


def run_model(
    model_file: Path,
    trials: Sequence[Trial],
    settings: Settings,
    folder: Path,
    *,
    measure: bool = False,
    keep: Literal["values", "shapes", "nothing"] = "values",
    reload: bool = False,
) -> Runs:
    """Run the trials, measuring the first if asked. Files go into a new folder within `folder`."""
    if settings.provider != "cpu" and keep == "values":
        # TF32 moves results whenever a shape changes, but it is part of the time that users see.
        options = {**settings.provider_options, "use_tf32": "0"}
        timed = Runs()
        if measure:
            timed = run_model(
                model_file, trials[:1], settings, folder, measure=True, keep="nothing"
            )
        if timed.first_failure:
            return timed
        settings = dataclasses.replace(settings, provider_options=options)
        runs, measure = Runs(timed.measurement), False
    else:
        runs = Runs()

    pending = dict(enumerate(trials))
    while pending and not runs.first_failure:
        job_folder = Path(tempfile.mkdtemp(dir=folder))
        job = Job(model_file, settings, pending, job_folder, measure and 0 in pending, keep, reload)
        pending = _collect(job, execute(job), runs)
    if runs.first_failure and runs.first_failure.kind == "setup":
        raise InputError(runs.first_failure.message)
    return runs


def _collect(job: Job, death: Failure | None, runs: Runs) -> dict[int, Trial]:
    """Note the child's verdicts, and return the trials that it did not live to try."""
    load = job.verdict_file(LOAD)
    if failure := fetch(load) if load.exists() else death:
        runs.failures[LOAD] = failure
        return {}
    settled: set[str] = set()
    pending = {}
    for index, trial in job.trials.items():
        if trial.group in settled:
            continue
        if not job.verdict_file(index).exists():
            if death is None:
                pending[index] = trial
            else:
                runs.failures[index], death = death, None
        elif isinstance(verdict := fetch(job.verdict_file(index)), Failure):
            runs.failures[index] = verdict
        else:
            runs.measurement = verdict or runs.measurement
            runs.output_files[index] = job.outputs_file(index)
            settled.add(trial.group)
    return pending


def execute(job: Job | RaceJob) -> Failure | None:
    """Start a child and watch its memory; return how it died, if it did."""
    job_file, log_file = job.folder / "job", job.folder / "log"
    store(job_file, job)
    room_bytes = available_bytes()
    command = [
        sys.executable,
        "-P",
        "-c",
        _START,
        str(job_file),
        str(os.getpid()),
        *filter(None, sys.path),
    ]
    with (
        log_file.open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
    ):
        worker = None
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = child.wait(_WATCH_SECONDS)
                    break
                worker = worker or _worker_of(job.folder)
                if worker and _private_bytes(worker) > room_bytes:
                    return Failure("memory", f"it needs over the {format_bytes(room_bytes)} free")
        finally:
            if worker:
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            child.kill()
            child.wait()
    return _death(status, log_file) if status else None


def _worker_of(job_folder: Path) -> psutil.Process | None:
    try:
        return psutil.Process(fetch(job_folder / PID_FILE))
    except (FileNotFoundError, psutil.Error):
        return None


def _private_bytes(worker: psutil.Process) -> int:
    """The resident memory that the system cannot simply drop, as it can mapped weights."""
    try:
        memory = worker.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _death(status: int, log_file: Path) -> Failure:
    last_words = first_line(log_file.read_text(errors="replace").strip().rpartition("\n")[2] or "-")
    if status == -getattr(signal, "SIGKILL", 9) or "bad_alloc" in last_words:
        return Failure("memory", "the system killed it, as it does when memory runs out")
    cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
    return Failure("crash", f"the runtime crashed ({cause}): {last_words}".removesuffix(": -"))
