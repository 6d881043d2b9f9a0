"""Peak memory of one optimised wav2vec2 file against the length of the recording.

    python -m benchmarks.length_sweep [--optimised FILE] [--seconds 15 30 ...] [--plot FILE]

The file is optimised once, for one minute of audio. The original is measured only on the short
recordings, because its attention scores grow with the square of the length. Exits 1 if the peak of
the optimised file grows faster than linearly.
"""

from __future__ import annotations

import argparse
import sys
from itertools import pairwise
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import StepError, print_header, print_row
from benchmarks.workloads import WORKLOADS

SAMPLES_PER_SECOND = 16_000
WORKLOAD = WORKLOADS["speech-minute"]

Curve = dict[int, float]
"""Peak MiB by seconds of audio."""


def sweep(args: argparse.Namespace, folder: Path) -> tuple[Curve, Curve]:
    optimised = args.optimised.resolve() if args.optimised else folder / "out.onnx"
    if not args.optimised:
        feed = WORKLOAD.save_feed(WORKLOAD.shape, folder / "feed.npz")
        harness.optimise(WORKLOAD.path, optimised, feed, *WORKLOAD.flags)
    before: Curve = {}
    after: Curve = {}
    print_header("Audio, s", "Original, MiB", "Optimised, MiB", "Optimised, s", "Error")
    for seconds in sorted(args.seconds):
        feed = WORKLOAD.save_feed((1, seconds * SAMPLES_PER_SECOND), folder / "audio.npz")
        figures = harness.measure(optimised, feed, runs=2, outputs=folder / "got.npz")
        after[seconds] = figures.peak_mib
        peak = error = ""
        if seconds <= args.longest_original:
            original, wanted = harness.measure_original(WORKLOAD.path, feed)
            before[seconds] = original.peak_mib
            peak = f"{original.peak_mib:,.0f}"
            error = f"{harness.largest_error(wanted, folder / 'got.npz'):.0e}"
        print_row(seconds, peak, f"{figures.peak_mib:,.0f}", f"{figures.run_s:.1f}", error)
    return before, after


def grows_at_most_linearly(curve: Curve) -> bool:
    """Whether the peak for each second of audio never rises."""
    per_second = [peak_mib / seconds for seconds, peak_mib in sorted(curve.items())]
    return all(later <= earlier for earlier, later in pairwise(per_second))


def plot(before: Curve, after: Curve, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, curve, colour in (("original", before, "#b5483a"), ("optimised", after, "#1f6fb2")):
        axes.plot(list(curve), list(curve.values()), marker="o", label=label, color=colour)
    axes.set(xlabel="Audio, s", ylabel="Measured peak, MiB", title="wav2vec2-base")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimised", type=Path, metavar="FILE", help="use this result")
    parser.add_argument("--seconds", type=int, nargs="+", default=[15, 30, 60, 120, 300])
    parser.add_argument("--longest-original", type=int, default=60, metavar="SECONDS")
    parser.add_argument("--plot", type=Path, default=harness.ROOT / "docs" / "length-sweep.png")
    args = parser.parse_args()
    try:
        with harness.work_folder(None, "sweep") as folder:
            before, after = sweep(args, folder)
    except StepError as failure:
        sys.exit(str(failure))
    plot(before, after, args.plot)
    linear = grows_at_most_linearly(after)
    print(f"\nThe peak grows {'no faster' if linear else 'FASTER'} than linearly.")
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
