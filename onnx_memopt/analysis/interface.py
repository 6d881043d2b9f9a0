"""What a model's inputs are for, as far as their names, types and first readers tell.

All of this is guesswork that steers default sizes and sample inputs. No rewrite relies on it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum

import onnx_ir as ir

from onnx_memopt.limits import LEAST_DATA_ELEMENTS
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.families.attention import CACHE_INPUTS
from onnx_memopt.ops.input_uses import (
    branches_chosen_by,
    demanded_length,
    extended_axis,
    index_limit,
    position_rows,
)
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait

Shape = tuple[int, ...]


class Role(Enum):
    """What a dynamic axis counts. Each value matches the usual names, and the first counts."""

    TOTAL = r"total|past.*\+|\+.*past"
    PAST = r"past|cache"
    BATCH = r"batch|^(n|b|bs|bsz)$"
    CHANNELS = r"channel|^c$"
    PIXELS = r"height|width|^(h|w)$"
    SAMPLES = r"sample|audio|wave"
    SEQUENCE = r"seq|len|token|time|frame|step|phoneme|^(t|l|s)$"
    ROWS = r"rows"


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of a graph input."""

    input_name: str
    index: int
    dim_name: str | None
    role: Role
    is_cache: bool = False
    """An output extends the input along this axis."""

    @property
    def is_context(self) -> bool:
        """Whether it counts what an encoder has read, which a decoder's steps leave as it is."""
        return re.search("encoder|cross", f"{self.input_name} {self.dim_name}".lower()) is not None

    @property
    def label(self) -> str:
        """Equal for axes that are meant to be equally long. A name like `?` means nothing."""
        if self.dim_name and re.search(r"\w", self.dim_name):
            return self.dim_name
        return f"{self.input_name}[{self.index}]"


