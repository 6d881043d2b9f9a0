"""Peak memory of one optimised file against the size of the picture, beside tiling by hand.

    python -m benchmarks.megapixels [NETWORK...] [--megapixels 1 2 ...] [--keep DIR] [--plot FILE]

Each network is optimised once, for its workload's size. With --keep, a result that this script or
benchmarks.run left in DIR is used as it is. The original runs only on the small pictures. Errors
are against the original; beyond those sizes, hand tiling's is against the optimised file.
"""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Figures, StepError, print_header, print_row
from benchmarks.workloads import WORKLOADS

NETWORKS = {"upscaler": "Upscaler, x2", "unet": "U-Net"}
SIDE_STEP_PX = 16  # the U-Net halves its maps four times
RUNS = 2  # the second allocates the runtime's memory pattern


@dataclass(frozen=True)
class Point:
    megapixels: float
    original: Figures | None
    optimised: Figures
    by_hand: Figures


def optimised_file(name: str, folder: Path) -> Path:
    workload, result = WORKLOADS[name], folder / "out.onnx"
    if not workload.path.exists():
        raise StepError(f"no model: run python -m benchmarks.zoo {workload.model}")
    if not result.exists():
        feed = workload.save_feed(workload.shape, folder / "feed.npz")
        harness.optimise(workload.path, result, feed, *workload.flags)
    return result


def measure_point(name: str, result: Path, megapixels: float, args: argparse.Namespace) -> Point:
    """Prints its row of the table."""
    workload = WORKLOADS[name]
    side_px = max(round(math.sqrt(megapixels * 1e6) / SIDE_STEP_PX), 1) * SIDE_STEP_PX
    with harness.work_folder(None, name) as folder:
        wanted, got, stitched = (folder / f"{stem}.npz" for stem in ("wanted", "got", "stitched"))
        feed = workload.save_feed((1, 3, side_px, side_px), folder / "picture.npz")
        optimised = harness.measure(result, feed, runs=RUNS, outputs=got)
        tiling = "--tiles", args.tile, args.overlap
        by_hand = harness.measure(workload.path, feed, *tiling, runs=RUNS, outputs=stitched)
        original, before, error = None, ("", ""), ""
        if megapixels <= args.largest_original:
            original = harness.measure(workload.path, feed, runs=RUNS, outputs=wanted)
            before, error = cells(original), f"{harness.largest_error(wanted, got):.0e}"
        hand_error = harness.largest_error(wanted if original else got, stitched)
    point = Point(side_px**2 / 1e6, original, optimised, by_hand)
    print_row(
        *(name, f"{point.megapixels:.1f}", f"{optimised.output_mib:,.0f}", *before),
        *(*cells(optimised), error, *cells(by_hand), f"{hand_error:.0e}"),
    )
    return point


def cells(figures: Figures) -> tuple[str, str]:
    return f"{figures.peak_mib:,.0f}", f"{figures.run_s:.1f}"


def plot(sweeps: dict[str, list[Point]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * len(sweeps), 3.6), layout="constrained")
    panels = figure.subplots(1, len(sweeps), squeeze=False)[0]
    for axes, (name, points) in zip(panels, sweeps.items(), strict=True):
        for label, colour, peaks_mib in (
            ("original", "#b5483a", [p.original and p.original.peak_mib for p in points]),
            ("tiled by hand", "#c9952c", [p.by_hand.peak_mib for p in points]),
            ("optimised", "#1f6fb2", [p.optimised.peak_mib for p in points]),
        ):
            axes.plot([p.megapixels for p in points], peaks_mib, "o-", label=label, color=colour)
        outputs_mib = [p.optimised.output_mib for p in points]
        axes.plot([p.megapixels for p in points], outputs_mib, ":", label="output", color="grey")
        axes.set(xlabel="Input, megapixels", ylabel="Measured peak, MiB", title=NETWORKS[name])
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--megapixels", type=float, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--largest-original", type=float, default=2, metavar="MEGAPIXELS")
    parser.add_argument("--tile", type=int, default=256, metavar="PIXELS", help="by hand (256)")
    parser.add_argument("--overlap", type=int, default=16, metavar="PIXELS", help="each side (16)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="use and leave results there")
    parser.add_argument("--plot", type=Path, default=Path("megapixels.png"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NETWORKS):
        parser.error(f"unknown network: {', '.join(sorted(unknown))}")
    if min(args.megapixels) <= 0 or args.tile <= 0 or args.overlap < 0:
        parser.error("sizes must be positive")
    if args.tile % SIDE_STEP_PX or args.overlap % SIDE_STEP_PX:
        parser.error(f"--tile and --overlap must be multiples of {SIDE_STEP_PX}")
    return args


def main() -> None:
    args = parse_arguments()
    print(f"By hand: tiles of {args.tile} pixels, with {args.overlap} more on each side.\n")
    print_header(
        *("Network", "Megapixels", "Output, MiB", "Original, MiB", "s"),
        *("Optimised, MiB", "s", "Error", "By hand, MiB", "s", "Error"),
    )
    sweeps = {}
    try:
        for name in args.names or NETWORKS:
            with harness.work_folder(args.keep, name) as folder:
                result, sizes = optimised_file(name, folder), sorted(args.megapixels)
                sweeps[name] = [measure_point(name, result, size, args) for size in sizes]
    except StepError as failure:
        sys.exit(str(failure))
    plot(sweeps, args.plot)


if __name__ == "__main__":
    main()
