"""Valid inputs at given sizes: real ones cut or repeated to fit, and generated ones."""

from __future__ import annotations

import contextlib
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_memopt.analysis.interface import (
    Shape,
    dynamic_axes,
    holds_lengths,
    is_picture,
    is_tensor,
    likely_dims,
    required_inputs,
)
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.analysis.sizes import length_of_rows
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.limits import LEAST_DATA_ELEMENTS
from onnx_memopt.ops.input_uses import index_limit, indexed_axes
from onnx_memopt.validate.feed_files import Feed

Array = NDArray[Any]

_WORDS = ("the", "a", "model", "memory", "", "größe", "two words")


def make_feed(model: ir.Model, sizes: Sizes, given: Feed) -> Feed:
    """A feed of `sizes`, which holds the `given` inputs where there are any."""
    feed = resize_feed(model, given, sizes.shapes)
    limits = _index_limits(model, sizes)
    for value in required_inputs(model):
        name = value.name or ""
        if name in sizes.values and value.dtype is not None:
            feed[name] = np.array(sizes.values[name], value.dtype.numpy()).reshape(
                sizes.shapes[name]
            )
        elif name not in feed:
            feed[name] = _generate(value, sizes.shapes.get(name), limits.get(name))
    return feed


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: array.shape for name, array in feed.items() if isinstance(array, np.ndarray)}


def resize_feed(model: ir.Model, feed: Feed, shapes: Mapping[str, Shape]) -> Feed:
    """`feed` at other shapes, with indices in range and the longest row still full."""
    resized = dict(feed)
    for name, array in feed.items():
        if name in shapes and array.shape != shapes[name]:
            resized[name] = _fit(array, shapes[name])
    axes = dynamic_axes(model)
    earlier = {name: array.shape for name, array in feed.items() if name in shapes}
    for value in filter(holds_lengths, model.graph.inputs):
        if (name := value.name or "") not in earlier:
            continue
        was, full = length_of_rows(axes, earlier, name), length_of_rows(axes, shapes, name)
        if was and full and was != full:
            lengths = resized[name]
            resized[name] = np.where(lengths >= min(was, full), full, lengths).astype(lengths.dtype)
    if any(shape != shapes[name] for name, shape in earlier.items()):
        for name, limit in _index_limits(model, Sizes(shapes)).items():
            if name in earlier:
                resized[name] = _within(resized[name], limit, _is_sorted(feed[name]))
    return resized


def _index_limits(model: ir.Model, sizes: Sizes) -> dict[str, int]:
    """For each integer input that indexes computed tensors, their least length at `sizes`."""
    integers = [v for v in required_inputs(model) if v.dtype and v.dtype.is_integer()]
    tables = {v.name or "": axes for v in filter(is_tensor, integers) if (axes := indexed_axes(v))}
    limits = {}
    with contextlib.suppress(Exception):  # These sizes are guesses, which the model may refuse.
        shapes = infer_shapes(model, sizes) if tables else None
        for name, axes in tables.items():
            lengths = [s[axis] for table, axis in axes if shapes and (s := shapes.concrete(table))]
            if min(lengths, default=0):
                limits[name] = min(lengths)
    return limits


def _is_sorted(indices: Array) -> bool:
    return indices.ndim == 1 and bool((indices[:-1] <= indices[1:]).all())


def _within(indices: Array, limit: int, is_sorted: bool) -> Array:
    """`indices` wrapped into range. Negative ones may mean padding, and segment ids are sorted."""
    wide = indices.astype(np.int64)
    wrapped = np.where((-limit <= wide) & (wide < limit), wide, wide % limit).astype(indices.dtype)
    return np.sort(wrapped) if is_sorted else wrapped


def other_feed(model: ir.Model, feed: Feed, shapes: Mapping[str, Shape]) -> Feed:
    """`feed` resized for a comparison. Zeros or copies along a grown axis would hide a mix-up."""
    resized = resize_feed(model, feed, shapes)
    for value in model.graph.inputs:
        name = value.name or ""
        if name not in shapes or value.dtype is None:
            continue
        old, new = feed[name], resized[name]
        if not any(was <= 1 and was < now for was, now in zip(old.shape, new.shape, strict=True)):
            continue
        if not old.size or (value.dtype.is_integer() and index_limit(value)):
            resized[name] = _sample(value, value.dtype, new.shape)
        elif _is_signal(name, new):
            gains = np.random.default_rng(0).uniform(0.5, 1, new.shape)
            resized[name] = (new * gains).astype(new.dtype)
    return resized


