"""Progress, summaries and JSON, as the flags ask for them."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from onnx_memopt.errors import printable
from onnx_memopt.modelio.atomic import write_text
from onnx_memopt.modelio.load import data_files_of
from onnx_memopt.modelio.places import check_side_files, model_place, output_path
from onnx_memopt.progress import Notice
from onnx_memopt.validate.feed_files import feed_files

_PIPE_COLUMNS = 160


@contextlib.contextmanager
def show_progress(args: argparse.Namespace) -> Iterator[Callable[[str], None]]:
    """A function that shows the current step: in place on a terminal, and else as a line."""
    if args.quiet or not sys.stderr.isatty():
        has_begun = False

        def print_line(text: str) -> None:
            # Until the sizes are settled, the one line that refuses bad input stands alone.
            nonlocal has_begun
            has_begun |= isinstance(text, Notice)
            if has_begun and not args.quiet:
                with contextlib.suppress(BrokenPipeError):  # The work matters more than its log.
                    print(printable(text), file=sys.stderr, flush=True)

        yield print_line
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Starting")

        def update(text: str) -> None:
            if isinstance(text, Notice):
                display.console.print(printable(text), markup=False, highlight=False, emoji=False)
            else:
                display.update(task, description=printable(text), refresh=True)

        yield update


def show(args: argparse.Namespace, *parts: RenderableType) -> None:
    """Print for people, unless the JSON has standard output to itself."""
    if not args.quiet and args.json != "-":
        width = None if sys.stdout.isatty() else _PIPE_COLUMNS
        console = Console(highlight=False, width=width)
        with console.capture() as captured:
            for part in parts:
                console.print(part)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def warn(text: str) -> None:
    """Print what a user must know even with `--quiet`."""
    print(f"onnx-memopt: {printable(text)}", file=sys.stderr)


def write_json(args: argparse.Namespace, content: object) -> None:
    if args.json:
        text = json.dumps(content, indent=2, allow_nan=False)
        if args.json == "-":
            print(text, flush=True)
        else:
            write_text(args.json, f"{text}\n")


def check_outputs(
    args: argparse.Namespace, *models: str, output: str | None = None, report: str | None = None
) -> None:
    """Refuse, before any work, an output that cannot be written or would erase a file in use."""
    names = None if args.json == "-" else args.json, report
    side_files = [output_path(name) for name in names if name is not None]
    target, sources = None if output is None else output_path(output), list(map(Path, models))
    read = [*feed_files(args.inputs), *map(Path, args.custom_ops)]
    if any(path and os.path.exists(path) for path in (target, *side_files)):  # noqa: PTH110
        read += (file for source in sources for file in data_files_of(source))
    if target:
        model_place(target, sources[0], read)
    check_side_files(side_files, [*sources, *read], target)
