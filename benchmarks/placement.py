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
from onnx_memopt.solvers.placement import Block, place


def read_blocks(path: Path) -> list[Block]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [Block(int(row["size"]), int(row["lower"]), int(row["upper"]) - 1) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.csv"))
    if not paths:
        parser.error(f"no .csv file in {args.folder}")

    print_header("Problem", "Blocks", "Height over bound", "Seconds")
    ratios = []
    for path in paths:
        blocks = read_blocks(path)
        start = time.process_time()
        found = place(blocks)
        seconds = time.process_time() - start
        ratios.append(found.height / found.lower_bound)
        print_row(path.stem, len(blocks), f"{ratios[-1]:.3f}", f"{seconds:.2f}")
    print_row("Mean", "", f"{statistics.mean(ratios):.3f}", "")


if __name__ == "__main__":
    main()
