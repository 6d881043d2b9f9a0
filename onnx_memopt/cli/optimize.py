"""`onnx-memopt MODEL -o OUT`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnx_memopt import __version__
from onnx_memopt.cli import arguments
from onnx_memopt.errors import BudgetMissedError, ValidationError

_USAGE = """\
onnx-memopt MODEL -o OUT [options]
       onnx-memopt analyze MODEL [options]    show where the memory goes
       onnx-memopt verify A B [options]       compare two models
       onnx-memopt passes                     list the passes"""

_EPILOG = """\
examples:
  onnx-memopt model.onnx -o out.onnx
  onnx-memopt model.onnx -o out.onnx --dim batch=32 --dim sequence=512
  onnx-memopt model.onnx -o out.onnx --inputs feed.npz --budget 512MiB
  onnx-memopt model.onnx -o out.onnx --shape 1x3x2560x1920 --report report.html

exit codes: 0 done, 1 validation failed, 2 bad input or usage, 3 budget not met"""


def make_parser() -> argparse.ArgumentParser:
    description = (
        "Rewrite an ONNX model to need less memory on ONNX Runtime, with the same outputs."
    )
    parser = arguments.Parser("onnx-memopt", description, _EPILOG, _USAGE)
    parser.add_argument("model", metavar="MODEL", help="the .onnx file")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file to write")
    for flag, text in (("--passes", "run only these passes"), ("--skip", "leave these passes out")):
        parser.add_argument(flag, action="append", metavar="A,B", help=text)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    arguments.add_output_flags(parser)
    parser.add_argument("--version", action="version", version=f"onnx-memopt {__version__}")
    arguments.add_size_flags(parser)
    arguments.add_goal_flags(parser)
    arguments.add_runtime_flags(parser)
    arguments.add_check_flags(parser, may_skip_outputs=True)
    return parser


def run(args: argparse.Namespace) -> None:
    from onnx_memopt.atomic import check_writable
    from onnx_memopt.cli import terminal

    shapes, dims = arguments.given_shapes(args), arguments.given_dims(args)
    check_writable(Path(args.output))
    terminal.check_side_files([args.json, args.report], [args.model, args.output, *args.inputs])
    with terminal.show_progress(args) as progress:
        from onnx_memopt.pipeline.optimize import optimize
        from onnx_memopt.report.text import describe_missed_budget, literal, render_summary

        try:
            result = optimize(
                args.model,
                shapes=shapes,
                dims=dims,
                inputs=args.inputs,
                budget=args.budget,
                max_slowdown=args.max_slowdown,
                provider=args.provider,
                passes=args.passes,
                skip=args.skip or (),
                external_data=args.external_data,
                verify=not args.no_verify,
                measure=not args.no_measure,
                rtol=args.rtol,
                atol=args.atol,
                custom_ops=args.custom_ops,
                progress=progress,
            )
        except ValidationError as error:
            raise ValidationError(f"nothing was written: {error}") from error
        progress(f"Writing {args.output}")
        written = result.save(args.output)
    terminal.write_json(args, result.report.to_dict())
    closing = literal(f"Wrote {' and '.join(map(str, written))}")
    terminal.show(args, render_summary(result.report), "", closing)
    if result.report.budget_met is False:
        raise BudgetMissedError(describe_missed_budget(result.report))
