"""The same workload under other tools: the runtime's options, onnxscript's fusions and OpenVINO.

As a script it applies the fusions: python -m benchmarks.rivals MODEL.onnx RESULT.onnx
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.harness import StepError, cache_entry, largest_error, measure, run_module

RUNTIME_OPTIONS = "runtime options"
OPTION_SETS = (("no-pattern",), ("no-pattern", "no-arena"))


@dataclass(frozen=True)
class Outcome:
    """What one tool reached. `peak_mib` is None if it failed, and `remark` then says how."""

    peak_mib: float | None = None
    run_s: float | None = None
    error: float | None = None
    remark: str = ""


def apply_onnxscript(model: str, result: str) -> None:
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(model))[0], result)


def try_rival(rival: str, model: Path, feed: Path, wanted: Path, *, fresh: bool) -> Outcome:
    """Measure what `rival` makes of the model, or recall it. `wanted` holds the right outputs."""
    try:
        version = OPTION_SETS if rival == RUNTIME_OPTIONS else metadata.version(rival)
    except metadata.PackageNotFoundError:
        return Outcome(remark="not installed")
    stored = cache_entry([model, feed], rival, version) / "outcome.json"
    if fresh or not stored.exists():
        try:
            outcome = RIVALS[rival](model, feed, wanted)
        except StepError as failure:
            return Outcome(remark=str(failure))
        stored.write_text(json.dumps(vars(outcome)))
    return Outcome(**json.loads(stored.read_text()))


def _measured(model: Path, feed: Path, wanted: Path, *flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(model, feed, *flags, runs=2, outputs=(got := Path(folder, "got.npz")))
        return Outcome(figures.peak_mib, figures.run_s, largest_error(wanted, got))


def _fused(model: Path, feed: Path, wanted: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        run_module("benchmarks.rivals", model, result := Path(folder, "fused.onnx"))
        return _measured(result, feed, wanted)


def _best_options(model: Path, feed: Path, wanted: Path) -> Outcome:
    flags = ([f"--option={name}" for name in names] for names in OPTION_SETS)
    tried = (_measured(model, feed, wanted, *each) for each in flags)
    return min(tried, key=lambda outcome: outcome.peak_mib or 0)


RIVALS: dict[str, Callable[[Path, Path, Path], Outcome]] = {
    RUNTIME_OPTIONS: _best_options,
    "onnxscript": _fused,
    "openvino": lambda *files: _measured(*files, "--openvino"),
}


if __name__ == "__main__":
    apply_onnxscript(*sys.argv[1:])
