"""Hold the estimate of the peak against the peaks that `benchmarks.run` measured.

    python -m benchmarks.run --keep DIR --json FILE       # or benchmarks.census
    python -m benchmarks.estimate DIR FILE

Nothing is measured again. Where sizes depend on the data, a sample run tells them, as it does under
`onnx-memopt analyze --measure`; those rows are marked. Exits 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks.census import CENSUS
from benchmarks.harness import print_header, print_row
from benchmarks.workloads import WORKLOADS
from onnx_memopt.goal import Goal
from onnx_memopt.pipeline.baseline import observe_sizes, open_original
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB
from onnx_memopt.validate.bench import open_bench
from onnx_memopt.validate.job import Settings

TOLERANCE = 0.15
MOST_MISSED_SHARE = 0.1


def estimate_mib(model_file: Path, feed_file: Path) -> tuple[float, bool]:
    """The estimated peak, and whether it took a sample run."""
    subject = open_original(model_file, None, None, feed_file)
    with open_bench(Settings()) as bench:
        sizes = observe_sizes(subject.model, subject.sizes, subject.given, bench)
    return estimate_peak(subject.model, Goal(sizes)).peak_bytes / MIB, bool(sizes.observed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path, metavar="DIR", help="what benchmarks.run kept")
    parser.add_argument("figures", type=Path, metavar="FILE", help="the JSON that it wrote")
    args = parser.parse_args()
    results = json.loads(args.figures.read_text())

    columns = ("estimated", "measured", "error")
    print_header("Workload", *(f"{side}, {c}" for side in ("Before", "After") for c in columns))
    misses = 0
    for name, result in results.items():
        files = {"before": (WORKLOADS | CENSUS)[name].path, "after": args.kept / name / "out.onnx"}
        cells, errors = [], []
        for side, model_file in files.items():
            estimated, sampled = estimate_mib(model_file, args.kept / name / "feed.npz")
            measured = result[side]["peak_mib"]
            errors.append(estimated / measured - 1)
            cells += [f"{estimated:,.0f}{'*' * sampled}", f"{measured:,.0f}", f"{errors[-1]:+.0%}"]
        print_row(name, *cells)
        misses += max(map(abs, errors)) > TOLERANCE
    print(
        f"\nMiB. Within {TOLERANCE:.0%} on both sides: {len(results) - misses} of {len(results)}."
    )
    return 1 if misses > MOST_MISSED_SHARE * len(results) else 0


if __name__ == "__main__":
    sys.exit(main())
