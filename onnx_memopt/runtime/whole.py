"""A model that runs as one segment: the runtime's own session, without its memory pattern."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.runtime.caller import import_from_device
from onnx_memopt.runtime.dispatch import bind_tensors
from onnx_memopt.runtime.executor import CACHED_SIZES, BudgetError, CallerMemory, Stats
from onnx_memopt.runtime.loading import Loaded
from onnx_memopt.runtime.memory import Device, Shape, TensorRef
from onnx_memopt.runtime.source import Source
from onnx_memopt.runtime.steps import is_wrong_shape
from onnx_memopt.target.estimate import estimate_peak


class WholeExecutor:
    """Runs a model in the runtime's own session. It holds no memory, so runs may overlap."""

    def __init__(self, loaded: Loaded, budget_bytes: int | None) -> None:
        assert loaded.session is not None
        self.stats = Stats(unplanned=loaded.reason)
        self._session, self._device = loaded.session, loaded.launcher.device
        self._budget_bytes = budget_bytes
        estimate = functools.partial(_estimate_bytes, loaded.source, self._device)
        self._peak_bytes = functools.lru_cache(CACHED_SIZES)(estimate)

    def run_feed(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: ort.RunOptions | None
    ) -> list[Any]:
        """The outputs of a plain run, which takes every kind of input that the runtime does."""
        feed = {name: _for_the_runtime(name, content) for name, content in feed.items()}
        if not self._device.is_host:
            self._wait_for_producers(feed)
        if self._budget_bytes is not None:
            self._check_budget({name: _shape_of(content) for name, content in feed.items()})
        return list(self._session.run(names, feed, options))

    def run(self, call: CallerMemory, run_options: ort.RunOptions | None) -> list[TensorRef]:
        self._check_budget({name: tensor.shape for name, tensor in call.inputs.items()})
        names = [output.name for output in self._session.get_outputs()]
        outputs = {name: call.outputs.get(i, self._device) for i, name in enumerate(names)}
        binding = self._session.io_binding()
        bind_tensors(binding, call.inputs, outputs)
        binding.synchronize_inputs()
        try:
            self._session.run_with_iobinding(binding, run_options)
        except Exception as error:  # The runtime's errors share no base class.
            if call.outputs and is_wrong_shape(error):
                message = f"an output is bound to memory of the wrong shape: {first_line(error)}"
                raise InputError(message) from error
            raise
        made = dict(zip(outputs, binding.get_outputs(), strict=True))
        return [
            call.outputs.get(position) or TensorRef.of_ort_value(made[name], self._device)
            for position, name in enumerate(names)
        ]

    def _wait_for_producers(self, feed: Mapping[str, Any]) -> None:
        """Wait until device inputs are filled, which the runtime's own stream would not."""
        binding = self._session.io_binding()
        for name, content in feed.items():
            if isinstance(content, ort.OrtValue) and content.device_name() != "cpu":
                binding.bind_ortvalue_input(name, content)
        binding.synchronize_inputs()

    def _check_budget(self, shapes: Mapping[str, Shape]) -> None:
        if self._budget_bytes is not None:
            peak_bytes = self._peak_bytes(tuple(shapes.items()))
            if peak_bytes > self._budget_bytes:
                raise BudgetError(self._budget_bytes, peak_bytes, ", by estimate")


def _estimate_bytes(source: Source, device: Device, shapes: tuple[tuple[str, Shape], ...]) -> int:
    if source.model is None:
        raise InputError(f"a budget cannot be checked: {source.refusal}")
    goal = Goal(Sizes(dict(shapes)), device.kind, external_data=source.has_data_files)
    estimate = estimate_peak(source.model, goal)
    return max(estimate.peak_bytes - estimate.pattern_bytes, estimate.load_peak_bytes)


def _for_the_runtime(name: str, content: Any) -> Any:
    if isinstance(content, np.ndarray | ort.OrtValue) or not hasattr(content, "__dlpack__"):
        return content
    is_on_host = content.__dlpack_device__()[0] == 1
    return np.from_dlpack(content) if is_on_host else import_from_device(name, content)


def _shape_of(content: Any) -> Shape:
    if isinstance(content, ort.OrtValue):
        return tuple(content.shape()) if content.is_tensor() else ()
    return tuple(getattr(content, "shape", ()))
