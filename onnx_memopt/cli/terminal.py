"""Progress, summaries and JSON, as the flags ask for them."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from onnx_memopt.atomic import check_writable, write_text
from onnx_memopt.errors import InputError, printable

_PIPE_COLUMNS = 160


@contextlib.contextmanager
def show_progress(args: argparse.Namespace) -> Iterator[Callable[[str], None]]:
    """A function that shows the current step, on a terminal only."""
    if args.quiet or not sys.stderr.isatty():
        yield lambda text: None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Starting")
        yield lambda text: display.update(task, description=printable(text), refresh=True)


def show(args: argparse.Namespace, *parts: RenderableType) -> None:
    """Print for people, unless the JSON has standard output to itself."""
    if not args.quiet and args.json != "-":
        width = None if sys.stdout.isatty() else _PIPE_COLUMNS
        console = Console(highlight=False, width=width)
        with console.capture() as captured:
            for part in parts:
                console.print(part)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def write_json(args: argparse.Namespace, content: object) -> None:
    if args.json:
        text = json.dumps(content, indent=2, allow_nan=False)
        if args.json == "-":
            print(text, flush=True)
        else:
            write_text(args.json, f"{text}\n")


def check_side_files(side_files: list[str | None], others: list[str]) -> None:
    """Refuse, before any work, a summary or report that cannot be written or would erase a file."""
    taken = {Path(name).resolve() for name in others}
    for path in (Path(name) for name in side_files if name and name != "-"):
        check_writable(path)
        if path.resolve() in taken:
            raise InputError(f"cannot write {path}: the command already uses that file")
        taken.add(path.resolve())
