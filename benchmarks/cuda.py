"""Device memory and time on CUDA, before and after, with default provider options.

    python -m benchmarks.cuda [CASE...] [--keep DIR]

It needs onnxruntime-gpu and a card that nothing else uses. Memory is what the device holds above
the bare context after eight runs. Outputs are compared in runs of their own, with TF32 off.
`--rehearse` goes through the same steps on the CPU at tiny sizes, and holds them to no target.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import StepError, print_header, print_row
from benchmarks.workloads import WORKLOADS, Shape

RUNS = 8


@dataclass(frozen=True)
class Case:
    workload: str  # gives the model, the inputs and the tolerance
    shape: Shape
    rehearsal_shape: Shape
    shrink: float = 0  # target: original peak / optimised peak, at least
    max_slowdown: float = 1.1
    session_mib: float | None = None  # if set, Session runs the original and may hold this much


CASES = {
    "minilm-1.3": Case("embed-batch", (128, 512), (4, 32), shrink=7, max_slowdown=1.3),
    "minilm": Case("embed-batch", (128, 512), (4, 32), shrink=3.5),
    "resnet50": Case("cnn-batch", (256, 3, 224, 224), (2, 3, 64, 64), shrink=5, max_slowdown=1.3),
    "dinov2": Case("vit-large-image", (1, 3, 896, 896), (1, 3, 56, 56), shrink=4, max_slowdown=1.5),
    "ocr": Case("ocr-page", (1, 3, 2560, 1920), (1, 3, 128, 96), shrink=3, max_slowdown=1.5),
    "minilm-session": Case("embed-batch", (128, 512), (4, 32), session_mib=2600),
}


def benchmark(name: str, folder: Path, *, rehearse: bool) -> bool:
    """Print the case's row, and return whether its targets hold."""
    case = CASES[name]
    workload = WORKLOADS[case.workload]
    device = ("--provider", "cpu" if rehearse else "cuda")
    shape = case.rehearsal_shape if rehearse else case.shape
    feed = workload.save_feed(shape, folder / "feed.npz")
    result, result_flags = workload.path, ["--planned"]
    if case.session_mib is None:
        result, result_flags = folder / "out.onnx", []
        harness.optimise(workload.path, result, feed, *device, "--max-slowdown", case.max_slowdown)

    before = harness.measure(workload.path, feed, *device, runs=RUNS)
    after = harness.measure(result, feed, *device, *result_flags, runs=RUNS)
    wanted, got = folder / "wanted.npz", folder / "got.npz"
    exact = (*device, "--option=no-tf32")
    harness.measure(workload.path, feed, *exact, runs=1, outputs=wanted)
    harness.measure(result, feed, *exact, *result_flags, runs=1, outputs=got)
    error = harness.largest_error(wanted, got)

    target_mib = case.session_mib or before.peak_mib / case.shrink
    slowdown = after.run_s / before.run_s
    holds = {
        "peak": rehearse or after.peak_mib <= target_mib,
        "time": rehearse or slowdown <= case.max_slowdown,
        "error": error <= workload.tolerance,
    }
    print_row(
        name,
        "x".join(map(str, shape)),
        f"{before.peak_mib:,.0f}",
        f"{after.peak_mib:,.0f} ({target_mib:,.0f})",
        f"{before.peak_mib / after.peak_mib:.1f}x",
        f"{before.run_s * 1000:.1f}",
        f"{slowdown:.2f} ({case.max_slowdown})",
        f"{error:.0e}",
        ", ".join(target for target, held in holds.items() if not held),
    )
    return all(holds.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave feeds and results there")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"unknown case: {', '.join(sorted(unknown))}")
    print_header(
        *("Case", "Input", "Before, MiB", "After, MiB (target)", "Lower", "Before, ms"),
        *("Time (target)", "Error", "Missed"),
    )
    all_held = True
    for name in args.names or CASES:
        try:
            with harness.work_folder(args.keep, name) as folder:
                all_held &= benchmark(name, folder, rehearse=args.rehearse)
        except StepError as failure:
            print_row(name, *[""] * 7, failure)
            all_held = False
    return 0 if all_held else 1


if __name__ == "__main__":
    sys.exit(main())