def amplified(feed: Feed, peak: float) -> Feed | None:
    """`feed` with each signal scaled up to `peak`, or None if it has none below that."""
    louder = {}
    for name, array in feed.items():
        if _is_signal(name, array) and 0 < (largest := float(np.abs(array).max())) < peak:
            louder[name] = (array.astype(np.float64) * (peak / largest)).astype(array.dtype)
    return feed | louder if louder else None


def normalised_pictures(model: ir.Model, feed: Feed) -> Feed:
    """Noise around 0 for each float picture of `feed`, as a model gets it after normalising."""
    rng = np.random.default_rng(0)
    inputs = {value.name: value for value in model.graph.inputs}
    return {
        name: rng.standard_normal(array.shape, np.float32).astype(array.dtype)
        for name, array in feed.items()
        if _is_signal(name, array) and is_picture(inputs[name], array.shape)
    }


def _is_signal(name: str, content: Any) -> bool:
    """Whether an input holds measured floats, and not settings or a mask."""
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f" or "mask" in name.lower():
        return False
    return content.size > 0 and not _holds_settings(content.shape)


def _holds_settings(shape: Shape) -> bool:
    """Whether an input is a few numbers such as scales, which must be positive."""
    return len(shape) <= 1 and math.prod(shape) < LEAST_DATA_ELEMENTS


def _fit(array: Array, shape: Shape) -> Array:
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _generate(value: ir.Value, shape: Shape | None, limit: int | None) -> Any:
    kind = value.type
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    is_sequence = isinstance(kind, ir.SequenceType)
    if isinstance(kind, ir.SequenceType):
        kind = kind.elem_type
    if not isinstance(kind, ir.TensorType):
        raise InputError(
            f"no sample can be generated for input {value.name!r}; pass one to `optimize` as "
            "`inputs`, or give --no-verify --no-measure"
        )
    if shape is None or not is_tensor(value):
        shape = tuple(dim if isinstance(dim, int) else 8 for dim in likely_dims(value))
    array = _sample(value, kind.dtype, shape, limit)
    return [array, array[::-1].copy() if shape else array] if is_sequence else array


def _sample(value: ir.Value, dtype: ir.DataType, shape: Shape, limit: int | None = None) -> Array:
    name = (value.name or "").lower()
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    made: Any
    if dtype == ir.DataType.STRING:
        made = rng.choice(_WORDS, shape)
    elif "mask" in name and len(shape) >= 2:
        lengths = np.random.default_rng(0).integers((shape[-1] + 1) // 2, shape[-1] + 1, shape[0])
        lengths[:1] = shape[-1]
        is_real = np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        made = np.broadcast_to(
            ~is_real if "padding" in name and dtype == ir.DataType.BOOL else is_real, shape
        )
    elif dtype == ir.DataType.BOOL:
        made = rng.random(shape) < 0.75 if math.prod(shape) > 1 else np.ones(shape)
    elif dtype.is_integer():
        made = _sample_integers(value, dtype, shape, limit, rng)
    elif _holds_settings(shape):
        made = rng.uniform(0.5, 1, shape)
    elif is_picture(value, shape):
        made = rng.random(shape, np.float32)
    else:
        made = rng.standard_normal(shape, np.float32)
    return np.asarray(made).astype(dtype.numpy(), order="C", copy=False)


def _sample_integers(
    value: ir.Value, dtype: ir.DataType, shape: Shape, limit: int | None, rng: np.random.Generator
) -> Any:
    name = (value.name or "").lower()
    limit = min(filter(None, (limit, index_limit(value))), default=None)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or shape[-1] or 1), shape).copy()
    if limit:
        indices = rng.integers(0, min(limit, int(dtype.max) + 1), shape)
        return np.sort(indices) if len(shape) == 1 and re.search("segment|batch", name) else indices
    if re.fullmatch(r"sr|sampl\w*_rate", name):
        return np.full(shape, 16_000)
    if _holds_settings(shape):
        return np.ones(shape)
    if dtype.bitwidth <= 8:
        return rng.integers(int(dtype.min), int(dtype.max) + 1, shape, np.int16)
    return rng.integers(0, 2, shape)
