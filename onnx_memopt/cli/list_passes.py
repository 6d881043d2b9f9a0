"""`onnx-memopt passes`."""

from __future__ import annotations

import argparse

from onnx_memopt.cli import arguments
from onnx_memopt.pipeline.catalogue import PASSES


def make_parser() -> argparse.ArgumentParser:
    return arguments.Parser(
        "onnx-memopt passes", "List the passes, in the order in which they run."
    )


def run(args: argparse.Namespace) -> None:
    width = max(len(entry.name) for entry in PASSES)
    for entry in PASSES:
        print(f"{entry.name:{width}}  {entry.summary}")
