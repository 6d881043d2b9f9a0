"""The tables that the terminal and the HTML report both show, as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.report.findings import PARTS, PeakBreakdown
from onnx_memopt.report.summary import AN_OUTPUT, FrontierRow, Report
from onnx_memopt.target.scaling import Fit, GrowthRate
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.advice import Advice

_DEGREES = ("constant", "linear", "quadratic", "cubic")

_REASONS = {"the runtime's slack": "its own code, gaps in its arena, and what loading takes"}


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()
    """The columns that are aligned to the right."""
    names: Sequence[int] = ()
    """The columns that hold names from the model, which may be broken anywhere."""


@dataclass(frozen=True)
class DimensionFit:
    """The largest size of one dimension that fits the budget."""

    dimension: str
    before: Fit
    after: Fit


def parts_table(
    title: str, sides: dict[str, PeakBreakdown], measured: Sequence[int | None]
) -> TextTable:
    rows = [
        [name, *(format_bytes(side.parts[part]) for side in sides.values()), meaning]
        for part, (name, meaning) in PARTS.items()
        if any(side.parts[part] for side in sides.values()) or part in list(PARTS)[:3]
    ]
    rows.append(["Estimated peak", *(format_bytes(s.peak_bytes) for s in sides.values()), ""])
    if any(peak is not None for peak in measured):
        cells = ["" if peak is None else format_bytes(peak) for peak in measured]
        rows.append(["Measured peak", *cells, ""])
    return TextTable(title, ["", *sides, ""], rows, numbers=range(1, len(sides) + 1))


def tensors_table(findings: PeakBreakdown, prefix: str = "Largest tensors alive") -> TextTable:
    node = findings.peak_node
    rows = [
        [
            format_bytes(tensor.size_bytes),
            f"{tensor.dtype} {format_shape(tensor.shape)}",
            tensor.made_by.op_type if tensor.made_by else "input",
            tensor.made_by.layer if tensor.made_by else tensor.name,
        ]
        for tensor in findings.alive
    ]
    if more := findings.alive_count - len(rows):
        rows.append(["", f"and {more:,} more", "", ""])
    place = "" if node is None else f" at the peak, {node}"
    return TextTable(prefix + place, ["Size", "Tensor", "Made by", "Layer"], rows, [0], [3])


def frontier_table(report: Report) -> TextTable:
    rows = [
        [
            format_bytes(row.peak_bytes),
            f"{row.time_ratio:.2f}x",
            "measured" if row.is_measured else "estimated",
            " ".join(row.flags) or "(default flags)",
            "<- written" if index == report.chosen_row else _small_calls(row),
        ]
        for index, row in enumerate(report.frontier)
    ]
    return TextTable("What time buys", ["Peak", "Time", "", "Flags", ""], rows, numbers=[0, 1])


def _small_calls(row: FrontierRow) -> str:
    ratio = row.small_time_ratio or 1
    return f"small calls {ratio:.2f}x" if ratio > 1 + RESOLUTION else ""


def remaining_table(report: Report) -> TextTable:
    """The parts of the peak, largest first, with the largest tensors under the live ones."""
    rows = []
    for name, nbytes in report.peak_parts.largest_first() if report.peak_parts else ():
        rows.append([format_bytes(nbytes), name, "", _REASONS.get(name, "")])
        rows += [
            [
                format_bytes(each.size_bytes),
                f"  {each.name}",
                "x".join(map(str, each.shape)),
                each.reason,
            ]
            for each in report.remaining
            if name == ("outputs" if each.reason == AN_OUTPUT else "live tensors")
        ]
    return TextTable("What is left (estimated)", ["Size", "Part", "Shape", "Why"], rows, [0], [1])


def growth_table(growths: Sequence[GrowthRate]) -> TextTable:
    rows = [
        [
            f"{_DEGREES[g.degree] if g.degree < len(_DEGREES) else f'of degree {g.degree}'} "
            f"in {g.dimension}",
            f"{g.size:,}",
            format_bytes(g.doubled_peak_bytes),
        ]
        for g in growths
    ]
    return TextTable("Growth", ["Activations are", "Now", "Peak at twice that"], rows, [1, 2], [0])


def fits_table(budget_bytes: int, fits: Sequence[DimensionFit]) -> TextTable:
    def cell(fit: Fit) -> str:
        if fit.size is None:
            return "any"
        return f"{fit.size:,}" + " (the model's limit)" * fit.is_limit if fit.size else "none"

    return TextTable(
        f"Largest size that fits in {format_bytes(budget_bytes)}, the others as they are "
        "(estimated)",
        ["Dimension", "Before", "After optimising"],
        [[fit.dimension, cell(fit.before), cell(fit.after)] for fit in fits],
        numbers=[1, 2],
        names=[0],
    )


def advice_table(advice: Advice) -> TextTable:
    rows = [["default options", format_bytes(advice.default_peak_bytes), "1.00x", ""]]
    for attempt in advice.attempts:
        peak, seconds = attempt.peak_bytes, attempt.seconds
        rows.append(
            [
                attempt.option,
                "" if peak is None else format_bytes(peak),
                "" if seconds is None else f"{seconds / max(advice.default_seconds, 1e-9):.2f}x",
                attempt.verdict,
            ]
        )
    title = "Runtime options, each measured on top of those kept above it"
    return TextTable(title, ["Option", "Peak", "Time", ""], rows, [1, 2], [0])


def advice_verdict(advice: Advice) -> str:
    if not advice.code:
        return "None of them lowers the peak within the allowed slowdown."
    before, after = format_bytes(advice.default_peak_bytes), format_bytes(advice.peak_bytes)
    return f"These lines lower the measured peak from {before} to {after}:"


def unsized_warning(findings: PeakBreakdown) -> str | None:
    if not findings.unsized:
        return None
    return (
        f"The estimate is too low: it leaves out {len(findings.unsized):,} tensors whose sizes "
        f"only a run can tell, starting with {findings.unsized[0]}."
    )
