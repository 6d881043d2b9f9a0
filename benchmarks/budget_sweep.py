"""Measured peak against measured time for the gradient graph, over a range of budgets.

    python -m benchmarks.budget_sweep [--budgets 1200 900 ...] [--plot FILE]

Each budget, in MiB, is a run of the tool with `--max-slowdown 2`. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Figures, StepError, print_header, print_row
from benchmarks.workloads import WORKLOADS

WORKLOAD = WORKLOADS["saliency"]
FLAGS = ("--max-slowdown", "2", "--no-verify", "--no-measure")


def sweep(budgets_mib: list[int], folder: Path) -> tuple[Figures, dict[int, Figures]]:
    feed = WORKLOAD.save_feed(WORKLOAD.shape, folder / "feed.npz")
    for budget in budgets_mib:
        result = folder / f"{budget}.onnx"
        harness.optimise(WORKLOAD.path, result, feed, "--budget", f"{budget}MiB", *FLAGS)

    original, wanted = harness.measure_original(WORKLOAD.path, feed, fresh=True)
    print_header("Budget, MiB", "Peak, MiB", "Time / original's", "Error")
    print_row("original", f"{original.peak_mib:,.0f}", "1.00", "")
    results = {}
    for budget in budgets_mib:
        figures = harness.measure(folder / f"{budget}.onnx", feed, outputs=folder / "got.npz")
        error = harness.largest_error(wanted, folder / "got.npz")
        slowdown = figures.run_s / original.run_s
        print_row(f"{budget:,}", f"{figures.peak_mib:,.0f}", f"{slowdown:.2f}", f"{error:.0e}")
        results[budget] = figures
    return original, results


def plot(original: Figures, results: dict[int, Figures], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    points = {budget: (f.peak_mib, f.run_s / original.run_s) for budget, f in results.items()}
    axes.plot(original.peak_mib, 1, "o", color="#b5483a", label="original")
    axes.plot(*zip(*points.values(), strict=True), "o-", color="#1f6fb2", label="budget, MiB")
    for budget, point in points.items():
        axes.annotate(str(budget), point, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Measured peak, MiB", ylabel="Time / original's", xlim=(0, None))
    axes.set(title="The gradient of a 12-layer encoder, 1,024 tokens")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[1200, 900, 700, 560, 450, 350])
    parser.add_argument("--plot", type=Path, default=harness.ROOT / "docs" / "budget-sweep.png")
    args = parser.parse_args()
    try:
        with harness.work_folder(None, "budgets") as folder:
            original, results = sweep(sorted(args.budgets, reverse=True), folder)
    except StepError as failure:
        sys.exit(str(failure))
    plot(original, results, args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
