"""Which inputs and outputs of an operator may share memory.

Safety belongs to the kernel, not to the operator: an elementwise kernel that uses its output as
working space is wrong in place. So each pair names the devices that it holds for.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnx_memopt.errors import InputError

Reuse = Literal["view", "overwrite"]
OperatorKey = tuple[str, str]
"""Domain and operator type."""

DEVICES = frozenset({"cpu", "cuda"})
CONTRIB = "com.microsoft"
BLOCKED_LAYOUT = "com.microsoft.nchwc"


@dataclass(frozen=True)
class InplacePair:
    """An output that may take an input's memory: as the same bytes, or by writing over them."""

    input: int
    output: int
    kind: Reuse
    devices: frozenset[str] = DEVICES


def operator_key(node: ir.Node) -> OperatorKey:
    return node.domain, node.op_type


def _family(
    op_types: str,
    inputs: Iterable[int] = (0,),
    *,
    domain: str = "",
    kind: Reuse = "overwrite",
    devices: Iterable[str] = DEVICES,
) -> dict[OperatorKey, tuple[InplacePair, ...]]:
    pairs = tuple(InplacePair(index, 0, kind, frozenset(devices)) for index in inputs)
    return {(domain, op_type): pairs for op_type in op_types.split()}


_VIEWS = _family("Identity Reshape Flatten Squeeze Unsqueeze", kind="view")

# What the runtime's own planner runs in place, on the CPU.
_RUNTIME_OVERWRITES = {
    **_family("Relu LeakyRelu Sigmoid Tanh Elu Selu Softplus Softsign HardSigmoid Clip"),
    **_family("Softmax LogSoftmax"),
    **_family("Celu Trilu Cast ScatterElements TensorScatter", devices=["cpu"]),
    # A convolution fused with a residual Add accumulates into the other summand.
    **_family("Conv", [3], domain=BLOCKED_LAYOUT, devices=["cpu"]),
}

_PAIRS: dict[OperatorKey, tuple[InplacePair, ...]] = {
    **_VIEWS,
    **_RUNTIME_OVERWRITES,
    **_family("Abs Neg Exp Log Sqrt Reciprocal Erf Floor Ceil Round Sin Cos Not"),
    **_family("Add Sub Mul Div And Or Xor", [0, 1]),
    **_family("Pow PRelu Sum Max Min LayerNormalization"),
    **_family("BatchNormalization InstanceNormalization", devices=["cpu"]),
    **_family("RMSNormalization SimplifiedLayerNormalization", devices=["cpu"]),
    **_family("Gelu", devices=["cuda"]),
    **_family("Gelu QuickGelu", domain=CONTRIB, devices=["cuda"]),
    **_family("BiasGelu SkipLayerNormalization", domain=CONTRIB),
    **_family("FastGelu", domain=CONTRIB, devices=["cuda"]),
}


def register_inplace(
    op_type: str,
    pairs: Iterable[tuple[int, int]] = ((0, 0),),
    *,
    domain: str = "",
    kind: Reuse = "overwrite",
    providers: Iterable[str] = ("cpu", "cuda"),
) -> None:
    """Declare the (input index, output index) pairs of an operator that may share memory.

    With `kind="overwrite"` the kernel is right when the output is written over the input; with
    `kind="view"` the output is the input's bytes, unchanged. A call replaces what was declared
    for the operator before, so an empty `pairs` withdraws it.
    """
    devices = frozenset([providers] if isinstance(providers, str) else providers)
    if unknown := devices - DEVICES:
        raise InputError(f"unknown provider {min(unknown)!r}: use 'cpu' or 'cuda'")
    if kind not in ("view", "overwrite"):
        raise InputError(f"unknown kind {kind!r}: use 'view' or 'overwrite'")
    declared = []
    for pair in pairs:
        match pair:
            case (int(source), int(target)) if source >= 0 and target >= 0:
                declared.append(InplacePair(source, target, kind, devices))
            case _:
                raise InputError(f"{pair!r} is not a pair (input index, output index)")
    _PAIRS["" if domain == "ai.onnx" else domain, op_type] = tuple(declared)


def declared_operators() -> dict[OperatorKey, tuple[InplacePair, ...]]:
    """The whole table, for tests that try every pair."""
    return dict(_PAIRS)


def declared_pairs(node: ir.Node) -> list[InplacePair]:
    """The pairs of this node's operator, on any device, whose two values the node has."""
    if node.op_type == "BatchNormalization" and len(node.outputs) > 1:
        return []  # In training mode the kernel reads its input again for the statistics.
    return [
        pair
        for pair in _PAIRS.get(operator_key(node), ())
        if pair.input < len(node.inputs)
        and node.inputs[pair.input] is not None
        and pair.output < len(node.outputs)
    ]


def is_runtime_overwrite(node: ir.Node, pair: InplacePair) -> bool:
    """Whether the runtime's CPU kernel is itself written to run this pair in place."""
    return pair in _RUNTIME_OVERWRITES.get(operator_key(node), ())


def runtime_reuse(node: ir.Node) -> Reuse | None:
    """What a stock runtime does with input 0 and output 0.

    It overwrites only an input that it owns, of the output's shape and element width, and only
    as that buffer's last reader.
    """
    key = operator_key(node)
    if key in _VIEWS:
        return "view"
    return "overwrite" if not node.domain and key in _RUNTIME_OVERWRITES else None
