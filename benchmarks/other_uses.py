"""Results used otherwise than they were optimised for, single passes, and the tool's own figures.

    python -m benchmarks.other_uses

Each file is measured in a fresh process, several times in turn with its original, and the best
times count. Exits 1 if a target is missed.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.workloads import WORKLOADS, floats

ROUNDS = 3
MIB = 2**20
Row = tuple[str, float, float]
"""What was measured, its value, and the most that it may be."""


def ratios(original: Path, result: Path, feed: Path, runs: int = 3) -> tuple[float, float]:
    """The result's peak and time, as shares of the original's."""
    rounds = harness.measure_pairs(original, result, feed, ROUNDS, runs=runs)
    (peak, seconds), (new_peak, new_seconds) = (
        (max(each.peak_mib for each in side), min(each.run_s for each in side))
        for side in zip(*rounds, strict=True)
    )
    return new_peak / peak, new_seconds / seconds


def without_flags(folder: Path) -> Iterator[Row]:
    workload, result = WORKLOADS["embed-batch"], folder / "out.onnx"
    harness.run_module("onnx_memopt", workload.path, "-o", result)
    feed = workload.save_feed(workload.shape, folder / "feed.npz")
    yield "MiniLM with only `-o`: peak at 32x512", ratios(workload.path, result, feed, 2)[0], 0.2
    feed = workload.save_feed((1, 16), folder / "feed.npz")
    yield "The same file: time at 1x16", ratios(workload.path, result, feed, 500)[1], 1.15


def own_figures(folder: Path) -> Iterator[Row]:
    workload, result, summary = WORKLOADS["embed-batch"], folder / "out.onnx", folder / "out.json"
    feed = workload.save_feed(workload.shape, folder / "feed.npz")
    harness.optimise(workload.path, result, feed, "--json", summary)
    for side, file in (("before", workload.path), ("after", result)):
        stated_mib = json.loads(summary.read_text())[side]["peak_bytes"] / MIB
        error = abs(stated_mib / harness.measure(file, feed).peak_mib - 1)
        yield f"MiniLM: error of the summary's peak {side}", error, 0.1


def equal_lengths(folder: Path) -> Iterator[Row]:
    for name in ("rnn-packed", "rnn-loop"):
        workload, result, feed = WORKLOADS[name], folder / "out.onnx", folder / "feed.npz"
        harness.optimise(workload.path, result, workload.save_feed(workload.shape, feed))
        rows, steps = workload.shape
        np.savez(feed, **workload.feed(workload.shape) | {"lengths": np.full(rows, steps)})
        yield f"{name}: time with equal lengths", ratios(workload.path, result, feed)[1], 1.15


def schedule_alone(folder: Path) -> Iterator[Row]:
    model, result = harness.ROOT / "models" / "branches.onnx", folder / "out.onnx"
    np.savez(feed := folder / "feed.npz", **floats("x")((64, 512, 16)))
    harness.optimise(model, result, feed, "--passes", "schedule")
    yield "branches.onnx with `schedule` alone: peak", ratios(model, result, feed)[0], 1


def help_seconds(folder: Path) -> Iterator[Row]:
    start = time.perf_counter()
    harness.run_module("onnx_memopt", "--help")
    yield "`--help`, seconds", time.perf_counter() - start, 0.3


def main() -> int:
    harness.print_header("Measured", "Value", "At most")
    holds = True
    for case in (without_flags, own_figures, equal_lengths, schedule_alone, help_seconds):
        with harness.work_folder(None, case.__name__) as folder:
            for label, value, most in case(folder):
                harness.print_row(label, f"{value:.2f}", most)
                holds &= value <= most
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
