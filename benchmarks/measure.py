"""Peak memory and time of one ONNX file on a stock ONNX Runtime, printed as one JSON line.

    python -m benchmarks.measure MODEL.onnx FEED.npz [--option no-pattern] [--provider cuda]

This shares no code with the product's own measurement, so that each checks the other. It needs
Linux and a process to itself. On the CPU, `peak_mib` is the highest resident size over loading and
all runs, less what the process held with its libraries imported and its inputs read. On CUDA it is
the device memory in use above the bare context, so nothing else may use the card meanwhile.
`mapped_mib` is the part of the peak that lies in mapped files, which the system can drop.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.hand_tiling import run_in_tiles

MIB = 2**20
THREADS = min(2, len(os.sched_getaffinity(0)))
SESSION_SWITCHES = {
    "no-pattern": "enable_mem_pattern",
    "no-arena": "enable_cpu_mem_arena",
    "no-reuse": "enable_mem_reuse",
}
CUDA_OPTIONS = {
    "exact-arena": {"arena_extend_strategy": "kSameAsRequested"},
    "no-tf32": {"use_tf32": "0"},
}


class HostMeter:
    """The growth of this process's resident size, from the kernel's high-water mark."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # restarts the mark
        self._start_mib, self._mapped_mib = map(self._status_mib, ("VmRSS", "RssFile"))

    def peak_mib(self) -> float:
        return self._status_mib("VmHWM") - self._start_mib

    def mapped_mib(self) -> float:
        return self._status_mib("RssFile") - self._mapped_mib

    @staticmethod
    def _status_mib(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


class DeviceMeter:
    """Memory taken from the first CUDA device. The arena keeps its peak, so sampling finds it."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self._start_bytes = self._least_bytes = self._free_bytes()

    def peak_mib(self) -> float:
        self._least_bytes = min(self._least_bytes, self._free_bytes())
        return (self._start_bytes - self._least_bytes) / MIB

    def _free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            sys.exit(f"{function} failed with CUDA error {status}")


class OpenVino:
    """Runs a model as an inference session would."""

    def __init__(self, core: Any, threads: int, model: str, *_: object, **__: object) -> None:
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        self._compiled = core.compile_model(model, "CPU", settings)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def run(self, _: None, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [*self._compiled(feed, share_inputs=True, share_outputs=True).to_tuple()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("feed")
    # The runtime allocates its memory pattern on the second run, on top of the first.
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--provider", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--option", action="append", default=[], choices=[*SESSION_SWITCHES, *CUDA_OPTIONS]
    )
    parser.add_argument("--callers", type=int, default=1, help="runs at once on the one session")
    parser.add_argument(
        "--between", action="append", default=[], metavar="FEED", help="run before each run"
    )
    parser.add_argument("--save", metavar="FILE", help="write the outputs there, as .npz")
    parser.add_argument("--planned", action="store_true", help="run with onnx_memopt.Session")
    parser.add_argument("--openvino", action="store_true", help="run with OpenVINO")
    parser.add_argument("--evict", metavar="BUDGET", help="with --planned: evict to stay under it")
    parser.add_argument("--tiles", type=int, nargs=2, metavar=("SIDE", "OVERLAP"), help="by hand")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    feed, *between = (dict(np.load(file)) for file in (args.feed, *args.between))
    options = ort.SessionOptions()
    options.intra_op_num_threads = args.threads
    options.log_severity_level = 3
    provider_options: dict[str, str] = {}
    for name in args.option:
        if name in SESSION_SWITCHES:
            setattr(options, SESSION_SWITCHES[name], False)
        elif args.provider == "cuda":
            provider_options |= CUDA_OPTIONS[name]

    provider = f"{args.provider.upper()}ExecutionProvider"
    if provider not in ort.get_available_providers():
        sys.exit(f"{provider} is not available: install onnxruntime-gpu")
    if args.provider == "cuda":
        ort.preload_dlls()
    session_class: Any = ort.InferenceSession
    if args.planned:
        from onnx_memopt import Session

        session_class = Session
    if args.openvino:
        from openvino import Core

        session_class = partial(OpenVino, Core(), args.threads)
    eviction = {"budget": args.evict, "evict": True} if args.evict else {}

    meter = DeviceMeter() if args.provider == "cuda" else HostMeter()
    start = time.perf_counter()
    session = session_class(
        args.model, options, providers=[(provider, provider_options)], **eviction
    )
    figures = {"load_s": time.perf_counter() - start, "load_peak_mib": meter.peak_mib()}
    if provider not in session.get_providers():
        sys.exit(f"the runtime fell back from {provider} to the CPU")

    def run() -> list[np.ndarray]:
        return run_in_tiles(session, feed, *args.tiles) if args.tiles else session.run(None, feed)

    seconds: list[float] = []
    outputs: list[np.ndarray] = []
    for _ in range(args.runs):
        outputs.clear()
        for each in between:
            session.run(None, each)
        start = time.perf_counter()
        with ThreadPoolExecutor(args.callers) as others:
            running = [others.submit(run) for _ in range(args.callers - 1)]
            outputs = run()
        while running:
            running.pop().result()
        seconds.append(time.perf_counter() - start)
        figures["peak_mib"] = meter.peak_mib()
    figures["mapped_mib"] = meter.mapped_mib() if isinstance(meter, HostMeter) else 0
    figures["run_s"] = min(seconds)
    figures["output_mib"] = sum(output.nbytes for output in outputs) / MIB
    if args.save:
        np.savez(args.save, *outputs)
    print(json.dumps({name: round(figure, 5) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
