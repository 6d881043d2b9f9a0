"""Optimise each workload with the onnx-memopt command, and measure it before and after.

    python -m benchmarks.run [WORKLOAD...] [--keep DIR] [--json FILE] [--compare] [--fresh]

Both files run on a stock ONNX Runtime with default options, each in a fresh process. Nothing that
the tool says of itself is used. Prints Markdown tables, and exits 1 if a target is missed.
The slowdown is the median over warm runs of both, by turns in one more process. The original's
peak and the figures of other tools are cached; pass --fresh when their times matter, since a cached
time was taken under another load.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import onnxruntime as ort

from benchmarks import harness
from benchmarks.harness import Figures, StepError, print_header, print_row
from benchmarks.measure import THREADS
from benchmarks.rivals import RIVALS, Outcome, try_rival
from benchmarks.workloads import WORKLOADS, Workload
from onnx_memopt.validate.race import Race

LARGER_INPUT_GROWTH = 2
"""How many times the peak may grow at a workload's larger size."""


@dataclass
class Result:
    before: Figures
    after: Figures
    floor_mib: float  # weights and outputs, which no rewrite removes
    error: float
    tool_s: float
    race: Race
    larger_peak_mib: float | None = None
    rivals: dict[str, Outcome] = field(default_factory=dict)

    @property
    def shrink(self) -> float:
        return self.before.peak_mib / self.after.peak_mib

    @property
    def slowdown(self) -> float:
        return self.race.ratio

    def misses(self, workload: Workload) -> list[str]:
        holds = {
            "peak": self.shrink >= workload.shrink,
            "time": self.slowdown <= workload.time,
            "error": self.error <= workload.tolerance,
            "growth": (self.larger_peak_mib or 0) <= LARGER_INPUT_GROWTH * self.after.peak_mib,
        }
        return [target for target, held in holds.items() if not held]


def benchmark(workload: Workload, folder: Path, args: argparse.Namespace) -> Result:
    original, optimised, got = workload.path, folder / "out.onnx", folder / "outputs.npz"
    if not original.exists():
        raise StepError(f"no model: run python -m benchmarks.zoo {workload.model}")
    feed = workload.save_feed(workload.shape, folder / "feed.npz")
    flags = (*workload.flags, "--json", folder / "summary.json", *shlex.split(args.flags))
    tool_s = harness.optimise(original, optimised, feed, *flags)

    before, wanted = harness.measure_original(original, feed, fresh=args.fresh)
    after = harness.measure(optimised, feed, outputs=got)
    race = harness.race(original, optimised, feed, workload.time)
    floor_mib = original.stat().st_size / 2**20 + before.output_mib
    result = Result(before, after, floor_mib, harness.largest_error(wanted, got), tool_s, race)
    if workload.odd_shape:
        odd = workload.save_feed(workload.odd_shape, folder / "odd.npz")
        harness.measure(optimised, odd, runs=1, outputs=got)
        wanted_odd = harness.measure_original(original, odd, runs=1)[1]
        result.error = max(result.error, harness.largest_error(wanted_odd, got))
    got.unlink()
    if workload.larger:
        larger = workload.save_feed(workload.larger, folder / "larger.npz")
        result.larger_peak_mib = harness.measure(optimised, larger, runs=2).peak_mib
    if args.compare:
        for rival in RIVALS:
            result.rivals[rival] = try_rival(rival, original, feed, wanted, fresh=args.fresh)
    return result


def print_result(name: str, workload: Workload, result: Result) -> None:
    print_row(
        name,
        f"{result.before.peak_mib:,.0f}",
        f"{result.after.peak_mib:,.0f}",
        f"{result.floor_mib:,.0f}",
        f"{result.after.peak_mib / result.floor_mib:.1f}x",
        f"{result.shrink:.1f}x ({workload.shrink})",
        f"{result.slowdown:.2f} ({workload.time})",
        f"{result.race.low:.2f} to {result.race.high:.2f}",
        f"{result.error:.0e}",
        "" if result.larger_peak_mib is None else f"{result.larger_peak_mib:,.0f}",
        f"{result.tool_s:.0f}",
        ", ".join(result.misses(workload)),
    )


def print_comparison(workloads: dict[str, Workload], results: dict[str, Result]) -> None:
    print("\nPeak in MiB, with the time as a share of the original's:\n")
    print_header("Workload", "Original", *RIVALS, "onnx-memopt", "Lower than the best")
    for name, result in results.items():
        ours = Outcome(result.after.peak_mib, result.slowdown * result.before.run_s, result.error)
        cells = [
            describe(outcome, result.before.run_s, workloads[name].tolerance)
            for outcome in (*result.rivals.values(), ours)
        ]
        right = (o for o in result.rivals.values() if (o.error or 0) <= workloads[name].tolerance)
        best_mib = min(each.peak_mib or result.before.peak_mib for each in right)
        saving = f"{best_mib / result.after.peak_mib:.1f}x"
        print_row(name, f"{result.before.peak_mib:,.0f}", *cells, saving)


def describe(outcome: Outcome, original_s: float, tolerance: float) -> str:
    if outcome.peak_mib is None or outcome.run_s is None:
        return outcome.remark
    details = [f"{outcome.run_s / original_s:.2f}", outcome.remark]
    if (outcome.error or 0) > tolerance:
        details.append(f"error {outcome.error:.0e}")
    return f"{outcome.peak_mib:,.0f} ({'; '.join(filter(None, details))})"


def parse_arguments(workloads: dict[str, Workload], description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave feeds and results there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument("--compare", action="store_true", help=f"add {', '.join(RIVALS)}")
    parser.add_argument("--fresh", action="store_true", help="measure cached figures again")
    parser.add_argument("--flags", default="", help="more for onnx-memopt: --flags='--no-measure'")
    args = parser.parse_args()
    if unknown := set(args.names) - set(workloads):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    return args


def run_workloads(
    workloads: dict[str, Workload], description: str
) -> tuple[dict[str, Result], bool]:
    """Those that the command line names: their results, and whether all hold their targets."""
    args = parse_arguments(workloads, description)
    names = args.names or list(workloads)
    print(f"ONNX Runtime {ort.__version__} on {harness.processor()}, {THREADS} threads\n")
    print_header(
        *("Workload", "Before, MiB", "After, MiB", "Weights + outputs, MiB"),
        *("After, as a multiple of those", "Lower (target)", "Time (target)", "Range", "Error"),
        *("Larger input, MiB", "Tool, s", "Missed"),
    )
    results: dict[str, Result] = {}
    for name in names:
        try:
            with harness.work_folder(args.keep, name) as folder:
                results[name] = benchmark(workloads[name], folder, args)
        except StepError as failure:
            print_row(name, *[""] * 10, failure)
            continue
        print_result(name, workloads[name], results[name])
        if args.json:  # after every workload, so that an interrupted run keeps its figures
            stored = {done: asdict(result) for done, result in results.items()}
            args.json.write_text(json.dumps(stored, indent=2))
    if args.compare:
        print_comparison(workloads, results)
    held = [name for name, result in results.items() if not result.misses(workloads[name])]
    return results, held == names


def main() -> int:
    return 0 if run_workloads(WORKLOADS, __doc__)[1] else 1


if __name__ == "__main__":
    sys.exit(main())
