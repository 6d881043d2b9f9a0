"""The sizes to optimise for: those that the user gave, and realistic ones for the rest."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.interface import (
    Axis,
    Role,
    Shape,
    axis_sizes,
    declared_dims,
    dynamic_axes,
    has_cache,
    holds_lengths,
    is_tensor,
    likely_dims,
    position_limit,
    reads_cache_if,
    required_inputs,
    with_sizes,
)
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.limits import MAX_TENSOR_ELEMENTS, SMALL_ELEMENTS
from onnx_memopt.ops.input_uses import is_trip_count

SizeChanges = Mapping[str, int | Sequence[int]]
"""Sizes by the names of dimensions, and shapes by the names of inputs."""

_TYPICAL = {
    Role.BATCH: 16,
    Role.SEQUENCE: 512,
    Role.PAST: 16,
    Role.SAMPLES: 160_000,  # ten seconds of speech
    Role.PIXELS: 448,  # a multiple of the usual patches and strides: 14, 16, 32, 64
    Role.CHANNELS: 3,
    Role.ROWS: 4096,
}
_LATENT_PIXELS = 64
_PROMPT_TOKENS, _PROMPT_TOKENS_OF_A_HUGE_MODEL = 1024, 256
_CALL_TOKENS = _TYPICAL[Role.BATCH] * _TYPICAL[Role.SEQUENCE]
_LARGE_ROW_ELEMENTS = 150_000
_SMALL_ROW_ELEMENTS = 64
_LARGE_MODEL_BYTES, _HUGE_MODEL_BYTES = 2**29, 2**31
_HUGE_VOCABULARY = 2**18


def resolve_sizes(
    model: ir.Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    feed: Mapping[str, Any] | None = None,
    stated: Mapping[str, int] | None = None,
) -> Sizes:
    """A shape for every required input, from `shapes`, `dims`, `feed` and defaults, in that order.

    The empty name in `shapes` stands for a model's only input. Sizes that the model's files have
    `stated`, by label, take the place of defaults.
    """
    axes = dynamic_axes(model)
    given = dict(_checked_shape(model, name, shape) for name, shape in (shapes or {}).items())
    by_label = _checked_dims(axes, dims or {})
    for axis, size in axis_sizes(axes, given).items():
        if by_label.setdefault(axis.label, size) != size and axis.label in (dims or {}):
            raise InputError(
                f"dimension {axis.label!r} is given as {by_label[axis.label]}, but the shape "
                f"of {axis.input_name!r} makes it {size}"
            )

    arrays = {name: array for name, array in (feed or {}).items() if isinstance(array, np.ndarray)}
    fed = {name: array.shape for name, array in arrays.items() if name not in given}
    changed = {a: by_label[a.label] for a in axis_sizes(axes, fed) if a.label in by_label}
    resolved = with_sizes(fed, changed) | given
    _fill_defaults(model, axes, resolved, by_label, stated or {})

    ordered = {
        v.name: resolved[v.name] for v in model.graph.inputs if v.name in resolved and v.name
    }
    for name, shape in ordered.items():
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise InputError(
                f"input {name!r} of shape {format_shape(shape)} is beyond the limit of "
                f"{MAX_TENSOR_ELEMENTS:,} elements"
            )
    return Sizes(ordered, _steering_values(model, axes, ordered, arrays))


def most_tokens(model: ir.Model) -> int:
    """The longest text that is worked on unasked: it fits the model, and runs in seconds."""
    axes, most = dynamic_axes(model), min(_CALL_TOKENS, position_limit(model) or _CALL_TOKENS)
    if has_cache(axes):
        # The weights set a prompt's time, and the logits its memory.
        lengths = [n for value in model.graph.outputs for n in declared_dims(value) or ()]
        words = max([1, *(n for n in lengths if isinstance(n, int))])
        factor = min(_HUGE_MODEL_BYTES // (_weight_bytes(model) + 1), _HUGE_VOCABULARY // words)
        return min(most, _prompt_tokens(model) << max(0, factor.bit_length() - 1))
    return max(1, most - _TYPICAL[Role.PAST] * any(axis.role is Role.PAST for axis in axes))


def step_dims(model: ir.Model, sizes: Sizes) -> dict[str, int]:
    """For a model with a cache: the sizes of one token, with all the others in its past."""
    length = axis_sizes(dynamic_axes(model), sizes.shapes)
    axes = list(length)
    context = {a: length[a] for a in axes if a.role is Role.SEQUENCE and a.is_context}
    tokens = [a for a in axes if a.role is Role.SEQUENCE and a not in context]
    if not has_cache(axes) or not tokens or (count := length[tokens[0]]) <= 1:
        return {}
    return {
        **{axis.label: 1 for axis in tokens},
        **{axis.label: length[axis] + count - 1 for axis in axes if axis.is_cache},
        # Until the first step, a cache of the encoder's keys may be a stand-in of any length.
        **{axis.label: max(context.values()) for axis in context},
    }


def with_dims(
    model: ir.Model, sizes: Sizes, changes: SizeChanges, feed: Mapping[str, Any]
) -> Sizes:
    """`sizes` with some dimensions or shapes changed. A total follows the past and the sequence."""
    old = axis_sizes(dynamic_axes(model), sizes.shapes)
    only_inputs = {value.name for value in model.graph.inputs} - {axis.label for axis in old}
    given = dict(
        _checked_shape(model, name, size if isinstance(size, Iterable) else [size])
        for name, size in changes.items()
        if isinstance(size, Iterable) or name in only_inputs
    )
    named = {k: n for k, n in changes.items() if not (isinstance(n, Iterable) or k in only_inputs)}
    stated = axis_sizes(old, given)
    dims = {axis.label: size for axis, size in stated.items()} | _checked_dims(list(old), named)
    alike = {(axis.role, old[axis]): size for axis, size in stated.items()}
    new = {axis: alike[axis.role, size] for axis, size in old.items() if (axis.role, size) in alike}
    new |= {axis: dims[axis.label] for axis in old if axis.label in dims}
    growth = {axis.role: new[axis] - old[axis] for axis in new if not axis.is_context}
    added = growth.get(Role.PAST, 0) + growth.get(Role.SEQUENCE, 0)
    totals = {axis: max(size + added, 0) for axis, size in old.items() if axis.role is Role.TOTAL}
    return resolve_sizes(model, with_sizes(sizes.shapes, totals | new) | given, feed=feed)


def format_shape(dims: Iterable[int | str | None] | None) -> str:
    """A shape as `--shape` takes it, with names for dynamic axes."""
    if dims is None:
        return "any shape"
    return "x".join("?" if dim is None else str(dim) for dim in dims) or "scalar"


def describe_inputs(model: ir.Model) -> str:
    """The required inputs on one line, for messages that list what is valid."""
    described = [
        f"{value.name!r} ({value.dtype.name.lower()}, {format_shape(declared_dims(value))})"
        if is_tensor(value) and value.dtype is not None
        else repr(value.name)
        for value in required_inputs(model)
    ]
    return listed(described)


def find_input(model: ir.Model, name: str) -> ir.Value:
    """The input of that name; the empty name finds a model's only input."""
    required = required_inputs(model)
    if not name and len(required) == 1:
        return required[0]
    for value in model.graph.inputs:
        if value.name == name:
            return value
    problem = f"the model has no input {name!r}" if name else "say which input is meant"
    raise InputError(f"{problem}; its inputs are: {describe_inputs(model)}")


