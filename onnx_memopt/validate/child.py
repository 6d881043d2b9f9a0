"""Runs a model in a child process, so that a crash or a lack of memory becomes a message."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

import proclimits
import psutil

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.limits import POLL_SECONDS
from onnx_memopt.units import MIB, format_bytes
from onnx_memopt.validate.job import (
    REPLY_MARK,
    Failure,
    Measurement,
    Reply,
    Request,
    Settings,
    Timing,
    Trial,
)
from onnx_memopt.validate.meters import private_bytes
from onnx_memopt.validate.race import WARM_UP_RUNS

_RESERVE_BYTES = 256 * MIB
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from onnx_memopt.validate.worker import main; main()"
)


def available_bytes() -> int:
    """The memory that a child can take without harm, within a container's limit too."""
    room = int(psutil.virtual_memory().available)
    if budget := proclimits.get_memory_budget():
        room = min(room, budget.available)
    return room - min(_RESERVE_BYTES, room // 8)


class Child:
    """One model in a process that stays loaded between runs. After a death, another starts.

    With `is_random`, outputs come from a new session each time, so that seeds start afresh.
    """

    def __init__(self, model_file: Path, settings: Settings, *, is_random: bool = False) -> None:
        self._model_file, self._settings, self._is_random = model_file, settings, is_random
        self._process: _Process | None = None
        self._timings: dict[Trial, list[Timing]] = {}
        self.measurement: Measurement | None = None

    def run(
        self,
        trial: Trial,
        outputs_file: Path | None = None,
        *,
        measure: bool = False,
        only_shapes: bool = False,
        timeout: float = math.inf,
    ) -> Failure | None:
        """Run once, or twice to set `measurement`; return why not, if the model does not run."""
        settings = self._settings
        if outputs_file and settings.provider != "cpu" and not only_shapes:
            # TF32 moves results whenever a shape changes, but is part of the time that users see.
            if measure and (failure := self.run(trial, measure=True)):
                return failure
            options = {**settings.provider_options, "use_tf32": "0"}
            settings, measure = dataclasses.replace(settings, provider_options=options), False
        if measure:
            self.close()  # A peak is that of a fresh process.
        is_apart = self._is_random and outputs_file is not None and not measure
        request = Request(
            self._model_file, settings, trial, outputs_file, only_shapes, measure, is_apart
        )
        reply = self._ask(request, timeout)
        if isinstance(reply, Failure):
            return reply
        self.measurement = reply.measurement or self.measurement
        if reply.measurement and settings.times_warm_runs:
            with contextlib.closing(self), contextlib.suppress(ChildProcessError):
                seconds = self.time(trial).seconds
                self.measurement = dataclasses.replace(reply.measurement, seconds=seconds)
        elif settings is not self._settings:
            self._timings.clear()
        elif not is_apart:
            self._timings.setdefault(trial, []).extend(reply.timings)
        return None

    def warm_up(self, trial: Trial) -> list[Timing]:
        """The first runs of `trial` in this process, with any that are missing made now."""
        while len(self._timings.setdefault(trial, [])) < WARM_UP_RUNS:
            self._timings[trial].append(self.time(trial))
        return self._timings[trial]

    def time(self, trial: Trial) -> Timing:
        """Time one more run. Raises `ChildProcessError` if it fails."""
        reply = self._ask(Request(self._model_file, self._settings, trial, repeats=True))
        if isinstance(reply, Failure):
            raise ChildProcessError(reply.message)
        return reply.timings[0]

    def leaves_room_for_another(self) -> bool:
        return self._process is None or self._process.private_bytes() < available_bytes()

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._process, self._timings = None, {}

    def _ask(self, request: Request, timeout: float = math.inf) -> Reply | Failure:
        self._process = self._process or _Process()
        reply = self._process.ask(request, timeout)
        if isinstance(reply, Failure) and reply.kind != "error":
            self.close()
            if reply.kind == "setup":
                raise InputError(reply.message)
        return reply


class _Process:
    """A worker that takes requests on its standard input, and sleeps between them."""

    def __init__(self) -> None:
        self._room_bytes = available_bytes()
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(os.getpid()), *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )
        self._worker: psutil.Process | None = None
        self._is_loaded = False
        self._messages: queue.Queue[Any] = queue.Queue()
        arguments = (self._popen.stdout, self._messages)
        threading.Thread(target=_read_messages, args=arguments, daemon=True).start()

    def ask(self, request: Request, timeout: float) -> Reply | Failure:
        """Wait for the answer, and watch the worker's memory meanwhile."""
        assert self._popen.stdin
        with contextlib.suppress(OSError):  # It has died, which the end of its output will tell.
            self._popen.stdin.write(pickle.dumps(request))
            self._popen.stdin.flush()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty, psutil.Error):
                match self._messages.get(timeout=POLL_SECONDS):
                    case int(pid):  # On Windows, the process that was started is only a launcher.
                        self._worker = psutil.Process(pid)
                    case None:
                        self._is_loaded = True
                    case str(last_words):
                        return self._death(last_words)
                    case Reply() | Failure() as reply:
                        return reply
            if self.private_bytes() > self._room_bytes:
                message = f"it needs over the {format_bytes(self._room_bytes)} free"
                return Failure("memory", message, not self._is_loaded)
        return Failure("timeout", f"it takes over {timeout:.0f} s")

    def private_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return private_bytes(self._worker) if self._worker else 0
        return 0

    def kill(self) -> None:
        if self._worker:
            with contextlib.suppress(psutil.Error):
                self._worker.kill()
        self._popen.kill()
        self._popen.wait()
        with contextlib.suppress(OSError):
            assert self._popen.stdin
            self._popen.stdin.close()

    def _death(self, last_words: str) -> Failure:
        status, at_load = self._popen.wait(), not self._is_loaded
        if status == -getattr(signal, "SIGKILL", 9) or "bad_alloc" in last_words:
            message = "the system killed it, as it does when memory runs out"
            return Failure("memory", message, at_load)
        cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
        message = f"the runtime crashed ({cause}): {last_words}".removesuffix(": ")
        return Failure("crash", message, at_load)


def _read_messages(output: IO[bytes], messages: queue.Queue[Any]) -> None:
    """Queue each message of a worker, and at its end the last other line that it printed."""
    last_words = ""
    with output:
        for line in output:
            text, mark, message = line.decode(errors="replace").partition(REPLY_MARK)
            if mark:
                messages.put(pickle.loads(bytes.fromhex(message)))
            elif text.strip():
                last_words = first_line(text)
    messages.put(last_words)
