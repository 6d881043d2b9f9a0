"""Convolutions and pools."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, ceil_div, dim, maximum, minimum, unknown
from onnx_memopt.ops.factors.records import (
    Factor,
    Gap,
    Merge,
    Window,
    accumulating,
    parallel,
    proven_dims,
    sliding,
)
from onnx_memopt.ops.facts import Dims, Fact, Shapes
from onnx_memopt.ops.nodes import (
    NoRuleError,
    NotKnownError,
    attribute,
    is_dequantiser,
    is_used,
    operand,
    operator_name,
)
from onnx_memopt.ops.record import (
    BLOCKED_LAYOUT,
    KernelCall,
    Table,
    Trait,
    WorkKind,
    contrib,
    in_place,
)
from onnx_memopt.ops.shaping import dims_of, element_count, like_input, product_type


@dataclass(frozen=True)
class KernelAxis:
    """One spatial axis of a convolution or a pool."""

    span: int
    """From the first tap to the last, dilation included."""
    stride: int
    pad_before: int
    pad_after: int
    is_same: bool
    """The padding is chosen at run time, to keep the length."""
    output_padding: int


def _filters(node: ir.Node) -> ir.Value | None:
    return next((node.inputs[index] for index in TABLE[operator_name(node)].matrices), None)


def _kernels(node: ir.Node, shapes: Shapes) -> list[KernelAxis]:
    taps = attribute(node, "kernel_shape")
    if taps is None:
        taps = [size.value for size in (shapes.dims(_filters(node)) or ())[2:]]
    if not taps or None in taps:
        raise NotKnownError("kernel_shape")
    count = len(taps)
    mode = attribute(node, "auto_pad", "NOTSET") or "NOTSET"
    pads = (attribute(node, "pads") if mode == "NOTSET" else None) or [0] * 2 * count
    strides = attribute(node, "strides") or [1] * count
    dilations = attribute(node, "dilations") or [1] * count
    extra = attribute(node, "output_padding") or [0] * count
    return [
        KernelAxis(
            (taps[i] - 1) * dilations[i] + 1,
            strides[i],
            pads[i],
            pads[count + i],
            mode.startswith("SAME"),
            extra[i],
        )
        for i in range(count)
    ]


def _slid(length: Dim, kernel: KernelAxis, is_ceil: bool, is_pool: bool) -> Dim:
    if kernel.is_same:
        return ceil_div(length, kernel.stride)
    room = length + kernel.pad_before + kernel.pad_after - kernel.span
    if not is_ceil:
        if is_pool and kernel.stride > 1:
            # It divides towards zero, so an axis shorter than the kernel may give a row.
            room = maximum(room, minimum(room + kernel.stride - 1, 0))
        return room // kernel.stride + 1
    # A last window that would start in the padding is dropped.
    starts = ceil_div(length + kernel.pad_before, kernel.stride)
    return minimum(ceil_div(room, kernel.stride) + 1, starts)


def _spatial(node: ir.Node, shapes: Shapes) -> Dims:
    pairs = zip(dims_of(node, shapes)[2:], _kernels(node, shapes), strict=True)
    is_ceil, is_pool = bool(attribute(node, "ceil_mode")), _filters(node) is None
    return tuple(_slid(size, kernel, is_ceil, is_pool) for size, kernel in pairs)


def _conv_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    channels = (shapes.fact(_filters(node)).dims or ())[0]
    dims = (dims_of(node, shapes)[0], channels, *_spatial(node, shapes))
    return [Fact(product_type(node, shapes), dims)]


def _pool_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    spatial = _spatial(node, shapes)
    if attribute(node, "auto_pad", "").startswith("SAME") and (
        attribute(node, "ceil_mode") or max(attribute(node, "dilations") or [1]) > 1
    ):
        # The runtime departs from the standard here.
        spatial = tuple(unknown(size.hint) for size in spatial)
    dims = (*dims_of(node, shapes)[:2], *spatial)
    return [*like_input(node, shapes, dims), Fact(ir.DataType.INT64, dims)]


def _transposed_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def spread(length: Dim, kernel: KernelAxis) -> Dim:
        full = (length - 1) * kernel.stride + kernel.span + kernel.output_padding
        if not kernel.is_same:
            return full - kernel.pad_before - kernel.pad_after
        same = length * kernel.stride
        return same if kernel.span >= kernel.stride else unknown(minimum(full, same).hint)

    batch, _, *lengths = dims_of(node, shapes)
    spatial = [spread(*pair) for pair in zip(lengths, _kernels(node, shapes), strict=True)]
    if stated := attribute(node, "output_shape"):
        spatial = [dim(length) for length in stated[-len(lengths) :]]
    channels = dims_of(node, shapes, 1)[1] * attribute(node, "group", 1)
    return like_input(node, shapes, (batch, channels, *spatial))


def misinferred_pads(node: ir.Node, shapes: Shapes) -> list[int] | None:
    """The pads of a ConvTranspose whose SAME padding the runtime's inference gets wrong.

    The kernel takes `output_padding` off again, and the inference does not.
    """
    mode = attribute(node, "auto_pad", "")
    if operator_name(node) != "ConvTranspose" or not mode.startswith("SAME"):
        return None
    if attribute(node, "output_shape") or not any(attribute(node, "output_padding", ())):
        return None
    with contextlib.suppress(NotKnownError):
        totals = [max(k.span + k.output_padding - k.stride, 0) for k in _kernels(node, shapes)]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return less + more if mode == "SAME_UPPER" else more + less
    return None


def _kernel_window(kernel: KernelAxis, is_ceil: bool, has_zeros: bool) -> Window | str:
    before, after = kernel.pad_before, kernel.pad_after
    if kernel.is_same:
        before = after = kernel.span // 2
        if kernel.span < kernel.stride:  # the padding is then negative, and kernels disagree
            return "with SAME padding and gaps between its windows"
    after += kernel.stride - 1 if is_ceil else 0
    has_zeros = has_zeros and not kernel.is_same and before + after > 0
    return Window(Fraction(1, kernel.stride), before, after, pads_with_zeros=has_zeros)


def _factors(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    has_residual = node.op_type == "FusedConv" and operand(node, 3) is not None
    if has_residual or any(map(is_used, node.outputs[1:])):  # pool indices count from the start
        raise NoRuleError("with a residual or indices")
    is_ceil = bool(attribute(node, "ceil_mode"))
    has_zeros = node.op_type in ("Conv", "FusedConv")
    windows = [_kernel_window(kernel, is_ceil, has_zeros) for kernel in _kernels(node, shapes)]
    factors = sliding(node, shapes, {1: None, **dict(enumerate(windows, 2))})
    return [*factors, *_channels(node, shapes)]


def _channels(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """Groups; or with one group, the channels that it makes and those that it sums over.

    The weights of a 2-D convolution stay whole: a slice of them would lose the blocked layout.
    """
    if operator_name(node) != "Conv":
        return []
    if any(is_dequantiser(n) for value in node.inputs if value and (n := value.producer())):
        return []  # the runtime's integer kernel needs constant filters
    filters, groups = proven_dims(node, shapes, 1), attribute(node, "group", 1)
    if len(filters) == 4 and node.inputs[1] in shapes.fixed:
        return []
    if groups == 1:
        rest = [None] * (len(filters) - 2)
        made = parallel(node, shapes, [(), ["c", None, *rest], ["c"]], [[None, "c", *rest]])
        return made + accumulating(node, shapes, (1, 1), Merge.ADD, addend=2)
    made_count, read_count = (size.value for size in filters[:2])
    if not (made_count and read_count):
        return []
    axes = (1, *(None if value is None else 0 for value in node.inputs[1:]))
    sizes = (read_count, *[made_count // groups] * len(axes))
    return [Factor(axes, (1,), group_sizes=sizes, group_attribute="group")]


def _transposed_factors(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    def window(kernel: KernelAxis) -> Window | str:
        if attribute(node, "output_shape"):
            return "with output_shape"
        overlap = kernel.span - kernel.stride
        before = Fraction(overlap - kernel.pad_before, kernel.stride)
        after = Fraction(overlap + kernel.output_padding - kernel.pad_after, kernel.stride)
        return Window(Fraction(kernel.stride), before, after)

    if len(attribute(node, "output_shape", ())) == len(proven_dims(node, shapes)):
        raise NoRuleError("with output_shape")
    return sliding(
        node, shapes, {1: None, **dict(enumerate(map(window, _kernels(node, shapes)), 2))}
    )


def _columns(call: KernelCall) -> int:
    """The columns of one image and one group, before they are scattered into the output."""
    return math.prod(call.shape(1)[1:]) * math.prod(call.shape(0)[2:]) * call.itemsize


def _patches(call: KernelCall, filters_index: int = 1) -> int:
    """The unrolled patches of one image and one group."""
    return math.prod(call.shape(filters_index)[1:] + call.result_shape[2:]) * call.itemsize


def _quantised_patches(call: KernelCall) -> int:
    """With one image's input and output, channels last, and its sums in 32 bits."""
    return _patches(call, 3) + math.prod(call.shape()[1:]) + 5 * math.prod(call.result_shape[1:])


