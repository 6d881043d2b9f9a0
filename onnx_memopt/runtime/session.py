"""`Session`: an `InferenceSession` that carries out a memory plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.modelio import ModelSource
from onnx_memopt.runtime.caller import call_for_binding, call_for_feed, is_plain, positions
from onnx_memopt.runtime.evicting.executor import EvictingExecutor
from onnx_memopt.runtime.evicting.policy import Heuristic, cost_over_size_and_staleness
from onnx_memopt.runtime.executor import CallerMemory, Executor, Stats
from onnx_memopt.runtime.interface import Argument, ModelMeta
from onnx_memopt.runtime.launcher import Launcher, Providers
from onnx_memopt.runtime.loading import load
from onnx_memopt.runtime.source import Source
from onnx_memopt.runtime.static import StaticExecutor
from onnx_memopt.runtime.steps import WrongShapeError
from onnx_memopt.runtime.whole import WholeExecutor
from onnx_memopt.units import parse_bytes


class Session:
    """Runs a model that has not been rewritten, with its tensors in one planned arena.

    It is not for files that `onnx-memopt` has tiled: it runs those whole, as the runtime would.

    Args:
        model: A path, the bytes of a file, a `ModelProto` or an `onnx_ir.Model`.
        sess_options: As for `InferenceSession`.
        providers: As for `InferenceSession`; by default the CPU.
        budget: The whole peak, weights included, in bytes or as text such as `600MiB`. A run that
            would pass it raises `BudgetError`. For the CPU only.
        evict: Stay within the budget by dropping tensors and computing them again.
        heuristic: Scores an `EvictionCandidate`; the lowest is dropped first.
    """

    def __init__(
        self,
        model: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        *,
        budget: int | str | None = None,
        evict: bool = False,
        heuristic: Heuristic | None = None,
    ) -> None:
        budget_bytes = self._budget_bytes = None if budget is None else parse_bytes(budget)
        if evict and budget_bytes is None:
            raise InputError("evict=True needs a budget to stay under, such as budget='600MiB'")
        if heuristic is not None and not (evict and callable(heuristic)):
            raise InputError("a heuristic is a function that scores tensors for evict=True")
        launcher = Launcher(sess_options, providers)
        if budget_bytes is not None and not launcher.device.is_host:
            raise InputError(
                "a budget cannot be kept on CUDA: all sessions of a process share a device arena "
                "that grows by doubling and is not given back. Make a file for the budget with "
                "`onnx-memopt --provider cuda --budget`"
            )
        loaded = self._loaded = load(Source(model), launcher, evict=evict)
        self._interface, self._device = loaded.interface, loaded.launcher.device
        self._executor: Executor[Any] | WholeExecutor
        if loaded.program is None:
            self._executor = WholeExecutor(loaded, budget_bytes)
        elif evict and budget_bytes is not None:
            heuristic = heuristic or cost_over_size_and_staleness
            self._executor = EvictingExecutor(loaded.program, budget_bytes, heuristic)
        else:
            self._executor = StaticExecutor(loaded.program, budget_bytes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. They are the caller's to keep."""
        if isinstance(self._executor, WholeExecutor):
            return self._executor.run_feed(output_names, input_feed, run_options)
        wanted = positions(self._interface, output_names or [])
        call = call_for_feed(self._interface, input_feed, self._device)
        try:
            results = self._executor.run(call, run_options)
        except WrongShapeError as error:
            # Even with nothing bound, the runtime expects a wrong shape of this segment.
            self._loaded = self._loaded.as_whole(str(error))
            self._executor = WholeExecutor(self._loaded, self._budget_bytes)
            return self.run(output_names, input_feed, run_options)
        return [results[position].to_numpy() for position in wanted or range(len(results))]

    def bind(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        donate: Collection[str] = (),
    ) -> Binding:
        """Check the caller's NumPy, DLPack or OrtValue memory once, to run on it without copies.

        Only the inputs named in `donate` may be overwritten.
        """
        outputs = outputs or {}
        for argument in self._interface.outputs:
            if not is_plain(argument):
                raise InputError(f"output {argument.name!r} is a {argument.type}: use `run`")
        program = self._loaded.program
        on_host = [
            value.name or ""
            for value in (program.model.graph.inputs if program else ())
            if program and program.device_of(value).is_host
        ]
        call = call_for_binding(self._interface, inputs, outputs, donate, self._device, on_host)
        self._check_output_shapes(call)
        bound = dict(zip(call.outputs, outputs.values(), strict=True))
        return Binding(self, call, bound)

    def _check_output_shapes(self, call: CallerMemory) -> None:
        sizes = Sizes({name: tensor.shape for name, tensor in call.inputs.items()})
        for position, shape in enumerate(self._loaded.output_shapes(sizes) if call.outputs else ()):
            tensor = call.outputs.get(position)
            if tensor and shape is not None and shape != tensor.shape:
                raise InputError(
                    f"output {self._interface.outputs[position].name!r} is "
                    f"{format_shape(shape)} for these inputs, not {format_shape(tensor.shape)}"
                )

    @property
    def stats(self) -> Stats:
        """What the last run did."""
        return self._executor.stats

    def get_inputs(self) -> list[Argument]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[Argument]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return list(self._interface.defaults)

    def get_providers(self) -> list[str]:
        return list(self._interface.providers)

    def get_modelmeta(self) -> ModelMeta:
        return self._interface.meta


class Binding:
    """A Session and the caller's memory, which it keeps alive. `Session.bind` makes one."""

    def __init__(self, session: Session, call: CallerMemory, outputs: Mapping[int, Any]) -> None:
        self._session, self._call, self._outputs = session, call, outputs

    def run(self, run_options: ort.RunOptions | None = None) -> list[Any]:
        """All outputs, in the model's order: each bound one itself, and new arrays for the rest."""
        results = self._session._executor.run(self._call, run_options)
        return [
            self._outputs[position] if position in self._outputs else result.to_numpy()
            for position, result in enumerate(results)
        ]
