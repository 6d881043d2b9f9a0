"""`onnx-memopt verify A B`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnx_memopt.cli import arguments
from onnx_memopt.errors import ValidationError

_EPILOG = """\
examples:
  onnx-memopt verify model.onnx out.onnx
  onnx-memopt verify model.onnx quantised.onnx --inputs feed.npz --rtol 0.05

exit codes: 0 the outputs agree, 1 they differ, 2 bad input or usage"""


def make_parser() -> argparse.ArgumentParser:
    description = "Compare the outputs, peak memory and time of any two models."
    parser = arguments.Parser("onnx-memopt verify", description, _EPILOG, "%(prog)s A B [options]")
    parser.add_argument("first", metavar="A", help="the reference model")
    parser.add_argument("second", metavar="B", help="the model to check against it")
    arguments.add_output_flags(parser)
    arguments.add_further_size_flag(parser)
    arguments.add_size_flags(parser)
    arguments.add_interface_flags(parser)
    arguments.add_runtime_flags(parser)
    arguments.add_check_flags(parser, may_skip_outputs=False)
    return parser


def run(args: argparse.Namespace) -> None:
    from onnx_memopt.analysis.wanted import read_wanted
    from onnx_memopt.cli import terminal
    from onnx_memopt.options import make_goal
    from onnx_memopt.pipeline.baseline import open_original
    from onnx_memopt.pipeline.verify import compare_models
    from onnx_memopt.report.text import render_summary
    from onnx_memopt.validate.bench import make_settings
    from onnx_memopt.validate.numerics import Tolerance

    shapes, dims = arguments.given_shapes(args), arguments.given_dims(args)
    terminal.check_outputs(args, args.first, args.second)
    goal = make_goal(args.provider, None, None, args.concurrency)
    settings = make_settings(goal.provider, args.custom_ops, goal.concurrency)
    with terminal.show_progress(args) as progress:
        first = open_original(args.first, shapes, dims, args.inputs, progress)
        first.also_at = arguments.further_sizes(args)
        first.wanted = read_wanted(first.model, first.sizes, args.slice_output, args.drop_output)
        report, problem = compare_models(
            first,
            Path(args.second),
            settings,
            Tolerance(args.rtol, args.atol),
            measure=not args.no_measure,
            progress=progress,
        )
    terminal.write_json(args, {**report.to_dict(), "mismatch": problem})
    terminal.show(args, render_summary(report, ("A", "B")))
    if problem:
        raise ValidationError(f"{args.second} does not match {args.first}: {problem}")
