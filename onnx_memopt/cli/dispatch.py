"""Picks the command, and turns every way of ending into one line and an exit code."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from onnx_memopt.errors import (
    BudgetMissedError,
    InternalError,
    MemoptError,
    ValidationError,
    describe_fault,
    printable,
)
from onnx_memopt.limits import MAX_NODES

DONE, VALIDATION_FAILED, BAD_INPUT, BUDGET_MISSED, INTERNAL_ERROR = 0, 1, 2, 3, 70
_INTERRUPTED = 128 + signal.SIGINT
_MODULES = {"analyze": "analyze", "verify": "verify", "passes": "list_passes"}
"""Each has `make_parser()` and `run(args)`, as `optimize` does, which needs no command word."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if argv is None:  # The process ends with the command, so its graphs need not be collected.
        gc.set_threshold(MAX_NODES)
        atexit.register(gc.freeze)
    words = list(sys.argv[1:] if argv is None else argv)
    module = _MODULES[words.pop(0)] if words and words[0] in _MODULES else "optimize"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names come in any script.
    try:
        command = importlib.import_module(f"onnx_memopt.cli.{module}")
        with _terminate_as_interrupt():
            command.run(command.make_parser().parse_args(words))
    except ValidationError as error:
        return _fail(VALIDATION_FAILED, str(error))
    except BudgetMissedError as error:
        return _fail(BUDGET_MISSED, str(error))
    except InternalError as error:
        return _fail(INTERNAL_ERROR, str(error))
    except MemoptError as error:
        return _fail(BAD_INPUT, str(error))
    except MemoryError:
        return _fail(BAD_INPUT, "out of memory; try smaller sizes, or --no-verify --no-measure")
    except KeyboardInterrupt:
        return _fail(_INTERRUPTED, "interrupted")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        return _fail(INTERNAL_ERROR, describe_fault(error))
    return DONE


def _fail(code: int, message: str) -> int:
    print(f"onnx-memopt: {printable(message)}", file=sys.stderr)
    return code


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Let `kill` and `timeout` remove temporary files, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
