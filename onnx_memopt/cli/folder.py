"""`onnx-memopt FOLDER -o OUT`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from onnx_memopt.cli import terminal
from onnx_memopt.errors import (
    BudgetMissedError,
    InputError,
    InternalError,
    MemoptError,
    ValidationError,
)
from onnx_memopt.modelio.folders import ModelFolder
from onnx_memopt.modelio.places import check_side_files, output_path
from onnx_memopt.validate.feed_files import feed_files


def run(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """`options` are the keywords for `optimize`."""
    if args.report or args.advise:
        raise InputError("--report and --advise are for one model: give its file")
    if args.json and args.json != "-":
        _check_json(args)
    with terminal.show_progress(args) as progress:
        from onnx_memopt.pipeline.folder import optimize_folder
        from onnx_memopt.report.folder import render_folder
        from onnx_memopt.report.summary import UNCHECKED
        from onnx_memopt.report.text import describe_missed_budget, literal

        folder = optimize_folder(
            args.model, args.output, only=args.only, progress=progress, **options
        )
    terminal.write_json(args, folder.to_dict())
    terminal.show(args, render_folder(folder), "", literal(f"Wrote {args.output}"))
    for each in folder.models:
        if each.is_optimised and each.report and UNCHECKED in each.report.notes:
            terminal.warn(f"{each.path}: {UNCHECKED}")
    for each in folder.models:
        if raised := each.error_type:
            is_known = issubclass(raised, MemoptError)
            kind = ValidationError if raised is ValidationError else InputError
            raise (kind if is_known else InternalError)(
                f"{each.path} was copied as it was: {each.failure}"
            )
    for each in folder.models:
        if each.report and each.report.budget_met is False:
            raise BudgetMissedError(f"{each.path}: {describe_missed_budget(each.report)}")


def _check_json(args: argparse.Namespace) -> None:
    """Refuse a summary that would take the place of a file in either folder."""
    source, target, summary = (
        ModelFolder(Path(args.model)),
        Path(args.output),
        output_path(args.json),
    )
    used = [folder / path for folder in (source.root, target) for path in source.files]
    check_side_files(
        [summary], [*used, *feed_files(args.inputs), *map(Path, args.custom_ops)], None
    )
    for model in source.models:
        check_side_files([summary], [], target / model)
