"""How far two sets of outputs are apart, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_memopt.errors import InputError
from onnx_memopt.validate.job import RawTensor

NOISE_FACTOR = 4
"""How many times its own rounding noise a model's result may differ by."""
MOST_NOISE = 0.05
"""Beyond this, noise excuses only what is far below the size of any real output."""

_RTOL_BY_TYPE = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Tolerance:
    """An error may reach `atol` plus `rtol` times the output's largest magnitude."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a number from 0 up, such as 1e-4, not {value}")

    @property
    def is_automatic(self) -> bool:
        return self.rtol is None and self.atol is None


@dataclass(frozen=True)
class Difference:
    """How one output differs from its reference."""

    absolute: float = 0.0
    magnitude: float = 0.0
    """The largest finite magnitude in the reference."""
    type_rtol: float = 0.0
    """What rounding in this type explains, as a share of the magnitude."""
    unlike: str = ""
    """A difference that no tolerance excuses."""
    has_finite_values: bool = True

    @property
    def relative(self) -> float:
        if self.unlike:
            return math.inf
        return self.absolute / (self.magnitude or 1)

    def allowed(self, tolerance: Tolerance, noise: float = 0.0) -> float:
        """The largest absolute error that passes, given the model's own absolute noise."""
        if not tolerance.is_automatic:
            return (tolerance.atol or 0) + (tolerance.rtol or 0) * self.magnitude
        # An output that is only the residue of a cancellation is all noise, and tiny.
        ceiling = max(MOST_NOISE * self.magnitude, self.type_rtol) if self.type_rtol else math.inf
        return max(self.type_rtol * self.magnitude, min(NOISE_FACTOR * noise, ceiling))

    def passes(self, tolerance: Tolerance, noise: float = 0.0) -> bool:
        return not self.unlike and self.absolute <= self.allowed(tolerance, noise)


@dataclass(frozen=True)
class Comparison:
    """The worst output on one feed. Errors are shares of that output's largest magnitude."""

    sizes: str
    output: str
    error: float
    tolerance: float


def differences(wanted: Mapping[str, Any], got: Mapping[str, Any]) -> dict[str, Difference]:
    """The difference of each output; for a sequence or a map, that of its worst part."""
    found = {}
    for name, reference in wanted.items():
        parts = _compare(reference, got[name]) if name in got else [Difference(unlike="is missing")]
        found[name] = max(parts, key=lambda part: part.relative, default=Difference())
    return found


def to_raw(content: Any) -> Any:
    """An input as a child takes it."""
    if not isinstance(content, np.ndarray) or content.dtype.isbuiltin != 2:
        return content
    tensor = ir.Tensor(content)
    return RawTensor(int(tensor.dtype), content.shape, tensor.tobytes())


def _from_raw(content: Any) -> Any:
    if not isinstance(content, RawTensor):
        return content
    proto = onnx.TensorProto(
        data_type=content.element_type, dims=content.shape, raw_data=content.data
    )
    return ir.TensorProtoTensor(proto).numpy()


def _compare(wanted: Any, got: Any) -> Iterator[Difference]:
    wanted, got = _from_raw(wanted), _from_raw(got)
    if type(wanted) is not type(got):
        yield Difference(unlike=f"is a {type(got).__name__}, not a {type(wanted).__name__}")
    elif isinstance(wanted, np.ndarray):
        yield _compare_arrays(wanted, got)
    elif isinstance(wanted, dict):
        if wanted.keys() != got.keys():
            yield Difference(unlike="has other keys")
        else:
            a, b = (np.array([side[key] for key in wanted]) for side in (wanted, got))
            narrow = np.float32 if a.dtype.kind == "f" else a.dtype  # Python widened the floats.
            yield _compare_arrays(a.astype(narrow), b.astype(narrow))
    elif isinstance(wanted, list):
        if len(wanted) != len(got):
            yield Difference(unlike=f"has {len(got)} elements, not {len(wanted)}")
        else:
            for a, b in zip(wanted, got, strict=True):
                yield from _compare(a, b)


def _compare_arrays(wanted: NDArray[Any], got: NDArray[Any]) -> Difference:
    if wanted.dtype != got.dtype:
        return Difference(unlike=f"has type {got.dtype}, not {wanted.dtype}")
    if wanted.shape != got.shape:
        return Difference(unlike=f"has shape {list(got.shape)}, not {list(wanted.shape)}")
    if wanted.dtype.kind in "OUS":
        return Difference(unlike="" if np.array_equal(wanted, got) else "holds other strings")
    absolute = magnitude = 0.0
    has_finite_values = not wanted.size
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    for start in range(0, wanted.size, _CHUNK_ELEMENTS):
        a, b = (side.reshape(-1)[start : start + _CHUNK_ELEMENTS] for side in (wanted, got))
        if wanted.dtype.kind in "iu" and not np.array_equal(a, b):
            absolute = max(absolute, 1.0)  # Floats cannot tell all large integers apart.
        a, b = a.astype(wide), b.astype(wide)
        finite = np.isfinite(a)
        if not (finite.all() and np.isfinite(b).all()):
            same = np.array_equal(a[~finite], b[~finite], equal_nan=True)
            if not same or not np.isfinite(b[finite]).all():
                return Difference(unlike="has NaN or infinity in other places")
            a, b = a[finite], b[finite]
        has_finite_values |= a.size > 0
        with np.errstate(over="ignore"):
            absolute = max(absolute, float(np.abs(a - b).max(initial=0)))
        magnitude = max(magnitude, float(np.abs(a).max(initial=0)))
    type_rtol = _RTOL_BY_TYPE.get(wanted.real.dtype.name, 0.0)
    return Difference(absolute, magnitude, type_rtol, has_finite_values=has_finite_values)
