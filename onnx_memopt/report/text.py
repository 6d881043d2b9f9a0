"""The summary that ends a command."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from onnx_memopt.analysis.stated import describe_stated
from onnx_memopt.errors import printable
from onnx_memopt.report.summary import PassReport, Report
from onnx_memopt.report.tables import TextTable, frontier_table, remaining_table
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.bench import describe_shapes

_MOST_NOTES_OF_A_PASS = 4


def literal(text: str, style: str = "") -> Text:
    """Text that is never read as markup."""
    return Text(printable(text), style)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def describe_sizes(report: Report) -> str:
    text = f"Inputs: {printable(describe_shapes(report.shapes))}; provider: {report.provider}"
    text += f"; {report.concurrency} callers at once" * (report.concurrency > 1)
    if report.stated:
        text += f"\nTook {printable(describe_stated(report.stated))}"
    if report.assumed:
        sizes = ", ".join(f"{label}={size}" for label, size in list(report.assumed.items())[:8])
        text += f"\nAssumed {printable(sizes)}; set yours with --shape, --dim or --inputs"
    return text


def describe_missed_budget(report: Report) -> str:
    after, budget = report.after, format_bytes(report.budget_bytes or 0)
    if after.peak_bytes is not None:
        reached = f"the result peaks at {format_bytes(after.peak_bytes)} (measured)"
    elif after.estimated_peak_bytes is not None:
        reached = f"the result peaks at {format_bytes(after.estimated_peak_bytes)} (estimated)"
    else:
        reached = "the result's peak is unknown"
    parts = report.peak_parts.largest_first() if report.peak_parts else []
    largest = [f"{name} ({format_bytes(nbytes)})" for name, nbytes in parts[:1]]
    obstacles = [*largest, *report.obstacles[:4]]
    in_the_way = f"; in the way: {'; '.join(obstacles)}" if obstacles else ""
    return f"the budget of {budget} is not met: {reached}{in_the_way}"


def render_summary(
    report: Report, columns: tuple[str, str] = ("before", "after")
) -> RenderableType:
    parts: list[RenderableType] = [literal(line) for line in describe_sizes(report).split("\n")]
    parts += ["", _figures(report, columns)]
    if len(report.frontier) > 1:
        parts += ["", render_table(frontier_table(report))]
    if report.peak_parts:
        parts += ["", render_table(remaining_table(report))]
    if passes := [one for one in report.passes if one.changed or one.notes]:
        parts += ["", _passes(passes)]
    if report.notes:
        parts += ["", *(literal(f"Note: {note}") for note in report.notes)]
    return Group(*parts)


def _figures(report: Report, columns: tuple[str, str]) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column()
    for title in columns:
        table.add_column(title, justify="right")
    table.add_column(style="bold")
    for row in _rows(report):
        table.add_row(*map(literal, row))
    if (error := report.largest_error) is None:
        outputs = "Outputs were not compared"
    else:
        sizes = [comparison.sizes for comparison in report.comparisons]
        where = ", ".join(sizes) if len("".join(sizes)) < 60 else f"{len(sizes)} sizes"
        found = f"Largest error {error:.1e} of an output's range" if error else "Identical outputs"
        tied = sum(comparison.tied_labels for comparison in report.comparisons)
        outputs = f"{found} at {where}"
        if tied:
            outputs += f", but for {tied:,} of the labels, where the original's scores are tied"
    return Group(table, literal(outputs))


def _rows(report: Report) -> Iterator[tuple[str, ...]]:
    def pair(write: Callable[[float], str], *figures: float | None) -> list[str]:
        return ["-" if figure is None else write(figure) for figure in figures]

    before, after = report.before, report.after
    further = [*report.also_at, *filter(None, [report.small])]
    peak = "Peak private memory" if report.peaks_are_private else "Peak memory"
    if after.peak_bytes is not None or before.peak_bytes is not None:
        peaks = before.peak_bytes, after.peak_bytes
        yield f"{peak}, measured", *pair(format_bytes, *peaks), _saving(*peaks)
        if report.peaks_are_private:
            mapped = pair(format_bytes, before.mapped_bytes, after.mapped_bytes)
            yield "Mapped files, measured", *mapped, ""
        timed = [("Time of a run, measured", before.seconds, after.seconds)]
        timed += [
            (f"  at {printable(each.description)}", each.before_seconds, each.after_seconds)
            for each in further
            if each.before_seconds
        ]
        for title, was, now in timed:
            ratio = f"{now / was:.2f}x the time" if was and now else ""
            yield title, *pair(format_seconds, was, now), ratio
    peaks = before.estimated_peak_bytes, after.estimated_peak_bytes
    if None in (before.peak_bytes, after.peak_bytes) and peaks != (None, None):
        yield f"{peak}, estimated", *pair(format_bytes, *peaks), _saving(*peaks)
    if report.estimated_time_ratio and not (before.seconds and after.seconds):
        yield "Time of a run, estimated", "", "", f"{report.estimated_time_ratio:.2f}x the time"
    for each in further:
        if each.time_ratio and not each.before_seconds:
            title = f"  at {printable(each.description)}, estimated"
            yield title, "", "", f"{each.time_ratio:.2f}x the time"
    if report.budget_bytes is not None:
        yield (
            "Budget",
            "",
            format_bytes(report.budget_bytes),
            "met" if report.budget_met else "not met",
        )


def _saving(before: int | None, after: int | None) -> str:
    if not before or not after:
        return ""
    ratio = max(before, after) / min(before, after)
    return "the same" if ratio < 1.05 else f"{ratio:.1f}x {'lower' if after < before else 'higher'}"


def _passes(passes: list[PassReport]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for one in passes:
        notes = list(one.notes[:_MOST_NOTES_OF_A_PASS]) or ["done"]
        if len(one.notes) > len(notes):
            notes.append(f"and {len(one.notes) - len(notes)} more; --json has them all")
        style = "yellow" if one.failed else "" if one.changed else "dim"
        table.add_row(one.name, Text("\n").join(literal(note) for note in notes), style=style)
    return table


def render_table(table: TextTable) -> RenderableType:
    grid = Table(box=None, show_header=any(table.columns), header_style="dim")
    for index, title in enumerate(table.columns):
        is_number = index in table.numbers
        grid.add_column(
            title, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*map(literal, row))
    return Group(literal(table.title, "bold"), grid)
