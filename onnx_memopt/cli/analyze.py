"""`onnx-memopt analyze MODEL`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from onnx_memopt.cli import arguments

_EPILOG = """\
examples:
  onnx-memopt analyze model.onnx
  onnx-memopt analyze model.onnx --dim batch=32 --dim sequence=512 --measure
  onnx-memopt analyze model.onnx --budget 1GiB     the largest inputs that fit
  onnx-memopt analyze model.onnx --report report.html

exit codes: 0 done, 2 bad input or usage"""


def make_parser() -> argparse.ArgumentParser:
    description = "Show where a model's memory goes. Nothing is changed, and no run is needed."
    usage = "%(prog)s MODEL [options]"
    parser = arguments.Parser("onnx-memopt analyze", description, _EPILOG, usage)
    parser.add_argument("model", metavar="MODEL", help="the .onnx file")
    for flag, text in (
        ("--measure", "run the model, and put its measured peak beside the estimate"),
        ("--advise", "also measure which runtime options lower the peak"),
    ):
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    arguments.add_output_flags(parser)
    arguments.add_size_flags(parser)
    arguments.add_goal_flags(parser)
    arguments.add_runtime_flags(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from onnx_memopt.cli import terminal
    from onnx_memopt.modelio.atomic import write_text
    from onnx_memopt.options import make_goal

    shapes, dims = arguments.given_shapes(args), arguments.given_dims(args)
    goal = make_goal(args.provider, args.budget, args.max_slowdown, args.concurrency)
    terminal.check_outputs(args, args.model, report=args.report)
    with terminal.show_progress(args) as progress:
        from onnx_memopt.pipeline.analyze import analyze
        from onnx_memopt.pipeline.baseline import open_original
        from onnx_memopt.report import html
        from onnx_memopt.report.analysis import render_analysis
        from onnx_memopt.report.text import literal
        from onnx_memopt.validate.bench import make_settings

        progress("Loading the model")
        found = analyze(
            open_original(args.model, shapes, dims, args.inputs, progress),
            replace(goal, external_data=args.external_data, flat=args.flat),
            make_settings(goal.provider, args.custom_ops, goal.concurrency)
            if args.measure or args.advise
            else None,
            with_advice=args.advise,
            with_result=bool(args.budget or args.report or args.external_data or args.flat),
            progress=progress,
        )
    closing = []
    if args.report and found.after:
        name, report = Path(args.model).name, found.as_report()
        page = html.Page(
            name, found.before, found.after, report, found.scaling_tables(), found.advice
        )
        write_text(args.report, html.render(page))
        closing = [literal(""), literal(f"Wrote {args.report}")]
    terminal.write_json(args, found.to_dict())
    terminal.show(args, render_analysis(found), *closing)
