"""The work of one kernel call, in the units that have prices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.ops.cost import WorkKind, node_flops, node_matrices, node_traffic_bytes, work_kind
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.ops.record import Trait
from onnx_memopt.ops.scratch import scratch_bytes

LEAST_ROW_ELEMENTS = 32  # beside which an index of eight bytes is small
_FLOATS_IN_A_CACHE_LINE, _LINES_IN_THE_FIRST_CACHE = 16, 512
_KINDS_OF_FUSIONS = {
    "LayerNormalization": WorkKind.NORMALISATION,
    "RMSNormalization": WorkKind.NORMALISATION,
    "Gelu": WorkKind.TRANSCENDENTAL,
    "FastGelu": WorkKind.TRANSCENDENTAL,
    "QuickGelu": WorkKind.TRANSCENDENTAL,
}


class Work(NamedTuple):
    kind: str
    """A row of the table of prices."""
    flops: float
    traffic_bytes: float
    """Read and written, apart from the matrices."""
    matrix_bytes: float = 0
    """Of the matrices or filters, which a call reads whole however few rows it has."""

    @property
    def is_blocked(self) -> bool:
        return self.kind.startswith("blocked")


def copying(nbytes: float) -> Work:
    return Work(WorkKind.COPY.value, 0, 2 * nbytes)


def shuffling(nbytes: float) -> Work:
    return Work(WorkKind.SHUFFLE.value, 0, 2 * nbytes)


def reordering(nbytes: int) -> Work:
    """A copy into the blocked layout of convolutions, or out of it."""
    return Work("reordering", 0, 2 * nbytes)


def scoring(nbytes: int) -> list[Work]:
    """What fused attention does with the scores that it holds: fill, add to, normalise and read."""
    softmax = Work(WorkKind.SOFTMAX.value, nbytes // 4, 2 * nbytes)
    return [copying(nbytes), softmax, copying(nbytes)]


def unpacked(work: Work) -> Work:
    return work if _is_one_row(work) else work._replace(kind=work.kind.removeprefix("packed "))


def _is_one_row(work: Work) -> bool:
    """A single row is multiplied without packing: two operations for each float of the matrix."""
    return 2 * work.flops <= work.matrix_bytes


def kernel_work(
    node: ir.Node,
    shapes: Shapes,
    *,
    fused_as: str = "",
    is_blocked: bool = False,
    is_packed: bool = False,
) -> Sequence[Work]:
    """`is_packed` says that its matrix was packed while the model loaded."""
    kind = _KINDS_OF_FUSIONS.get(fused_as) or work_kind(node)
    flops, traffic = node_flops(node, shapes), node_traffic_bytes(node, shapes)
    matrix = sum(shapes.nbytes(value) or 0 for value in node_matrices(node))
    if has_trait(node, Trait.RECURRENT):  # Each step reads the state's matrix.
        again = ((shapes.concrete(node.inputs[0]) or (1,))[0] - 1) * (
            shapes.nbytes(node.inputs[2]) or 0
        )
        matrix, traffic = matrix + again, traffic + again
    if has_trait(node, Trait.WRITES_IN_PART):
        copy = copying(shapes.nbytes(node.inputs[0]) or 0)
        own = max(traffic - copy.traffic_bytes, 0) + 2 * scratch_bytes(node, shapes)
        return [copy, Work(kind.value, 0, own)]
    if fused_as.startswith("QLinear"):  # on bytes, where the node has floats
        traffic, matrix = traffic // 4, matrix // 4
        kind = WorkKind.INTEGER_PRODUCT if matrix else kind
    if kind is WorkKind.CONVOLUTION:
        return _convolution(node, shapes, Work("", flops, traffic - matrix, matrix), is_blocked)
    if kind is WorkKind.COPY and _moves_last_axis(node, shapes):
        if node.op_type == "Transpose":
            return [Work("transposition", 0, traffic)]
        kind = WorkKind.SHUFFLE
    if kind is WorkKind.VIEW and node.outputs[0].is_graph_output():
        kind, traffic = WorkKind.COPY, 2 * (shapes.nbytes(node.outputs[0]) or 0)
    if node.op_type in ("ArgMax", "ArgMin") and _walks_a_long_column(node, shapes):
        traffic *= _FLOATS_IN_A_CACHE_LINE
    if kind in (WorkKind.VIEW, WorkKind.COPY, WorkKind.REDUCTION):
        flops = 0
    is_packed |= _is_one_row(Work("", flops, 0, matrix))
    name = "packed product" if is_packed and kind is WorkKind.PRODUCT else kind.value
    name = f"blocked {name}" if is_blocked and kind in (WorkKind.POOL, WorkKind.RESIZE) else name
    # A softmax needs scratch only to move its axis to the end, and back.
    moves = 2 * (kind is WorkKind.SOFTMAX and scratch_bytes(node, shapes) > 0)
    return [
        Work(name, flops, traffic - matrix, matrix),
        *[Work("transposition", 0, traffic)] * moves,
    ]


def _walks_a_long_column(node: ir.Node, shapes: Shapes) -> bool:
    """Each element then costs a cache line, which is gone before the next column wants it."""
    shape = shapes.concrete(node.inputs[0]) or (1,)
    length, *inner = shape[attribute(node, "axis", 0) % len(shape) :]
    return length > _LINES_IN_THE_FIRST_CACHE and math.prod(inner) >= _FLOATS_IN_A_CACHE_LINE


def _moves_last_axis(node: ir.Node, shapes: Shapes) -> bool:
    last = len(shapes.concrete(node.inputs[0]) or ()) - 1
    if node.op_type == "Transpose":
        return bool(attribute(node, "perm", [0])[-1] != last)
    if node.op_type != "Gather" or attribute(node, "axis", 0) not in (-1, last):
        return False
    maker = node.inputs[1].producer() if node.inputs[1] else None
    # The runtime makes a Slice of a Gather by a Range.
    return not (maker and maker.op_type == "Range" and maker.graph is node.graph)


def _convolution(node: ir.Node, shapes: Shapes, work: Work, is_blocked: bool) -> list[Work]:
    filters = shapes.concrete(node.inputs[1]) or (1, 1)
    is_transposed = node.op_type == "ConvTranspose"
    if filters[1] == 1 and attribute(node, "group", 1) > 1 and not is_transposed:
        return [work._replace(kind="blocked depthwise" if is_blocked else "depthwise")]
    if is_blocked:
        return [work._replace(kind="blocked convolution")]
    # Any other is a product with the patches, which are first written out in full.
    channels = shapes.concrete(node.inputs[0]) or (1, 1)
    per_patch = (channels[1] if is_transposed else filters[0]) / attribute(node, "group", 1)
    patch_elements = work.flops / 2 / max(per_patch, 1) * (math.prod(filters[2:]) > 1)
    unrolling = Work("scattering" if is_transposed else "unrolling", patch_elements, 0)
    return [work._replace(kind="convolution"), unrolling]
