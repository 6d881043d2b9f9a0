"""What a model's inputs are for, as far as their names, types and first readers tell.

All of this is guesswork that steers default sizes and sample inputs. No rewrite relies on it.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

import onnx_ir as ir

from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.families.attention import CACHE_INPUTS
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait

_LEAST_POSITION_TABLE = 16
_KEEPS_INDICES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
                  "Expand", "Slice", "Tile", "Concat", "Pad", "Where", "Split"}  # fmt: skip
_SHAPED_BY_LATER_INPUTS = {"Reshape", "Expand", "Slice", "Tile", "Split", "Gather"}
_INDEXERS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}


class Role(Enum):
    """What a dynamic axis counts. Each value matches the usual names of such an axis."""

    TOTAL = r"total|past.*\+|\+.*past"
    PAST = r"past|cache"
    BATCH = r"batch|^(n|b|bs|bsz)$"
    SAMPLES = r"sample|audio|wave"
    CHANNELS = r"channel|^c$"
    PIXELS = r"height|width|^(h|w)$"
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
        weight = _constant_shape(node.inputs[1]) if index == 0 and len(node.inputs) > 1 else None
        if index in CACHE_INPUTS.get(operator_name(node), ()) and (size := _head_size(node)):
            rank, axis = 4, -1
        elif weight is None or len(weight) < 2:
            continue
        elif node.op_type == "MatMulNBits":
            rank, axis, size = 2, -1, node.attributes.get_int("K", 0)
        elif node.op_type in ("Conv", "ConvInteger"):
            rank, axis, size = len(weight), 1, weight[1] * node.attributes.get_int("group", 1)
        elif node.op_type == "ConvTranspose":
            rank, axis, size = len(weight), 1, weight[0]
        elif node.op_type == "MatMul":
            rank, axis, size = 2, -1, weight[-2]
        elif node.op_type == "Gemm" and not node.attributes.get_int("transA", 0):
            rank, axis, size = 2, 1, weight[node.attributes.get_int("transB", 0)]
        elif has_trait(node, Trait.RECURRENT):
            rank, axis, size = 3, 2, weight[-1]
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


def _extended_axis(value: ir.Value, rank: int) -> int | None:
    """The axis along which an output continues this input, as the next call's cache."""
    if rank < 3 or value.dtype is None or not value.dtype.is_floating_point():
        return None
    for node, index in value.uses():
        pasts = CACHE_INPUTS.get(operator_name(node), ())
        if index in pasts and any(map(_is_returned, node.outputs[1:])):
            return rank - 2
        if node.op_type == "Concat" and index == 0 and _is_returned(node.outputs[0]):
            return node.attributes.get_int("axis", 0) % rank
    return None


def _is_returned(value: ir.Value) -> bool:
    copies = (n.outputs[0] for n in value.consumers() if n.op_type in ("Identity", "Cast"))
    return value.is_graph_output() or any(map(_is_returned, copies))


def reads_cache_if(switch: ir.Value, axes: list[Axis]) -> bool | None:
    """For the input by which a merged decoder picks its branch: which value uses the cache."""
    if switch.graph is None:
        return None
    caches = {axis.input_name for axis in axes if axis.is_cache}
    readers = {n.graph for v in switch.graph.inputs if v.name in caches for n in v.consumers()}
    for node in (node for node in switch.consumers() if node.op_type == "If"):
        then, other = (node.attributes[f"{name}_branch"].value for name in ("then", "else"))
        if (then in readers) != (other in readers):
            return then in readers
    return None


def dynamic_axes(model: ir.Model) -> list[Axis]:
    """Every axis of a required input that the caller may choose, in the inputs' order."""
    axes = []
    for value in filter(is_tensor, required_inputs(model)):
        dims = likely_dims(value)
        extended = _extended_axis(value, len(dims))
        for index, dim in enumerate(dims):
            if not isinstance(dim, int):
                role = _role(value, dims, index)
                axes.append(Axis(value.name or "", index, dim, role, index == extended))
    # What is as long as another kind of input is joined to something, but is no cache.
    others = {axis.label for axis in axes if not axis.is_cache and axis.role is not Role.PAST}
    axes = [replace(axis, is_cache=False) if axis.label in others else axis for axis in axes]
    return [_beside_cache(axis, axes) for axis in axes] if has_cache(axes) else axes


def has_cache(axes: list[Axis]) -> bool:
    return any(axis.is_cache for axis in axes)


