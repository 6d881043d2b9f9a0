"""Weights that the runtime packs for its matrix kernels, held once.

It packs a weight only in its own graph or one below, so each segment needs its weights inside it;
but there it keeps the unpacked bytes mapped as well. So those are mapped here and lent to it, and
their pages are let go while it loads. One that is needed after all is read again from the file.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.limits import POLL_SECONDS
from onnx_memopt.ops.kinds import may_pack_weights
from onnx_memopt.runtime.memory import PLAIN_TYPES
from onnx_memopt.runtime.segments import is_weight


def is_packed(value: ir.Value) -> bool:
    return any(index > 0 and may_pack_weights(node) for node, index in value.uses())


class LentWeights:
    def __init__(self, graph: ir.Graph | None) -> None:
        self._files: dict[str, mmap.mmap] = {}
        self.values: dict[str, ort.OrtValue] = {}
        if graph is None:
            return
        # The runtime matches lent weights by name, in every scope.
        inner_names = {name for body in graph.subgraphs() for name in body.initializers}
        for name, value in graph.initializers.items():
            tensor = value.const_value
            if (
                isinstance(tensor, ir.ExternalTensor)
                and tensor.dtype in PLAIN_TYPES
                and (tensor.offset or 0) % tensor.dtype.itemsize == 0
                and name not in inner_names
                and is_weight(value)
                and is_packed(value)
            ):
                self.values[name] = ort.OrtValue.ortvalue_from_numpy(self._map(tensor))

    def _map(self, tensor: ir.ExternalTensor) -> np.ndarray:
        if tensor.path not in self._files:
            with Path(tensor.path).open("rb") as file:
                self._files[tensor.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        flat = np.frombuffer(
            self._files[tensor.path], tensor.dtype.numpy(), tensor.size, tensor.offset or 0
        )
        return flat.reshape(tensor.shape.numpy())

    @contextlib.contextmanager
    def letting_pages_go(self) -> Iterator[None]:
        is_done = threading.Event()

        def sweep() -> None:
            is_last = False
            while not is_last and hasattr(mmap, "MADV_DONTNEED"):
                is_last = is_done.wait(POLL_SECONDS)
                for pages in self._files.values():
                    pages.madvise(mmap.MADV_DONTNEED)

        sweeper = threading.Thread(target=sweep)
        sweeper.start()
        try:
            yield
        finally:
            is_done.set()
            sweeper.join()
