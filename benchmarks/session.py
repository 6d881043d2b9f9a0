"""`onnx_memopt.Session` against the stock runtime, each in a fresh process.

python -m benchmarks.session                   # unoptimised files, eviction
python -m benchmarks.session --changing-sizes  # 200 runs of the text detector
python -m benchmarks.session --optimised DIR   # the files of `benchmarks.run --keep DIR`
python -m benchmarks.session --arenas          # stored plans against their lower bounds
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    largest_error,
    measure,
    print_header,
    print_row,
    run_module,
    work_folder,
)
from benchmarks.measure import HostMeter
from benchmarks.workloads import WORKLOADS, Shape
from onnx_memopt import Session, optimize

MIB = 2**20
UNOPTIMISED: dict[str, tuple[Shape, tuple[str, ...]]] = {
    "embed-batch": ((8, 512), ()),
    "cnn-batch": ((8, 3, 224, 224), ()),
    "saliency": (WORKLOADS["saliency"].shape, ("--evict", "600MiB")),
}
LARGEST_PAGE = (1280, 960)
COLUMNS = ("Workload", "Stock, MiB", "Session, MiB", "Time ratio", "Largest error")


def compare(label: str, model: Path, feed: Path, *flags: str) -> None:
    with work_folder(None, "outputs") as folder:
        wanted, got = folder / "wanted.npz", folder / "got.npz"
        stock = measure(model, feed, outputs=wanted)
        planned = measure(model, feed, "--planned", *flags, outputs=got)
        peaks = (f"{figures.peak_mib:.0f}" for figures in (stock, planned))
        ratio, error = planned.run_s / stock.run_s, largest_error(wanted, got)
        print_row(label, *peaks, f"{ratio:.2f}", f"{error:.0e}")


def unoptimised(names: list[str]) -> None:
    print_header(*COLUMNS)
    for name in names or UNOPTIMISED:
        shape, flags = UNOPTIMISED.get(name, (WORKLOADS[name].shape, ()))
        with work_folder(None, name) as folder:
            feed = WORKLOADS[name].save_feed(shape, folder / "feed.npz")
            label = " ".join([name, "x".join(map(str, shape)), *flags])
            compare(label, WORKLOADS[name].path, feed, *flags)


def optimised(names: list[str], kept: Path) -> None:
    print_header(*COLUMNS)
    for name in names or WORKLOADS:
        if (kept / name / "out.onnx").exists():
            compare(name, kept / name / "out.onnx", kept / name / "feed.npz")


def arenas(names: list[str]) -> None:
    print_header("Workload", "Arena, MiB", "Over the lower bound")
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        plan = optimize(
            workload.path,
            inputs=workload.feed(workload.shape),
            passes=["inplace-inferer", "buffer-share"],
            verify=False,
            measure=False,
        ).plan
        ratio = plan.arena_bytes / plan.lower_bound_bytes
        print_row(name, f"{plan.arena_bytes / MIB:.0f}", f"{ratio:.4f}")


def run_pages(random_runs: int) -> None:
    """Print the peak over pages of random sizes, with the largest in their midst."""
    workload, rng = WORKLOADS["ocr-page"], np.random.default_rng(0)
    height, width = LARGEST_PAGE
    # Every page is cut from the largest into one array, so that the inputs add nothing.
    largest = workload.feed((1, 3, height, width))["x"]
    room = largest.ravel().copy()
    sizes = [
        tuple(32 * rng.integers(2, [height // 32 + 1, width // 32 + 1])) for _ in range(random_runs)
    ]
    sizes[len(sizes) // 2 : len(sizes) // 2] = [LARGEST_PAGE] * 2
    meter = HostMeter()
    session = Session(workload.path)
    for rows, columns in sizes:
        page = room[: 3 * rows * columns].reshape(1, 3, rows, columns)
        page[...] = largest[:, :, :rows, :columns]
        session.run(None, {"x": page})
    print(meter.peak_mib())


def changing_sizes() -> None:
    alone, mixed = (float(run_module("benchmarks.session", "--pages", runs)) for runs in (0, 198))
    print_header("Largest page alone, MiB", "200 runs at random sizes, MiB", "Ratio")
    print_row(f"{alone:.0f}", f"{mixed:.0f}", f"{mixed / alone:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(WORKLOADS))
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--optimised", type=Path, metavar="DIR")
    mode.add_argument("--changing-sizes", action="store_true")
    mode.add_argument("--arenas", action="store_true")
    mode.add_argument("--pages", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    if args.pages is not None:
        run_pages(args.pages)
    elif args.changing_sizes:
        changing_sizes()
    elif args.arenas:
        arenas(args.names)
    elif args.optimised:
        optimised(args.names, args.optimised.resolve())
    else:
        unoptimised(args.names)


if __name__ == "__main__":
    main()
