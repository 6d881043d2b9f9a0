"""One file for a whole service: smaller calls, a mix of sizes, several callers, and no arena.

    python -m benchmarks.traffic [WORKLOAD...]

Each file is made for its workload's size. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads import WORKLOADS

MOST_TIME: dict[str, dict[tuple[int, ...], float]] = {
    "embed-batch": {(1, 12): 1.05, (4, 64): 1.1, (5, 301): 1.1},
    "embed-int8": {(1, 12): 1.1, (4, 64): 1.1, (5, 301): 1.15},
    "cnn-batch": {(1, 3, 224, 224): 1.1, (5, 3, 224, 224): 1.1},
    "tts-paragraph": {(1, 20): 1.1, (1, 133): 1.1},
    "ocr-page": {(1, 3, 64, 320): 1.1, (1, 3, 736, 960): 1.15},
    "upscaler": {(1, 3, 64, 64): 1.1, (1, 3, 331, 413): 1.15},
}
UNCHECKED = ("--no-verify", "--no-measure")
Row = tuple[str, float, float]
"""What was measured, its value, and the most that it may be."""


def mixed_sizes(name: str, folder: Path) -> Iterator[Row]:
    workload, result = WORKLOADS[name], folder / "out.onnx"
    target = workload.save_feed(workload.shape, folder / "feed.npz")
    harness.optimise(workload.path, result, target, *workload.flags, *UNCHECKED)
    between = []
    for index, (shape, most) in enumerate(MOST_TIME[name].items()):
        feed = workload.save_feed(shape, folder / f"{index}.npz")
        between += ["--between", feed]
        ratio = harness.race(workload.path, result, feed, most).ratio
        yield f"time at {'x'.join(map(str, shape))}", ratio, most
    alone_mib = harness.measure(result, target, runs=2).peak_mib
    mixed_mib = harness.measure(result, target, *between, runs=2).peak_mib
    yield "peak of all sizes by turns, as a share of the target's", mixed_mib / alone_mib, 1.25
    if name == "embed-batch":
        bare_mib = harness.measure(result, target, "--option", "no-arena").peak_mib
        yield "peak without the arena, as a share", bare_mib / alone_mib, 1.1
        goal = ("--concurrency", 4, "--budget", "400MiB")
        harness.optimise(workload.path, result, target, *goal, *UNCHECKED)
        peak_mib = harness.measure(result, target, "--callers", 4).peak_mib
        yield "peak of four callers under a budget, MiB", peak_mib, 400


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(MOST_TIME))
    names = parser.parse_args().names or list(MOST_TIME)
    if unknown := set(names) - set(MOST_TIME):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    harness.print_header("Workload", "Measured", "Value", "At most")
    holds = True
    for name in names:
        with harness.work_folder(None, name) as folder:
            for label, value, most in mixed_sizes(name, folder):
                harness.print_row(name, label, f"{value:.2f}", most)
                holds &= value <= most
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
