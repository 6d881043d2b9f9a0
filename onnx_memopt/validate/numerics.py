"""How far two sets of outputs are apart, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_memopt.errors import InputError
from onnx_memopt.limits import SMALL_ELEMENTS
from onnx_memopt.validate.job import RawTensor

Array = NDArray[Any]

NOISE_FACTOR = 4
"""The allowed error, as a multiple of the original's own rounding noise. On MiniLM, a VAE and
PP-OCR, that noise came to 0.9 to 1.5 times the original's error against float64."""
MOST_NOISE = 0.05
"""The largest error that noise can explain, as a share of a value's scale."""

_RTOL_BY_TYPE = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
_BAND_OCTAVES = 4
"""A value 16 times the others is an outlier. The largest of 10^9 normal draws is not."""
_BULK_SHARE = 0.9
_LEAST_BAND_VALUES = 16
"""Fewer values may all be small by chance, so they do not make a scale below 1."""
_OCTAVES = np.finfo(np.float64).maxexp


@dataclass(frozen=True)
class Tolerance:
    """The allowed error: `atol` plus `rtol` times the scale of a value's band."""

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
class Band:
    """The values of one output that are of like magnitude, and the largest error among them."""

    scale: float
    """Their largest magnitude."""
    error: float
    type_rtol: float
    """What rounding in their type explains, as a share of the scale; 0 for labels."""

    @property
    def relative(self) -> float:
        return self.error / (self.scale or 1)

    def allowed(self, tolerance: Tolerance, noise: Sequence[Band] = ()) -> float:
        """The largest error that passes. `noise` is how the original differs from itself."""
        if not self.type_rtol:
            return tolerance.atol or 0
        if not tolerance.is_automatic:
            return (tolerance.atol or 0) + (tolerance.rtol or 0) * self.scale
        return max(self.type_rtol * self.scale, self.excused_by(noise))

    def passes(self, tolerance: Tolerance, noise: Sequence[Band]) -> bool:
        return self.error <= self.allowed(tolerance) or self.error <= self.allowed(tolerance, noise)

    def excused_by(self, noise: Sequence[Band]) -> float:
        """The largest error that `noise` explains. That of larger values counts in proportion."""
        moved = (b.error * (self.scale / b.scale if b.scale > self.scale else 1) for b in noise)
        # An output that is only the residue of a cancellation is all noise, and tiny.
        ceiling = max(MOST_NOISE * self.scale, self.type_rtol)
        return min(NOISE_FACTOR * max(moved, default=0), ceiling)


@dataclass(frozen=True)
class Difference:
    """How one output differs from its reference."""

    bands: tuple[Band, ...] = ()
    """Those of one tensor go from the smallest values to the largest."""
    changed_labels: int = 0
    """How many integers, booleans or strings differ."""
    unlike: str = ""
    """A difference that no tolerance excuses."""
    has_finite_values: bool = True

    @property
    def relative(self) -> float:
        if self.unlike:
            return math.inf
        return max((band.relative for band in self.bands), default=0.0)

    def passes(self, tolerance: Tolerance, noise: Sequence[Band] = ()) -> bool:
        return not self.unlike and all(band.passes(tolerance, noise) for band in self.bands)

    def worst_band(self, tolerance: Tolerance, noise: Sequence[Band]) -> Band:
        """The one with the largest relative error, of those that fail if any does."""
        failing = [band for band in self.bands if not band.passes(tolerance, noise)]
        return max(failing or self.bands, key=lambda band: band.relative, default=Band(0, 0, 0))


@dataclass(frozen=True)
class Comparison:
    """The worst output on one feed. Errors are shares of the scale of their band."""

    sizes: str
    output: str
    error: float
    tolerance: float
    tied_labels: int = 0
    """How many labels, indices or booleans differ where the original's scores are tied."""


