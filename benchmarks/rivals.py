"""The same workload under other tools: onnxslim, onnxscript's fusions and the runtime's options.

As a script it applies one tool: python -m benchmarks.rivals TOOL MODEL.onnx RESULT.onnx
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.harness import StepError, cache_entry, largest_error, measure, run_module

RUNTIME_OPTIONS = "runtime options"
OPTION_SETS = (("no-pattern",), ("no-arena",), ("no-pattern", "no-arena"))


@dataclass(frozen=True)
class Outcome:
    """What one tool reached. `peak_mib` is None if it failed, and `remark` then says how."""

    peak_mib: float | None = None
    run_s: float | None = None
    error: float | None = None
    remark: str = ""


def apply_onnxslim(model: str, result: str) -> None:
    import onnxslim

    onnxslim.slim(model, result)


def apply_onnxscript(model: str, result: str) -> None:
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(model))[0], result)


REWRITERS = {"onnxslim": apply_onnxslim, "onnxscript": apply_onnxscript}
RIVALS = (*REWRITERS, RUNTIME_OPTIONS)


def try_rival(rival: str, model: Path, feed: Path, wanted: Path, *, fresh: bool) -> Outcome:
    """Measure what `rival` makes of the model, or recall it. `wanted` holds the right outputs."""
    try:
        version = metadata.version(rival) if rival in REWRITERS else OPTION_SETS
    except metadata.PackageNotFoundError:
        return Outcome(remark="not installed")
    stored = cache_entry([model, feed], rival, version) / "outcome.json"
    if fresh or not stored.exists():
        try:
            outcome = (
                _rewritten(rival, model, feed, wanted)
                if rival in REWRITERS
                else _best_options(model, feed)
            )
        except StepError as failure:
            return Outcome(remark=str(failure))
        stored.write_text(json.dumps(vars(outcome)))
    return Outcome(**json.loads(stored.read_text()))


def _rewritten(tool: str, model: Path, feed: Path, wanted: Path) -> Outcome:
    result, got = feed.with_name(f"{tool}.onnx"), feed.with_name(f"{tool}.npz")
    try:
        run_module("benchmarks.rivals", tool, model, result)
        figures = measure(result, feed, outputs=got)
        return Outcome(figures.peak_mib, figures.run_s, largest_error(wanted, got))
    finally:
        result.unlink(missing_ok=True)
        got.unlink(missing_ok=True)


def _best_options(model: Path, feed: Path) -> Outcome:
    tried = {
        names: measure(model, feed, *(f"--option={name}" for name in names), runs=2)
        for names in OPTION_SETS
    }
    names, best = min(tried.items(), key=lambda item: item[1].peak_mib)
    return Outcome(best.peak_mib, best.run_s, remark=", ".join(names))


if __name__ == "__main__":
    REWRITERS[sys.argv[1]](*sys.argv[2:])