def _float_patches(call: KernelCall) -> int:
    """Floats are unrolled a little at a time, except with more filters than pixels or 4 axes."""
    filters, pixels = call.shape(1), math.prod(call.result_shape[2:])
    is_whole = filters[0] // attribute(call.node, "group", 1) > pixels or len(filters) > 5
    return _patches(call) if is_whole and math.prod(filters[2:]) > 1 else 0


def _flops(node: ir.Node, shapes: Shapes) -> float:
    positions = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    taps = math.prod((shapes.concrete(_filters(node)) or ())[1:])
    return 2.0 * element_count(shapes, positions) * taps


def _pool_flops(node: ir.Node, shapes: Shapes) -> float:
    return element_count(shapes, node.outputs[0]) * math.prod(
        attribute(node, "kernel_shape", [1.0])
    )


TABLE = Table()
_add = partial(
    TABLE.add,
    shape=_conv_shape,
    factors=_factors,
    work=WorkKind.CONVOLUTION,
    flops=_flops,
    matrices=(1,),
    scratch=_float_patches,
)
_add("Conv", rank_inputs=(1,))
_add(contrib("FusedConv"))
_add(
    "ConvTranspose",
    shape=_transposed_shape,
    rank_inputs=(1,),
    factors=_transposed_factors,
    scratch=_columns,
)
_add = partial(_add, work=WorkKind.INTEGER_PRODUCT, scratch=_patches)
_add("ConvInteger")
_add("QLinearConv", matrices=(3,), scratch=_quantised_patches)
# Fused with a residual Add, it accumulates into the other summand.
TABLE.add(
    f"{BLOCKED_LAYOUT}.Conv",
    Trait.OVERWRITES,
    pairs=in_place(3, only="cpu"),
    is_pure=lambda _: False,
)

POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
TABLE.add(
    " ".join(sorted(POOLS)),
    shape=_pool_shape,
    factors=_factors,
    work=WorkKind.POOL,
    flops=_pool_flops,
)
TABLE.add("MaxPool", Trait.PASSES_QUANTISATION)