def check_shape(value: ir.Value, shape: Shape) -> None:
    """Refuse a shape that contradicts the declared one, as the runtime would."""
    declared = declared_dims(value)
    if not declared:  # The runtime reads an empty shape as any shape.
        return
    wanted = f"input {value.name!r} takes {format_shape(declared)}, not {format_shape(shape)}"
    if len(declared) != len(shape):
        raise InputError(f"{wanted}: its rank is {len(declared)}")
    for index, (fixed, size) in enumerate(zip(declared, shape, strict=True)):
        if isinstance(fixed, int) and fixed != size:
            raise InputError(f"{wanted}: axis {index} is fixed at {fixed}")


def length_of_rows(axes: list[Axis], shapes: Mapping[str, Shape], name: str) -> int | None:
    """The padded length that the input `name`, which holds lengths, refers to."""
    sizes = axis_sizes(axes, shapes)
    timed = [axis for axis in sizes if axis.role in (Role.SEQUENCE, Role.SAMPLES, Role.PIXELS)]
    if timed:
        stem = re.sub(r"_?len(s|gths?)?$", "", name.lower())
        return sizes[next((a for a in timed if a.input_name.lower().startswith(stem)), timed[0])]
    others = [shape for other, shape in shapes.items() if other != name and len(shape) > 1]
    rows = shapes[name][:1]
    return next((shape[0] if shape[:1] != rows else shape[1] for shape in others), None)


