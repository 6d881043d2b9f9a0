"""Keeps Python's cycle collector out of the compiler's way."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from onnx_memopt.limits import MAX_NODES


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """A graph is many small objects that last. Collecting often costs a quarter of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], MAX_NODES), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
