"""`python -m onnx_memopt` is the `onnx-memopt` command."""

import sys

from onnx_memopt.cli import main

if __name__ == "__main__":
    sys.exit(main())
