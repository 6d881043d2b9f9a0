"""What became of each model of a folder, as records and as a table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType

from onnx_memopt import __version__
from onnx_memopt.report.summary import Report
from onnx_memopt.report.tables import TextTable
from onnx_memopt.report.text import describe_sizes, literal, render_table
from onnx_memopt.units import format_bytes


@dataclass(frozen=True)
class ModelOutcome:
    """One model of a folder. With neither a report nor a failure, it was not chosen."""

    path: str
    """Within the folder, with forward slashes."""
    is_optimised: bool = False
    """False if the file was copied as it was."""
    report: Report | None = None
    failure: str | None = None
    error_type: type[Exception] | None = field(default=None, repr=False)
    """What `optimize` raised."""

    @property
    def reason(self) -> str | None:
        """Why the file was copied as it was."""
        if self.is_optimised:
            return None
        return self.failure or ("no rewrite pays" if self.report else "not chosen")

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "is_optimised": self.is_optimised,
            "reason": self.reason,
            "failure": self.failure,
            "report": self.report and self.report.to_dict(),
        }


@dataclass(frozen=True)
class FolderReport:
    """What `optimize_folder` returns."""

    models: tuple[ModelOutcome, ...]
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        models = [each.to_dict() for each in self.models]
        return {"version": __version__, "models": models, "notes": list(self.notes)}


def render_folder(folder: FolderReport) -> RenderableType:
    columns = "Model", "Peak before", "after", "Time", "Error", ""
    rows = [[each.path, *_cells(each.report), _verdict(each)] for each in folder.models]
    parts = [render_table(TextTable("Models", columns, rows, numbers=range(1, 5)))]
    if any("~" in cell for row in rows for cell in row[1:5]):
        parts.append(literal("A figure with ~ is an estimate."))
    for each in folder.models:
        if lines := list(_remarks(each)):
            parts += ["", literal(each.path, "bold"), *(literal(f"  {line}") for line in lines)]
    if folder.notes:
        parts += ["", *(literal(f"Note: {note}") for note in folder.notes)]
    return Group(*parts)


def _cells(report: Report | None) -> list[str]:
    if report is None:
        return ["-"] * 4
    before, after, error = report.before, report.after, report.largest_error
    cells = [
        format_bytes(each.peak_bytes)
        if each.peak_bytes is not None
        else f"~{format_bytes(each.estimated_peak_bytes)}"
        if each.estimated_peak_bytes is not None
        else "-"
        for each in (before, after)
    ]
    if before.seconds and after.seconds:
        cells.append(f"{after.seconds / before.seconds:.2f}x")
    else:
        cells.append(f"~{ratio:.2f}x" if (ratio := report.estimated_time_ratio) else "-")
    return [*cells, "unchecked" if error is None else f"{error:.1e}" if error else "0"]


def _verdict(outcome: ModelOutcome) -> str:
    reason = "failed" if outcome.failure else outcome.reason
    is_over = outcome.report is not None and outcome.report.budget_met is False
    return (f"as it was: {reason}" if reason else "optimised") + "; over the budget" * is_over


def _remarks(outcome: ModelOutcome) -> Iterator[str]:
    if outcome.failure:
        yield f"Failed: {outcome.failure}"
    if report := outcome.report:
        yield from describe_sizes(report).split("\n")
        for size in (*report.also_at, *filter(None, [report.small])):
            if outcome.is_optimised and size.time_ratio:
                mark = "" if size.before_seconds else "~"
                yield f"Time at {size.description}: {mark}{size.time_ratio:.2f}x"
        yield from (f"{each.name} was {each.notes[0]}" for each in report.passes if each.failed)
        yield from (f"Note: {note}" for note in report.notes)
