"""Opens inference sessions with the caller's options and providers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from onnx_memopt.runtime.cuda import CUDA, prepare_cuda, unavailable
from onnx_memopt.runtime.memory import HOST, Device

CPU = "CPUExecutionProvider"
ERRORS_ONLY = 3
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_RUNS_NO_KERNELS = "AzureExecutionProvider"
_BORROWING = threading.Lock()


class Launcher:
    def __init__(self, options: ort.SessionOptions | None, providers: Providers | None) -> None:
        self.options = options
        named = [(p, {}) if isinstance(p, str) else (p[0], dict(p[1])) for p in providers or ()]
        self.providers: list[tuple[str, dict[str, Any]]] = named
        self.device = HOST
        for name, settings in named:
            if name == CUDA:
                prepare_cuda()
                self.device = Device("cuda", int(settings.get("device_id", 0)))
                settings.setdefault("arena_extend_strategy", "kSameAsRequested")
                # Otherwise each subgraph gets a stream, with its own cuBLAS and cuDNN handles.
                if "user_compute_stream" not in settings:
                    settings.setdefault("use_ep_level_unified_stream", "1")

    @property
    def obstacle(self) -> str | None:
        """What in the options or providers rules out running the graph in segments."""
        names = [name for name, _ in self.providers if name != _RUNS_NO_KERNELS]
        if names not in ([], [CPU], [CUDA], [CUDA, CPU]):
            return "plans are for the CPU and CUDA providers"
        if any(str(s.get("enable_cuda_graph", 0)) in ("1", "True") for _, s in self.providers):
            return "a CUDA graph replays one fixed run"
        if self.options is not None and self.options.has_providers():
            return "the session options choose the providers"
        if self.options is not None and self.options.optimized_model_filepath:
            return "the session options ask for the optimised model to be saved"
        return None

    @property
    def has_host_pool(self) -> bool:
        return self.options is None or bool(self.options.enable_cpu_mem_arena)

    def identity(self) -> Hashable:
        """A cache key. It has the options' id, since not all that they hold can be read back."""
        fields = (
            (name, repr(getattr(self.options, name)))
            for name, member in vars(ort.SessionOptions).items()
            if self.options is not None and isinstance(member, property)
        )
        return id(self.options), tuple(fields), repr(self.providers)

    def open(
        self,
        model: Path | bytes,
        settings: Mapping[str, object] | None = None,
        config: Mapping[str, str] | None = None,
        lent: Mapping[str, ort.OrtValue] | None = None,
    ) -> ort.InferenceSession:
        """A session whose options are the caller's, but for `settings` and unset `config` keys.

        `lent` holds weights that it may use instead of loading its own, equal ones.
        """
        options = self._copy_options()
        for name, value in (lent or {}).items():
            with contextlib.suppress(Exception):  # The caller's options have one of that name.
                options.add_initializer(name, value)
        try:
            session = self._open(model, options, settings or {}, config or {})
        except Exception as error:  # The runtime's errors share no base class.
            # A copy of the options loses custom operator libraries, so borrow the original.
            if self.options is None or "not a registered function/op" not in str(error):
                raise
            lasting = {k: v for k, v in (config or {}).items() if k.endswith("_file_name")}
            with _BORROWING:
                session = self._open(model, self.options, settings or {}, lasting)
        if not self.device.is_host and CUDA not in session.get_providers():
            raise unavailable("ONNX Runtime could not start its CUDA provider")
        return session

    def open_as_is(
        self,
        model: Path | bytes,
        settings: Mapping[str, object] | None = None,
        lent: Mapping[str, ort.OrtValue] | None = None,
    ) -> ort.InferenceSession:
        """A session that runs the very nodes that it is given."""
        unchanged = {
            "graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
            "enable_mem_pattern": False,
            "log_severity_level": ERRORS_ONLY,
        }
        return self.open(model, {**unchanged, **(settings or {})}, lent=lent)

    def _open(
        self,
        model: Path | bytes,
        options: ort.SessionOptions,
        settings: Mapping[str, object],
        config: Mapping[str, str],
    ) -> ort.InferenceSession:
        for key, value in config.items():
            try:
                options.get_session_config_entry(key)
            except RuntimeError:
                options.add_session_config_entry(key, value)
        with _changed(options, settings):
            return ort.InferenceSession(model, options, self.providers or None, enable_fallback=0)

    def _copy_options(self) -> ort.SessionOptions:
        """A copy of the caller's options. They have no copy method, but a session returns one."""
        if self.options is None:
            return ort.SessionOptions()
        text = '<ir_version: 8, opset_import: ["": 13]> g (bool x) => (bool y) { y = Not(x) }'
        quiet = {"enable_profiling": False, "optimized_model_filepath": ""}
        if self.options.has_providers():
            return self.options
        with _BORROWING, _changed(self.options, quiet) as kept:
            model = onnx.parser.parse_model(text).SerializeToString()
            copy = ort.InferenceSession(model, self.options, [CPU]).get_session_options()
        for name, value in kept.items():
            setattr(copy, name, value)
        return copy


@contextlib.contextmanager
def _changed(
    options: ort.SessionOptions, settings: Mapping[str, object]
) -> Iterator[dict[str, object]]:
    earlier = {name: getattr(options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield earlier
    finally:
        for name, value in earlier.items():
            setattr(options, name, value)
