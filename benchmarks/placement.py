"""Arena height over its lower bound, for placement problems in MiniMalloc's CSV format.

    python -m benchmarks.placement FOLDER

A row is `id,lower,upper,size`, alive over [lower, upper). The figures in the docs are for the
folder `benchmarks/challenging` of github.com/google/minimalloc.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import time
from pathlib import Path

from benchmarks.harness import print_header, print_row
from onnx_memopt.solvers import placement_search  # noqa: F401  Loaded before the clock starts.
from onnx_memopt.solvers.placement import DEFAULT_SEARCH_SECONDS, Block, place


def read_blocks(path: Path) -> list[Block]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [Block(int(row["size"]), int(row["lower"]), int(row["upper"]) - 1) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=DEFAULT_SEARCH_SECONDS)
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.csv"))
    if not paths:
        parser.error(f"no .csv file in {args.folder}")

    print_header("Problem", "Blocks", "First fit", "With the search", "Seconds")
    ratios = []
    for path in paths:
        blocks = read_blocks(path)
        greedy = place(blocks, search_seconds=0)
        start = time.perf_counter()
        found = place(blocks, search_seconds=args.seconds)
        seconds = time.perf_counter() - start
        ratios.append([result.height / result.lower_bound for result in (greedy, found)])
        print_row(path.stem, len(blocks), *(f"{r:.3f}" for r in ratios[-1]), f"{seconds:.2f}")
    means = (statistics.mean(column) for column in zip(*ratios, strict=True))
    print_row("Mean", "", *(f"{mean:.3f}" for mean in means), "")


if __name__ == "__main__":
    main()
