"""Runs a model that does not fit in memory, kernel by kernel, with its tensors in a file."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_memopt.errors import InputError
from onnx_memopt.runtime.executor import Stats
from onnx_memopt.runtime.memory import TensorRef
from onnx_memopt.runtime.session import Session
from onnx_memopt.runtime.sizing import Sizing
from onnx_memopt.runtime.static import ArenaLayout, StaticExecutor
from onnx_memopt.units import format_bytes


class SpillingSession(Session):
    """A Session whose arena is a mapped file, which the system writes out as memory runs short."""

    def __init__(self, model_file: Path, options: ort.SessionOptions) -> None:
        try:
            super().__init__(model_file, options)
        except InputError as error:  # It would end the command, and not only this attempt.
            raise RuntimeError(str(error)) from error
        if self._loaded.program is None:
            raise MemoryError(self._loaded.reason)
        self._executor = _SpillingExecutor(self._loaded.program, None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        try:
            return super().run(output_names, input_feed, run_options)
        except InputError as error:
            raise RuntimeError(str(error)) from error


class _SpillingExecutor(StaticExecutor):
    def prepare(self, sizing: Sizing) -> tuple[ArenaLayout, Stats]:
        layout, stats = super().prepare(sizing)
        if layout.arena_bytes > (self.arena.nbytes if self.arena else 0):
            self.arena = None
            if layout.arena_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
                raise MemoryError(f"TMPDIR has no room for {format_bytes(layout.arena_bytes)}")
            with tempfile.TemporaryFile() as file:
                self.arena = TensorRef.of_array(np.memmap(file, np.uint8, shape=layout.arena_bytes))
        return layout, stats
