"""What a model's inputs are for, as far as their names, types and first readers tell.

All of this is guesswork that steers default sizes and sample inputs. No rewrite relies on it.
"""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.record import Trait

_LEAST_POSITION_TABLE = 16
_KEEPS_INDICES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
                  "Expand", "Slice", "Tile", "Concat", "Pad", "Where", "Split"}  # fmt: skip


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
        if weight is None or len(weight) < 2:
            continue
        if node.op_type in ("Conv", "ConvInteger"):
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


def dynamic_axes(model: ir.Model) -> list[Axis]:
    """Every axis of a required input that the caller may choose, in the inputs' order."""
    axes = []
    for value in filter(is_tensor, required_inputs(model)):
        dims = likely_dims(value)
        for index, dim in enumerate(dims):
            if not isinstance(dim, int):
                axes.append(Axis(value.name or "", index, dim, _role(value, dims, index)))
    return axes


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


def _rows_indexed(start: ir.Value, through: set[str]) -> int | None:
    """The shortest table in which the contents of `start` are looked up."""
    rows, queue, seen = [], deque([start]), {start}
    while queue:
        for node, index in queue.popleft().uses():
            if node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
                table = _constant_shape(node.inputs[0])
                axis = node.attributes.get_int("axis", 0) if _is_plain(node) else 0
                if table and -len(table) <= axis < len(table):
                    rows.append(table[axis])
            elif node.op_type == "EmbedLayerNormalization" and index < 2:
                table = _constant_shape(node.inputs[2 + 2 * index])
                rows.extend(table[:1] if table else ())
            elif node.op_type in through or (node.op_type == "Gather" and index == 0):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                queue.extend(fresh)
    return min(rows, default=None)


def index_limit(value: ir.Value) -> int | None:
    """One more than the largest id that an integer input may hold, if it indexes a table."""
    return _rows_indexed(value, _KEEPS_INDICES)


def position_limit(model: ir.Model) -> int | None:
    """The longest sequence that the model's tables of positions have room for."""
    limits = [
        index_limit(value) for value in model.graph.inputs if "position" in (value.name or "")
    ]
    for node in model.graph:
        if node.op_type in ("Range", "CumSum"):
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