def differences(wanted: Mapping[str, Any], got: Mapping[str, Any]) -> dict[str, Difference]:
    """The difference of each output; for a sequence or a map, that of all its parts."""
    found = {}
    for name, reference in wanted.items():
        parts = (
            [*_compare(reference, got[name])] if name in got else [Difference(unlike="is missing")]
        )
        found[name] = Difference(
            tuple(band for part in parts for band in part.bands),
            sum(part.changed_labels for part in parts),
            next((part.unlike for part in parts if part.unlike), ""),
            not parts or any(part.has_finite_values for part in parts),
        )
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


def _compare_arrays(wanted: Array, got: Array) -> Difference:
    if wanted.dtype != got.dtype:
        return Difference(unlike=f"has type {got.dtype}, not {wanted.dtype}")
    if wanted.shape != got.shape:
        return Difference(unlike=f"has shape {list(got.shape)}, not {list(wanted.shape)}")
    if wanted.dtype.kind == "c" or "float" in wanted.dtype.name:
        return _compare_floats(wanted.reshape(-1), got.reshape(-1))
    is_changed = wanted != got
    if not (changed := int(np.count_nonzero(is_changed))):
        return Difference()
    if wanted.dtype.kind in "OUS":
        return Difference((Band(1, math.inf, 0),), changed)
    a, b = (side[is_changed].astype(np.float64) for side in (wanted, got))
    step = max(1.0, float(np.abs(a - b).max()))  # Floats cannot tell all large integers apart.
    return Difference((Band(max(-float(wanted.min()), float(wanted.max())), step, 0),), changed)


def _compare_floats(wanted: Array, got: Array) -> Difference:
    """Gather the largest value and error in each octave, where all below 2 count as the first."""
    wide = wanted.dtype if wanted.dtype.itemsize >= 4 else np.dtype(np.float32)
    counts = np.zeros(_OCTAVES, np.int64)
    tops, errors = np.zeros((2, _OCTAVES), np.finfo(wide).dtype)
    zero_count = 0
    for start in range(0, wanted.size, SMALL_ELEMENTS):
        a, b = (np.asarray(side[start : start + SMALL_ELEMENTS], wide) for side in (wanted, got))
        finite = np.isfinite(a)
        if not (finite.all() and np.isfinite(b).all()):
            same = np.array_equal(a[~finite], b[~finite], equal_nan=True)
            if not same or not np.isfinite(b[finite]).all():
                return Difference(unlike="has NaN or infinity in other places")
            a, b = a[finite], b[finite]
        magnitudes = np.abs(a)
        octaves = np.maximum(np.frexp(magnitudes)[1] - 1, 0).astype(np.intp)
        counts += np.bincount(octaves, minlength=_OCTAVES)
        zero_count += a.size - int(np.count_nonzero(magnitudes))
        np.maximum.at(tops, octaves, magnitudes)
        with np.errstate(over="ignore"):
            np.maximum.at(errors, octaves, np.abs(a - b))
    type_rtol = _RTOL_BY_TYPE.get(wanted.real.dtype.name, 0.0)
    bands, held = [], np.flatnonzero(counts)
    counts[0] -= zero_count
    for band in _bands(counts, held):
        scale = float(tops[band].max())
        if counts[band].sum() < min(_LEAST_BAND_VALUES, counts.sum()) or not scale:
            scale = max(scale, min(1.0, float(tops.max())))
        bands.append(Band(scale, float(errors[band].max()), type_rtol))
    return Difference(tuple(bands), has_finite_values=bool(bands) or not wanted.size)


def _bands(counts: Array, octaves: Array) -> Iterator[Array]:
    """Split the `octaves` that hold values into bands, from the lowest up.

    A band ends at a gap, which sets masks and sentinels apart however many they are, or else far
    above the bulk of its values, which sets a few large ones apart however they are spread.
    """
    while octaves.size:
        run = np.split(octaves, np.flatnonzero(np.diff(octaves) > _BAND_OCTAVES) + 1)[0]
        below = counts[run].cumsum()
        bulk = run[np.searchsorted(below, _BULK_SHARE * below[-1])]
        band = run[run < bulk + _BAND_OCTAVES]
        yield band
        octaves = octaves[band.size :]
