"""Hold the estimate of the peak against the peaks that `benchmarks.run` measured.

    python -m benchmarks.run --keep DIR --json FILE       # or benchmarks.census
    python -m benchmarks.estimate DIR FILE

The estimates are those of the command's own summaries, so nothing runs again. Exits 1 if the target
is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness import print_header, print_row
from onnx_memopt.units import MIB

TOLERANCE = 0.15
MOST_MISSED_SHARE = 0.05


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
        summary = json.loads((args.kept / name / "summary.json").read_text())
        cells, errors = [], []
        for side in ("before", "after"):
            estimated = summary[side]["estimated_peak_bytes"] / MIB
            measured = result[side]["peak_mib"]
            errors.append(estimated / measured - 1)
            cells += [f"{estimated:,.0f}", f"{measured:,.0f}", f"{errors[-1]:+.0%}"]
        print_row(name, *cells)
        misses += max(map(abs, errors)) > TOLERANCE
    print(
        f"\nMiB. Within {TOLERANCE:.0%} on both sides: {len(results) - misses} of {len(results)}."
    )
    return 1 if misses > MOST_MISSED_SHARE * len(results) else 0


if __name__ == "__main__":
    sys.exit(main())