def _beside_cache(axis: Axis, axes: list[Axis]) -> Axis:
    """Whatever their names, a cache counts the past, and a mask both that and the new tokens."""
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


def _constant_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None:
        return None
    tensor, producer = value.const_value, value.producer()
    if tensor is None and producer is not None:
        if producer.op_type == "Constant":
            tensor = producer.attributes.get_tensor("value") if _is_plain(producer) else None
        elif producer.op_type in ("DequantizeLinear", "Cast") and producer.inputs[0] is not None:
            tensor = producer.inputs[0].const_value
    return None if tensor is None else tuple(tensor.shape.numpy())


def _is_plain(node: ir.Node) -> bool:
    return not any(attribute.is_ref() for attribute in node.attributes.values())


def _readers_of_contents(start: ir.Value, through: set[str]) -> Iterator[tuple[ir.Node, int]]:
    """Each node that reads the contents of `start`, with the index of that input."""
    queue, seen = deque([start]), {start}
    while queue:
        for node, index in queue.popleft().uses():
            yield node, index
            is_operand = index == 0 or node.op_type not in _SHAPED_BY_LATER_INPUTS
            if is_operand and (node.op_type in through or node.op_type == "Gather"):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                queue.extend(fresh)


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", 0) if _is_plain(node) else 0


def _rows_indexed(start: ir.Value, through: set[str]) -> int | None:
    """The shortest table in which the contents of `start` are looked up."""
    rows = []
    for node, index in _readers_of_contents(start, through):
        if node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            table = _constant_shape(node.inputs[0])
            if table and -len(table) <= _axis(node) < len(table):
                rows.append(table[_axis(node)])
        elif node.op_type == "EmbedLayerNormalization" and index < 2:
            table = _constant_shape(node.inputs[2 + 2 * index])
            rows.extend(table[:1] if table else ())
    return min(rows, default=None)


def indexed_axes(value: ir.Value) -> list[tuple[ir.Value, int]]:
    """The computed tensors that an input indexes, such as a graph's nodes, each with its axis."""
    return [
        (table, node.attributes.get_int("batch_dims", 0) or _axis(node))
        for node, index in _readers_of_contents(value, _KEEPS_INDICES)
        if index == 1 and node.op_type in _INDEXERS and (table := node.inputs[0]) is not None
        if _constant_shape(table) is None
    ]


def is_picture(value: ir.Value, shape: tuple[int, ...]) -> bool:
    """Whether a float input holds pixels from 0 to 1, in grey or colour, channels first or last."""
    name = (value.name or "").lower()
    if re.search("pixel_values|latent|past|cache|key", name):  # The first come normalised.
        return False
    if len(shape) == 3:
        return 3 in (shape[0], shape[-1]) and re.search("image|img", name) is not None
    return len(shape) in (4, 5) and not {1, 3}.isdisjoint((shape[1], shape[-3], shape[-1]))


def index_limit(value: ir.Value) -> int | None:
    """One more than the largest id that an integer input may hold, if it indexes a table."""
    return _rows_indexed(value, _KEEPS_INDICES)


def position_limit(model: ir.Model) -> int | None:
    """The longest sequence that the model's tables of positions have room for."""
    limits = [
        index_limit(value) for value in model.graph.inputs if "position" in (value.name or "")
    ]
    for node in model.graph.all_nodes():
        if node.op_type == "GroupQueryAttention" and len(node.inputs) > 7:
            limits += (_constant_shape(node.inputs[7]) or ())[:1]
        elif node.op_type in ("Range", "CumSum"):
            rows = _rows_indexed(node.outputs[0], _KEEPS_INDICES | {"Add", "Sub", "Mul"})
            # Counted positions start after the padding id.
            limits.append(rows and rows - 2 * (node.op_type == "CumSum"))
        elif node.op_type == "Slice" and len(node.inputs) > 2:
            table = _constant_shape(node.inputs[0])
            if table and _constant_shape(node.inputs[2]) is None:
                limits.append(next((size for size in table if size > 1), None))
    return min((rows for rows in limits if rows and rows >= _LEAST_POSITION_TABLE), default=None)


def holds_lengths(value: ir.Value) -> bool:
    """Whether an input gives the used length of each row of another."""
    if value.dtype is None or not value.dtype.is_integer():
        return False
    recurrent = any(has_trait(node, Trait.RECURRENT) and i == 4 for node, i in value.uses())
    return (
        recurrent or re.search(r"len(s|gths?)?($|[^a-z])", (value.name or "").lower()) is not None
    )