def required_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must feed: those without a default."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def declared_dims(value: ir.Value) -> list[int | str | None] | None:
    """Each axis as its fixed size, its name or None. Some exporters write -1 for unknown."""
    if value.shape is None:
        return None
    return [
        (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape
    ]


def likely_dims(value: ir.Value) -> list[int | str | None]:
    """The declared axes, completed by what the weights of the first readers demand."""
    dims = declared_dims(value)
    for node, index in value.uses():
        if index in CACHE_INPUTS.get(operator_name(node), ()) and (size := _head_size(node)):
            rank, axis = 4, -1
        elif index == 0 and (demand := demanded_length(node)):
            rank, axis, size = demand
        else:
            continue
        dims = [None] * rank if dims is None else dims
        if -len(dims) <= axis < len(dims) and not isinstance(dims[axis], int):
            dims[axis] = size
    return [None, None] if dims is None else dims


def _head_size(attention: ir.Node) -> int | None:
    *_, width = None, *likely_dims(attention.outputs[0])
    heads = attention.attributes.get_int("num_heads", 0)
    return width // heads if isinstance(width, int) and heads else None


def reads_cache_if(switch: ir.Value, axes: list[Axis]) -> bool | None:
    """For the input by which a merged decoder picks its branch: which value uses the cache."""
    if switch.graph is None:
        return None
    caches = {axis.input_name for axis in axes if axis.is_cache}
    readers = {n.graph for v in switch.graph.inputs if v.name in caches for n in v.consumers()}
    for then, other in branches_chosen_by(switch):
        if (then in readers) != (other in readers):
            return then in readers
    return None


def dynamic_axes(model: ir.Model) -> list[Axis]:
    """Every axis of a required input that the caller may choose, in the inputs' order."""
    axes = []
    for value in filter(is_tensor, required_inputs(model)):
        dims = likely_dims(value)
        extended = extended_axis(value, len(dims))
        for index, dim in enumerate(dims):
            if not isinstance(dim, int):
                role = _role(value, dims, index)
                axes.append(Axis(value.name or "", index, dim, role, index == extended))
    # What is as long as another kind of input is joined to something, but is no cache.
    others = {axis.label for axis in axes if not axis.is_cache and axis.role is not Role.PAST}
    axes = [replace(axis, is_cache=False) if axis.label in others else axis for axis in axes]
    return [_beside_cache(axis, axes) for axis in axes] if has_cache(axes) else axes


def axis_sizes(axes: Iterable[Axis], shapes: Mapping[str, Shape]) -> dict[Axis, int]:
    """The size of each of these axes that has one in `shapes`."""
    known = (axis for axis in axes if axis.index < len(shapes.get(axis.input_name, ())))
    return {axis: shapes[axis.input_name][axis.index] for axis in known}


def with_sizes(shapes: Mapping[str, Shape], sizes: Mapping[Axis, int]) -> dict[str, Shape]:
    """`shapes` with these axes changed."""
    changed = {name: list(shape) for name, shape in shapes.items()}
    for axis, size in sizes.items():
        changed[axis.input_name][axis.index] = size
    return {name: tuple(shape) for name, shape in changed.items()}


def find_token_axes(model: ir.Model) -> list[Axis]:
    """The axes that count a text's tokens: those of ids, or of their embeddings."""
    names = {
        value.name
        for value in required_inputs(model)
        if "embeds" in (name := (value.name or "").lower())
        or (value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and "mask" not in name)
    }
    return [a for a in dynamic_axes(model) if a.role is Role.SEQUENCE and a.input_name in names]


def cache_outputs(model: ir.Model) -> set[str]:
    """The outputs that a later call takes as its cache, by their names or their makers."""
    caches = {axis.input_name for axis in dynamic_axes(model) if axis.is_cache}
    readers = {n for value in model.graph.inputs if value.name in caches for n in value.consumers()}
    readers |= {after for node in readers for after in node.successors()}
    return {
        value.name or ""
        for value in model.graph.outputs
        if value.producer() in readers or re.search("present|past|cache", value.name or "")
    }


def has_cache(axes: list[Axis]) -> bool:
    return any(axis.is_cache for axis in axes)


def _beside_cache(axis: Axis, axes: list[Axis]) -> Axis:
    """The axis with its role in a model that has a cache: a cache is past, a mask is total."""
    if axis.is_cache:
        return replace(axis, role=Role.PAST)
    is_mask = "mask" in axis.input_name.lower() and not axis.is_context
    is_last = not any(a.input_name == axis.input_name and a.index > axis.index for a in axes)
    if not (is_mask and is_last and axis.role in (Role.SEQUENCE, Role.PAST)):
        return axis
    is_misnamed = any(other.label == axis.label and other != axis for other in axes)
    return replace(axis, role=Role.TOTAL, dim_name=None if is_misnamed else axis.dim_name)


def _role(value: ir.Value, dims: list[int | str | None], index: int) -> Role:
    name = str(dims[index] or "").lower()
    named = next((role for role in Role if re.search(role.value, name)), None)
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    is_waveform = is_float and index == len(dims) - 1 and index > 0 and dims[1:-1] in ([], [1])
    is_waveform &= "mask" not in (value.name or "").lower()
    if named is Role.SEQUENCE and is_waveform:
        return Role.SAMPLES
    if named is not None:
        return named
    if index == 0:
        return Role.BATCH
    if len(dims) >= 4:
        return Role.CHANNELS if index == 1 and not isinstance(dims[-1], int) else Role.PIXELS
    return Role.SAMPLES if is_waveform else Role.SEQUENCE


def is_picture(value: ir.Value, shape: tuple[int, ...]) -> bool:
    """Whether a float input holds pixels from 0 to 1, in grey or colour, channels first or last."""
    name = (value.name or "").lower()
    if re.search("pixel_values|latent|past|cache|key", name):  # The first come normalised.
        return False
    if len(shape) == 3:
        return 3 in (shape[0], shape[-1]) and re.search("image|img", name) is not None
    return len(shape) in (4, 5) and not {1, 3}.isdisjoint((shape[1], shape[-3], shape[-1]))


def position_limit(model: ir.Model) -> int | None:
    """The longest sequence that the model's tables of positions have room for."""
    limits = [
        index_limit(value) for value in model.graph.inputs if "position" in (value.name or "")
    ]
    limits += map(position_rows, model.graph.all_nodes())
    return min((rows for rows in limits if rows and rows >= LEAST_DATA_ELEMENTS), default=None)


def holds_lengths(value: ir.Value) -> bool:
    """Whether an input gives the used length of each row of another."""
    if value.dtype is None or not value.dtype.is_integer():
        return False
    recurrent = any(has_trait(node, Trait.RECURRENT) and i == 4 for node, i in value.uses())
    return (
        recurrent or re.search(r"len(s|gths?)?($|[^a-z])", (value.name or "").lower()) is not None
    )
