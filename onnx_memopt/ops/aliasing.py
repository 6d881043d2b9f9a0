"""Which inputs and outputs of an operator may share memory.

Safety belongs to the kernel, not to the operator: an elementwise kernel that uses its output as
working space is wrong in place. So each pair names the devices that it holds for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.families import BUILT_IN, OPERATORS, has_trait, record_of
from onnx_memopt.ops.nodes import operator_name, qualified_name
from onnx_memopt.ops.record import DEVICES, UNKNOWN, InplacePair, Reuse, Trait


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
    name = qualified_name(domain, op_type)
    OPERATORS[name] = dataclasses.replace(OPERATORS.get(name, UNKNOWN), pairs=tuple(declared))


def declared_pairs(node: ir.Node) -> list[InplacePair]:
    """The pairs of this node's operator, on any device, whose two values the node has."""
    if node.op_type == "BatchNormalization" and len(node.outputs) > 1:
        return []  # In training mode the kernel reads its input again for the statistics.
    return [
        pair
        for pair in record_of(node).pairs
        if pair.input < len(node.inputs)
        and node.inputs[pair.input] is not None
        and pair.output < len(node.outputs)
    ]


def is_runtime_overwrite(node: ir.Node, pair: InplacePair) -> bool:
    """Whether the runtime's CPU kernel is itself written to run this pair in place."""
    record = BUILT_IN.get(operator_name(node), UNKNOWN)
    return Trait.OVERWRITES in record.traits and pair in record.pairs


def runtime_reuse(node: ir.Node) -> Reuse | None:
    """What a stock runtime does with input 0 and output 0.

    It overwrites only an input that it owns, of the output's shape and element width, and only
    as that buffer's last reader.
    """
    if has_trait(node, Trait.VIEW):
        return "view"
    return "overwrite" if not node.domain and has_trait(node, Trait.OVERWRITES) else None
