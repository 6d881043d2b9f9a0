"""What the benchmark scripts share: child processes, a cache of figures, and Markdown tables."""

from __future__ import annotations

import hashlib
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.workloads import ZOO
from onnx_memopt.validate.race import Race

ROOT = Path(__file__).resolve().parents[1]
CACHE = ZOO / "figures"
BUDGET_MISSED = 3
"""The exit status of onnx-memopt when it wrote a result that is above the budget."""


class StepError(Exception):
    """A child process failed; the message holds its last line."""


@dataclass(frozen=True)
class Figures:
    """What `benchmarks.measure` prints."""

    peak_mib: float
    mapped_mib: float
    load_peak_mib: float
    output_mib: float
    run_s: float
    load_s: float


def run_module(module: str, *words: object, accept: Sequence[int] = (0,)) -> str:
    """Run a module with this interpreter, in a fresh process, and return what it printed."""
    command = [sys.executable, "-m", module, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode not in accept:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise StepError(f"{module}: exit {done.returncode}: {last_line[:200]}")
    return done.stdout


def optimise(model: Path, result: Path, feed: Path, *flags: object) -> float:
    """Run the onnx-memopt command, and return the seconds that it took."""
    start = time.perf_counter()
    words = (model, "-o", result, "--inputs", feed, *flags)
    run_module("onnx_memopt", *words, accept=(0, BUDGET_MISSED))
    return time.perf_counter() - start


def measure(
    model: Path, feed: Path, *flags: object, runs: int = 3, outputs: Path | None = None
) -> Figures:
    """Measure a file in a fresh process. `flags` are those of `benchmarks.measure`."""
    saving = ("--save", outputs) if outputs else ()
    printed = run_module("benchmarks.measure", model, feed, "--runs", runs, *flags, *saving)
    return Figures(**json.loads(printed))


def measure_pairs(
    original: Path, result: Path, feed: Path, pairs: int, *, runs: int = 3
) -> list[tuple[Figures, Figures]]:
    """Measure two files in turn, so that a change in the machine's load falls on both."""
    return [
        (measure(original, feed, runs=runs), measure(result, feed, runs=runs)) for _ in range(pairs)
    ]


def race(original: Path, result: Path, feed: Path, limit: float) -> Race:
    """Time two files warm and by turns, in one fresh process. Longer if they are near `limit`."""
    return Race(**json.loads(run_module("benchmarks.race", original, result, feed, limit)))


def cache_entry(files: Iterable[Path], *settings: object) -> Path:
    """A folder for results that hold while these files, settings, runtime and processor do."""
    key = hashlib.sha256(repr((settings, ort.__version__, processor())).encode())
    for file in files:
        with file.open("rb") as stream:
            key.update(hashlib.file_digest(stream, "sha256").digest())
    entry = CACHE / key.hexdigest()[:24]
    entry.mkdir(parents=True, exist_ok=True)
    return entry


def measure_original(
    model: Path, feed: Path, *, runs: int = 3, fresh: bool = False
) -> tuple[Figures, Path]:
    """The figures of a self-contained file, and the file of its outputs. Both are cached."""
    entry = cache_entry([model, feed], runs)
    stored, outputs = entry / "figures.json", entry / "outputs.npz"
    if fresh or not stored.exists():
        stored.unlink(missing_ok=True)
        stored.write_text(json.dumps(vars(measure(model, feed, runs=runs, outputs=outputs))))
    return Figures(**json.loads(stored.read_text())), outputs


def largest_error(wanted_file: Path, got_file: Path) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    with np.load(wanted_file) as wanted, np.load(got_file) as got:
        if wanted.files != got.files:
            return float("inf")
        return max(_error_share(wanted[name], got[name]) for name in wanted.files)


def _error_share(wanted: np.ndarray, got: np.ndarray) -> float:
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return float("inf")
    difference = np.abs(wanted.astype(np.float64) - got).max(initial=0)
    share = float(difference / max(np.abs(wanted).max(initial=0), 1e-30))
    return float("inf") if np.isnan(share) else share


@contextmanager
def work_folder(keep: Path | None, name: str) -> Iterator[Path]:
    """A folder for one workload: under `keep` if that is given, and temporary otherwise."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)).resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def processor() -> str:
    """The processor's model name."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)
