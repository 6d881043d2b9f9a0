"""Runtime options that lower a model's peak further, found by measuring each in turn."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import onnxruntime as ort

from onnx_memopt.limits import LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.ops.kinds import CONTROL_FLOW, CONVOLUTIONS, PACKED_PRODUCTS
from onnx_memopt.validate.job import Measurement, Settings


@dataclass(frozen=True)
class _Tweak:
    options: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, str] = field(default_factory=dict)
    provider_options: Mapping[str, str] = field(default_factory=dict)
    needs: Collection[str] = ()
    """It is tried only on a model that has one of these operators."""
    may_slow: bool = True

    def added_to(self, settings: Settings) -> Settings:
        return replace(
            settings,
            options={**settings.options, **self.options},
            config={**settings.config, **self.config},
            provider_options={**settings.provider_options, **self.provider_options},
        )

    def __str__(self) -> str:
        entries = {**self.options, **self.config, **self.provider_options}
        return ", ".join(f"{key}={getattr(value, 'name', value)}" for key, value in entries.items())


_PATTERN = _Tweak({"enable_mem_pattern": False}, may_slow=False)
_REUSE = _Tweak({"enable_mem_reuse": False}, may_slow=False)
_ORDER = _Tweak({"execution_order": ort.ExecutionOrder.PRIORITY_BASED}, may_slow=False)
# Those that cost no time come first, so that a costly one is kept only for what it adds.
_OPTIONS = {
    "cpu": (
        _PATTERN,
        _REUSE,
        _ORDER,
        _Tweak({"enable_cpu_mem_arena": False}),
        _Tweak(config={"session.disable_prepacking": "1"}, needs=PACKED_PRODUCTS),
        _Tweak(
            {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED},
            needs=CONVOLUTIONS,
        ),
    ),
    "cuda": (
        _PATTERN,
        _Tweak(provider_options={"arena_extend_strategy": "kSameAsRequested"}, may_slow=False),
        _REUSE,
        _Tweak(provider_options={"use_ep_level_unified_stream": "1"}, needs=CONTROL_FLOW),
        _Tweak(provider_options={"cudnn_conv_use_max_workspace": "0"}, needs=CONVOLUTIONS),
    ),
}


@dataclass(frozen=True)
class OptionResult:
    """One option, measured on top of those that were kept before it."""

    option: str
    verdict: Literal["kept", "too slow", "no gain", "failed"]
    peak_bytes: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Advice:
    default_peak_bytes: int
    default_seconds: float
    peak_bytes: int
    """With every option that was kept."""
    seconds: float
    attempts: list[OptionResult]
    code: str
    """Python that opens the model with those options; empty if none was kept."""


def advise(
    measure: Callable[[str, Settings], Measurement | None],
    settings: Settings,
    default: Measurement,
    *,
    operators: Collection[str],
    max_slowdown: float,
    model_file: str,
) -> Advice:
    """The options that lower the peak below `default`, which was measured with `settings`."""
    best, attempts = default, []
    for option in _OPTIONS[settings.provider.partition(":")[0]]:
        if option.needs and not any(op_type in operators for op_type in option.needs):
            continue
        measured = measure(str(option), option.added_to(settings))
        if measured is None:
            attempts.append(OptionResult(str(option), "failed"))
            continue
        least_saved = max(LEAST_GAIN_BYTES, best.peak_bytes * RESOLUTION)
        verdict: Literal["kept", "too slow", "no gain"]
        if best.peak_bytes - measured.peak_bytes < least_saved:
            verdict = "no gain"
        elif option.may_slow and measured.seconds > default.seconds * max_slowdown:
            verdict = "too slow"
        else:
            verdict, best, settings = "kept", measured, option.added_to(settings)
        attempts.append(OptionResult(str(option), verdict, measured.peak_bytes, measured.seconds))
    code = "" if best is default else "\n".join(_code_lines(settings, model_file))
    return Advice(
        default.peak_bytes, default.seconds, best.peak_bytes, best.seconds, attempts, code
    )


def _code_lines(settings: Settings, model_file: str) -> Iterator[str]:
    yield "import onnxruntime as ort"
    yield "options = ort.SessionOptions()"
    for name, value in settings.options.items():
        written = value if isinstance(value, bool) else f"ort.{type(value).__name__}.{value.name}"
        yield f"options.{name} = {written}"
    for key, text in settings.config.items():
        yield f"options.add_session_config_entry({key!r}, {text!r})"
    for library in settings.custom_ops:
        yield f"options.register_custom_ops_library({library!r})"
    device, _, number = settings.provider.partition(":")
    cuda_options = {"device_id": number or "0", **settings.provider_options}
    provider = (
        "CPUExecutionProvider" if device == "cpu" else ("CUDAExecutionProvider", cuda_options)
    )
    yield f"session = ort.InferenceSession({model_file!r}, options, providers=[{provider!r}])"
