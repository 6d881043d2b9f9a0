"""What `analyze` found, as JSON and for the terminal. docs/analyze.md describes both."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments

from onnx_memopt import __version__
from onnx_memopt.analysis.configs import StatedSize
from onnx_memopt.errors import printable
from onnx_memopt.report import tables
from onnx_memopt.report.findings import EstimatedModel
from onnx_memopt.report.summary import Figures, PassReport, Report
from onnx_memopt.report.tables import DimensionFit, TextTable
from onnx_memopt.report.text import describe_sizes, literal, render_table
from onnx_memopt.target.scaling import GrowthRate
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.advice import Advice


@dataclass(frozen=True)
class Analysis:
    before: EstimatedModel
    assumed: Mapping[str, int]
    stated: Mapping[str, StatedSize]
    growth: Sequence[GrowthRate]
    measured: Figures
    budget_bytes: int | None
    notes: Sequence[str]
    advice: Advice | None
    exact_in_16_bits_bytes: int = 0
    """The size, as they are stored, of the large float32 weights that lose no bit in 16."""
    after: EstimatedModel | None = None
    """Optimised in memory, neither checked nor written."""
    fits: Sequence[DimensionFit] = ()
    passes: Sequence[PassReport] = ()
    obstacles: Sequence[str] = ()

    def as_report(self) -> Report:
        goal = self.before.goal
        return Report(
            goal.sizes.shapes,
            self.assumed,
            goal.provider,
            self.measured,
            Figures(),
            notes=tuple(self.notes),
            passes=tuple(self.passes),
            obstacles=tuple(self.obstacles),
            concurrency=goal.concurrency,
            stated=self.stated,
        )

    def callers(self) -> dict[str, int | None] | None:
        """How many runs at once fit the budget, now and after optimising. None stands for any."""
        if not (self.after and (budget := self.budget_bytes)):
            return None
        now, optimised = (
            each.estimate.callers_within(budget) for each in (self.before, self.after)
        )
        return {"now": now, "optimised": optimised}

    def scaling_tables(self) -> list[TextTable]:
        found = [tables.growth_table(self.growth)] if self.growth else []
        if self.budget_bytes and self.fits:
            found.append(tables.fits_table(self.budget_bytes, self.fits))
        return found

    def to_dict(self) -> dict[str, Any]:
        goal, measured = self.before.goal, asdict(self.measured)
        del measured["estimated_peak_bytes"]
        return {
            "version": __version__,
            "shapes": dict(goal.sizes.shapes),
            "assumed": dict(self.assumed),
            "stated": {label: asdict(each) for label, each in self.stated.items()},
            "provider": goal.provider,
            "estimate": asdict(self.before.findings),
            "measured": None if self.measured.peak_bytes is None else measured,
            "exact_in_16_bits_bytes": self.exact_in_16_bits_bytes,
            "growth": [asdict(growth) for growth in self.growth],
            "budget_bytes": self.budget_bytes,
            "largest": [asdict(fit) for fit in self.fits],
            "concurrency": goal.concurrency,
            "callers": self.callers(),
            "optimised_estimate": self.after and asdict(self.after.findings),
            "advice": self.advice and asdict(self.advice),
            "notes": list(self.notes),
        }


def render_analysis(analysis: Analysis) -> RenderableType:
    return Group(*_parts(analysis))


def render_advice(advice: Advice) -> RenderableType:
    # Segments are not wrapped, so a long line can still be pasted.
    code = Segments(Segment(f"{printable(line)}\n") for line in advice.code.splitlines())
    verdict = literal(tables.advice_verdict(advice))
    return Group(render_table(tables.advice_table(advice)), "", verdict, code)


def _parts(analysis: Analysis) -> Iterator[RenderableType]:
    findings = analysis.before.findings
    yield from map(literal, describe_sizes(analysis.as_report()).split("\n"))
    sides = {"": findings}
    if analysis.after:
        sides = {"before": findings, "after": analysis.after.findings}
    measured = [analysis.measured.peak_bytes, None][: len(sides)]
    shown = [tables.parts_table("Where the peak goes", sides, measured)]
    shown += [tables.tensors_table(findings)] if findings.alive else []
    for table in (*shown, *analysis.scaling_tables()):
        yield from ("", render_table(table))
    if nbytes := analysis.exact_in_16_bits_bytes:
        exact = f"{format_bytes(nbytes)} of the float32 weights are exact in 16 bits"
        yield from ("", literal(f"{exact}; a --budget can have them stored in half of that."))
    if analysis.after and (budget := analysis.budget_bytes):
        was, now = ("fit" if side.peak_bytes <= budget else "do not fit" for side in sides.values())
        verdict = f"These inputs {was} in {format_bytes(budget)} now, and {now} after optimising."
        was, now = (
            "any number" if n is None else str(n) for n in (analysis.callers() or {}).values()
        )
        yield from (
            "",
            literal(verdict),
            literal(f"Callers at once that fit: {was} now, and {now} after optimising."),
        )
    if analysis.advice:
        yield from ("", render_advice(analysis.advice))
    notes = [f"Note: {note}" for note in analysis.notes]
    if warning := tables.unsized_warning(findings):
        notes.append(warning + " Add --measure." * (analysis.measured.peak_bytes is None))
    if notes:
        yield from map(literal, ["", *notes])
