"""The HTML report: one file, which needs nothing from the network."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources

from onnx_memopt.plan.records import read_plan
from onnx_memopt.report import tables
from onnx_memopt.report.charts import Json, arena_charts, frontier_plot, profile_chart
from onnx_memopt.report.findings import PARTS, EstimatedModel
from onnx_memopt.report.remedies import remedies
from onnx_memopt.report.summary import Report
from onnx_memopt.report.tables import TextTable
from onnx_memopt.report.text import describe_sizes
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.advice import Advice

_ZOOM_HINT = "Point for details, drag to zoom, double-click to zoom out."
_BLOCK_KINDS = {
    "activation_bytes": "buffer",
    "chain": "in-place chain, with a line at each overwrite",
    "scratch_bytes": "scratch",
    "loading_bytes": "arena of a body",
}


@dataclass(frozen=True)
class Page:
    model_name: str
    before: EstimatedModel
    after: EstimatedModel
    report: Report
    tables: Sequence[TextTable] = ()
    advice: Advice | None = None


def render(page: Page) -> str:
    plan = read_plan(page.after.model)
    scopes = arena_charts(page.after.model, plan) if plan and plan.matches(page.after.model) else []
    profiles = [profile_chart(s.estimate.profile) for s in (page.before, page.after)]
    # With every "<" escaped, no name can end the element or open a comment in it.
    data = json.dumps({"profiles": profiles, "scopes": scopes}, separators=(",", ":"))
    data = data.replace("<", "\\u003c")
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    sections = (
        _heading(page),
        _trade(page.report),
        _peak(page),
        _profiles(page),
        _arena(scopes),
        _outcome(page),
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            _element("title", f"Memory of {page.model_name}"),
            f"<style>{style}</style>",
            *(part for section in sections for part in section),
            '<div id="tip" role="tooltip" hidden></div>',
            f'<script id="data" type="application/json">{data}</script>',
            f"<script>{script}</script>\n</html>\n",
        ]
    )


def _element(tag: str, text: str, css_class: str = "") -> str:
    """An element with escaped text. All text enters the page this way."""
    opening = f'{tag} class="{css_class}"' if css_class else tag
    return f"<{opening}>{escape(text)}</{tag}>"


def _table(table: TextTable, heading: str = "h2") -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        classes = dict.fromkeys(table.numbers, "number") | dict.fromkeys(table.names, "name")
        joined = "".join(_element(tag, cell, classes.get(i, "")) for i, cell in enumerate(cells))
        return f"<tr>{joined}</tr>"

    rows = "\n".join([row("th", table.columns), *(row("td", cells) for cells in table.rows)])
    title = _element(heading, table.title) if table.title else ""
    return f'{title}<div class="scroll"><table>{rows}</table></div>'


def _legend(labels: dict[str, str]) -> str:
    entries = (
        f'<span><i class="swatch" style="background:var(--{colour})"></i>{label}</span>'
        for colour, label in labels.items()
    )
    return f'<p class="legend">{" ".join(entries)}</p>'


def _cards(page: Page) -> Iterator[tuple[str, str]]:
    first, second = page.report.before, page.report.after
    old, new = page.before.estimate.peak_bytes, page.after.estimate.peak_bytes
    for name, measured, estimated in (("before", first, old), ("after", second, new)):
        kind = "estimated" if measured.peak_bytes is None else "measured"
        yield format_bytes(measured.peak_bytes or estimated), f"peak {name}, {kind}"
    kind = "estimated"
    if first.peak_bytes and second.peak_bytes:
        kind, old, new = "measured", first.peak_bytes, second.peak_bytes
    ratio = max(old, new, 1) / max(min(old, new), 1)
    yield f"{ratio:.1f}x", f"{'lower' if new <= old else 'higher'}, {kind}"
    if first.seconds and second.seconds:
        yield f"{second.seconds / first.seconds:.2f}x", "the time, measured"
    error = page.report.largest_error
    yield ("unchecked", "outputs") if error is None else (f"{error:.1g}", "largest error")


def _heading(page: Page) -> Iterator[str]:
    yield _element("h1", f"Memory of {page.model_name}")
    yield from (_element("p", line, "note") for line in describe_sizes(page.report).split("\n"))
    yield '<div class="cards">'
    for figure, label in _cards(page):
        yield f'<div class="card">{_element("b", figure)}{_element("span", label)}</div>'
    yield "</div>"
    warning = tables.unsized_warning(page.before.findings)
    yield from (_element("p", remark, "note") for remark in (*page.report.notes, warning) if remark)


def _trade(report: Report) -> Iterator[str]:
    if len(report.frontier) > 1:
        yield _table(tables.frontier_table(report))
        yield frontier_plot(report)


def _peak(page: Page) -> Iterator[str]:
    sides = {"Before": page.before.findings, "After": page.after.findings}
    largest = max(1, *(side.peak_bytes for side in sides.values()))
    yield "<h2>Where the peak goes, as estimated</h2>"
    for name, side in sides.items():
        pieces = "".join(
            f'<div style="width:{100 * nbytes / largest:.2f}%;background:var(--{part})" '
            f'title="{PARTS[part][0]}: {format_bytes(nbytes)}"></div>'
            for part, nbytes in side.parts.items()
        )
        total = _element("span", format_bytes(side.peak_bytes))
        bar = f'<div class="bar">{pieces}</div>'
        yield f'<div class="bar-row"><span>{name}</span>{bar}{total}</div>'
    used = [part for part in PARTS if any(side.parts[part] for side in sides.values())]
    yield _legend({part: PARTS[part][0] for part in used})
    measured = [page.report.before.peak_bytes, page.report.after.peak_bytes]
    figures = _table(tables.parts_table("", sides, measured))
    yield f"<details><summary>Figures</summary>{figures}</details>"


def _profiles(page: Page) -> Iterator[str]:
    yield "<h2>Memory over execution order</h2>"
    yield '<div class="controls"><label>'
    yield '<input id="same-scale" type="checkbox" checked> Same scale</label>'
    yield _element("span", f"Activations and scratch; loops are drawn once. {_ZOOM_HINT}", "note")
    yield '</div><div class="pair">'
    for index, name in enumerate(("Before", "After")):
        label = f"Memory alive at each step, {name.lower()} optimising"
        yield f'<div><h3>{name}</h3><canvas id="profile-{index}" role="img" aria-label="{label}">'
        yield "</canvas></div>"
    yield "</div>"


def _arena(scopes: list[Json]) -> Iterator[str]:
    yield "<h2>The planned arena: offset against time</h2>"
    if not scopes:
        yield _element("p", "The result carries no plan with a buffer in it.", "note")
        return
    # A scope that is little more than the arena of its body shows nothing.
    fullest = max(scopes, key=lambda s: sum(b["size"] for b in s["blocks"] if b["kind"] != "body"))
    yield '<div class="controls"><select id="scope" aria-label="Graph">'
    for scope in scopes:
        arena, bound = format_bytes(scope["arena_bytes"]), format_bytes(scope["lower_bound_bytes"])
        text = escape(f"{scope['title'][:80]}: {arena} (lower bound {bound})")
        yield f"<option{' selected' * (scope is fullest)}>{text}</option>"
    yield '</select><input id="search" type="search" placeholder="Find a tensor" '
    yield f'aria-label="Find a tensor">{_element("span", _ZOOM_HINT, "note")}</div>'
    yield '<canvas id="arena" role="img" aria-label="Buffers by offset and step"></canvas>'
    yield _legend(_BLOCK_KINDS)


def _outcome(page: Page) -> Iterator[str]:
    yield "<h2>Largest tensors</h2>"
    yield _table(tables.tensors_table(page.before.findings, "Before"), "h3")
    yield _table(tables.tensors_table(page.after.findings, "After"), "h3")
    yield from map(_table, page.tables)
    rows = [
        [one.name, "\n".join(one.notes) or ("done" if one.changed else "nothing to do")]
        for one in page.report.passes
    ]
    yield _table(TextTable("What each pass did", ["Pass", "Result"], rows, names=[1]))

    yield "<h2>What blocked a greater saving</h2>"
    if page.report.remaining:
        yield _table(tables.remaining_table(page.report), "h3")
    elif page.report.obstacles:
        yield f"<ul>{''.join(_element('li', obstacle) for obstacle in page.report.obstacles)}</ul>"
    rows = [[format_bytes(r.size_bytes), r.cause, r.action] for r in remedies(page.after)]
    if rows:
        yield _table(TextTable("", ["Estimate", "What is left", "What you can do"], rows, [0], [1]))
    else:
        yield _element("p", "What is left is mostly the runtime itself.")
    if page.advice:
        yield _table(tables.advice_table(page.advice))
        yield _element("p", tables.advice_verdict(page.advice))
        if page.advice.code:
            yield _element("pre", page.advice.code)
