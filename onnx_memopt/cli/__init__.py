"""The `onnx-memopt` command. Each command imports what is heavy only when it runs."""

from onnx_memopt.cli.dispatch import main

__all__ = ["main"]