def listed(items: Sequence[str], most: int = 12) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and int(size) >= 0


def _checked_shape(model: ir.Model, name: str, shape: Sequence[int]) -> tuple[str, Shape]:
    value = find_input(model, name)
    if not isinstance(shape, Iterable) or not all(map(_is_size, shape)):
        raise InputError(f"the shape of {value.name!r} must be whole numbers, not {shape!r}")
    sizes = tuple(map(int, shape))
    check_shape(value, sizes)
    return value.name or "", sizes


def _checked_dims(axes: list[Axis], dims: Mapping[str, int]) -> dict[str, int]:
    labels = list(dict.fromkeys(axis.label for axis in axes))
    for label, size in dims.items():
        if label not in labels:
            raise InputError(
                f"the model has no dynamic dimension {label!r}; "
                f"its dynamic dimensions are: {listed([repr(known) for known in labels])}"
            )
        if not _is_size(size):
            raise InputError(f"the size of {label!r} must be a whole number, not {size!r}")
    return {label: int(size) for label, size in dims.items()}


def _fill_defaults(
    model: ir.Model,
    axes: list[Axis],
    resolved: dict[str, Shape],
    by_label: dict[str, int],
    stated: Mapping[str, int],
) -> None:
    """Give a shape to each input that has none, in step with those that have."""
    for axis, size in axis_sizes(axes, resolved).items():
        by_label.setdefault(axis.label, size)
    own_first = sorted(axes, key=lambda axis: axis.is_context)
    by_role = {a.role: by_label[a.label] for a in reversed(own_first) if a.label in by_label}
    own = [axis for axis in axes if axis.label in stated and not axis.is_context]
    by_role = {axis.role: stated[axis.label] for axis in own} | by_role
    missing = {
        value.name or "": likely_dims(value)
        for value in required_inputs(model)
        if is_tensor(value) and value.name not in resolved
    }
    open_axes = [axis for axis in axes if axis.input_name in missing]
    typical = _typical_sizes(model, axes, by_role, stated) if open_axes else {}
    by_label = {**stated, **by_label}
    for axis in open_axes:
        missing[axis.input_name][axis.index] = by_label.setdefault(axis.label, typical[axis.role])
    for name, dims in missing.items():
        resolved[name] = tuple(dim for dim in dims if isinstance(dim, int))


