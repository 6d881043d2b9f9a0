"""`onnx-memopt MODEL -o OUT`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

from onnx_memopt import __version__
from onnx_memopt.cli import arguments
from onnx_memopt.errors import BudgetMissedError, InputError, ValidationError

_USAGE = """\
onnx-memopt MODEL -o OUT [options]
       onnx-memopt FOLDER -o OUT [options]    each model in it, with all other files
       onnx-memopt analyze MODEL [options]    show where the memory goes
       onnx-memopt verify A B [options]       compare two models
       onnx-memopt passes                     list the passes"""

_EPILOG = """\
examples:
  onnx-memopt model.onnx -o out.onnx
  onnx-memopt all-MiniLM-L6-v2 -o lean --only model.onnx
  onnx-memopt model.onnx -o out.onnx --dim batch=32 --dim sequence=512
  onnx-memopt model.onnx -o out.onnx --inputs feed.npz --budget 512MiB
  onnx-memopt model.onnx -o out.onnx --shape 1x3x2560x1920 --report report.html
  onnx-memopt decoder.onnx -o out.onnx --slice-output 'logits[:, -1:]'

exit codes: 0 done, 1 validation failed, 2 bad input or usage, 3 budget not met"""


def make_parser() -> argparse.ArgumentParser:
    description = (
        "Rewrite an ONNX model to need less memory on ONNX Runtime, with the same outputs."
    )
    parser = arguments.Parser("onnx-memopt", description, _EPILOG, _USAGE)
    parser.add_argument(
        "model", metavar="MODEL", help="the .onnx file, or a folder that holds some"
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="the file or folder to write"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="the models of a folder to optimise, such as 'model_q*.onnx'; the rest are copied",
    )
    for flag, text in (("--passes", "run only these passes"), ("--skip", "leave these passes out")):
        parser.add_argument(flag, action="append", metavar="A,B", help=text)
    parser.add_argument("--recipe", metavar="KEY", help="write this row of a summary's frontier")
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    parser.add_argument(
        "--advise", action="store_true", help="measure which runtime options lower the peak further"
    )
    arguments.add_output_flags(parser)
    parser.add_argument("--version", action="version", version=f"onnx-memopt {__version__}")
    arguments.add_further_size_flag(parser)
    arguments.add_size_flags(parser)
    arguments.add_goal_flags(parser, writes=True)
    arguments.add_interface_flags(parser)
    arguments.add_runtime_flags(parser)
    arguments.add_check_flags(parser, may_skip_outputs=True)
    return parser


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as keywords of `optimize`."""
    return {
        "shapes": arguments.given_shapes(args),
        "dims": arguments.given_dims(args),
        "inputs": args.inputs,
        "also_at": arguments.further_sizes(args),
        "concurrency": args.concurrency,
        "budget": args.budget,
        "max_slowdown": args.max_slowdown,
        "recipe": args.recipe,
        "provider": args.provider,
        "passes": args.passes,
        "skip": args.skip or (),
        "slice_outputs": args.slice_output,
        "drop_outputs": args.drop_output,
        "external_data": args.external_data,
        "map_weights": args.map_weights,
        "runtime_ops": args.runtime_ops,
        "flat": args.flat,
        "verify": not args.no_verify,
        "measure": not args.no_measure,
        "rtol": args.rtol,
        "atol": args.atol,
        "custom_ops": args.custom_ops,
    }


def run(args: argparse.Namespace) -> None:
    from onnx_memopt.cli import folder, terminal

    options = _options(args)
    if os.path.isdir(args.model):  # noqa: PTH112 (never raises)
        folder.run(args, options)
        return
    if args.only:
        raise InputError(f"--only chooses among a folder's models, and {args.model} is no folder")
    terminal.check_outputs(args, args.model, output=args.output, report=args.report)
    with terminal.show_progress(args) as progress:
        from onnx_memopt.pipeline.analyze import advise_on_result, write_page
        from onnx_memopt.pipeline.optimize import optimize
        from onnx_memopt.report.analysis import render_advice
        from onnx_memopt.report.summary import UNCHECKED
        from onnx_memopt.report.text import describe_missed_budget, literal, render_summary

        try:
            result = optimize(args.model, progress=progress, **options)
        except ValidationError as error:
            raise ValidationError(f"nothing was written: {error}") from error
        progress(f"Writing {args.output}")
        written = result.save(args.output)
        # On a GPU, provider options matter as much as the graph does.
        advice = None
        if args.advise or (result.report.provider != "cpu" and not args.no_measure):
            advice = advise_on_result(result, written[0], args.inputs, args.custom_ops, progress)
        if args.report:
            progress(f"Writing {args.report}")
            write_page(args.report, result, Path(args.model).name, advice)
            written.append(Path(args.report))
    summary = {**result.report.to_dict(), "advice": advice and dataclasses.asdict(advice)}
    terminal.write_json(args, summary)
    parts = [render_summary(result.report), ""]
    parts += [render_advice(advice), ""] if advice else []
    terminal.show(args, *parts, literal(f"Wrote {', '.join(map(str, written))}"))
    if UNCHECKED in result.report.notes:
        terminal.warn(UNCHECKED)
    if result.report.budget_met is False:
        raise BudgetMissedError(describe_missed_budget(result.report))