def _typical_sizes(
    model: ir.Model, axes: list[Axis], given: dict[Role, int], stated: Mapping[str, int]
) -> dict[Role, int]:
    """A size for each role that is realistic beside the given ones and fits the model's tables."""
    sizes = dict(_TYPICAL)
    roles = {axis.role for axis in axes}
    inputs = {v.name: likely_dims(v) for v in required_inputs(model) if is_tensor(v)}
    images = [inputs[axis.input_name] for axis in axes if axis.role is Role.PIXELS]
    if any(len(dims) > 4 or not {1, 3} & {dims[1 % len(dims)], dims[-1]} for dims in images):
        is_latent = Role.CHANNELS not in roles or any(len(dims) > 4 for dims in images)
        sizes[Role.PIXELS] = _LATENT_PIXELS if is_latent else sizes[Role.PIXELS]
        if is_latent and stated:  # A diffusion step takes a picture with and without its prompt.
            given = {Role.BATCH: 2, **given}

    if has_cache(axes):  # One prompt, of a length that takes the original a few seconds.
        sizes |= {Role.SEQUENCE: _prompt_tokens(model), Role.PAST: 0}
        given = {Role.BATCH: 1, **given}

    room = position_limit(model) or math.inf
    past = given.get(Role.PAST, sizes[Role.PAST]) if Role.PAST in roles else 0
    sizes[Role.SEQUENCE] = int(max(1, min(sizes[Role.SEQUENCE], room - past)))
    if Role.SEQUENCE not in roles:  # One token a call: the cache holds the whole sequence.
        sizes[Role.PAST], sizes[Role.SEQUENCE] = int(min(sizes[Role.SEQUENCE], room - 1)), 1
    sizes |= given
    past = sizes[Role.PAST] if Role.PAST in roles else 0
    sizes.setdefault(Role.TOTAL, past + sizes[Role.SEQUENCE])

    if Role.BATCH not in given:
        rows = {n: math.prod(d for d in dims if isinstance(d, int)) for n, dims in inputs.items()}
        for axis in axes:
            if axis.role is not Role.BATCH:
                rows[axis.input_name] *= stated.get(axis.label, sizes[axis.role])
        longest = max((stated.get(a.label, 1) for a in axes if a.role is Role.SEQUENCE), default=1)
        batch = _typical_batch(model, sum(rows.values()), roles)
        sizes[Role.BATCH] = max(1, min(batch, _CALL_TOKENS // longest))
    return sizes


def _prompt_tokens(model: ir.Model) -> int:
    is_huge = _weight_bytes(model) > _HUGE_MODEL_BYTES
    return _PROMPT_TOKENS_OF_A_HUGE_MODEL if is_huge else _PROMPT_TOKENS


def _weight_bytes(model: ir.Model) -> int:
    weights = [value.const_value for value in model.graph.initializers.values()]
    return sum(tensor.nbytes for tensor in weights if tensor is not None)


def _typical_batch(model: ir.Model, row_elements: int, roles: set[Role]) -> int:
    if _weight_bytes(model) > _LARGE_MODEL_BYTES:
        return 2
    if row_elements > _LARGE_ROW_ELEMENTS:
        return 8 if roles == {Role.BATCH} else 4
    is_table = roles == {Role.BATCH} and row_elements <= _SMALL_ROW_ELEMENTS
    return _TYPICAL[Role.ROWS if is_table else Role.BATCH]


def _steering_values(
    model: ir.Model, axes: list[Axis], shapes: Mapping[str, Shape], arrays: Mapping[str, Any]
) -> dict[str, Shape]:
    """The contents of inputs that hold one whole number, or one for each row."""
    values: dict[str, Shape] = {}
    is_as_given = all(array.shape == shapes.get(name) for name, array in arrays.items())
    has_past = any(size for axis, size in axis_sizes(axes, shapes).items() if axis.is_cache)
    for value in model.graph.inputs:
        name = value.name or ""
        if name in shapes and (cached := reads_cache_if(value, axes)) is not None:
            is_on = arrays[name].all() if name in arrays and is_as_given else cached == has_past
            values[name] = (int(is_on),) * math.prod(shapes[name])
        if name not in shapes or value.dtype is None or not value.dtype.is_integer():
            continue
        shape, count = shapes[name], math.prod(shapes[name])
        if count > SMALL_ELEMENTS or count != math.prod(shape[:1]):
            continue
        if name in arrays and is_as_given:
            values[name] = tuple(map(int, arrays[name].ravel()))
        elif holds_lengths(value) and (full := length_of_rows(axes, shapes, name)):
            lengths = np.random.default_rng(0).integers((full + 3) // 4, full + 1, count)
            lengths[:1] = full
            values[name] = tuple(map(int, lengths))
        elif name in arrays:
            values[name] = tuple(map(int, np.resize(arrays[name], count)))
        elif count == 1 and is_trip_count(value):
            values[name] = (8,)
    return values
