"""The tiling rule of an operator that the user brings."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.families import BUILT_IN, OPERATORS
from onnx_memopt.ops.nodes import qualified_name
from onnx_memopt.ops.record import UNKNOWN
from onnx_memopt.ops.signature import OutputType, cuts_anything, parse, signature


def register_tiling(
    op_type: str, rule: str, *, domain: str, output_types: Sequence[npt.DTypeLike] | None = None
) -> None:
    """Declare the axes along which an operator may be run in parts, as in `"...D,D->...D"`.

    It also states the outputs' shapes, and that the operator is deterministic. By default an
    output has the type that the model declares for it, or else that of the first input.
    """
    name = qualified_name(domain, op_type)
    if BUILT_IN.get(name, UNKNOWN).factors is not None or name == op_type:
        raise InputError(f"{name} is not a custom operator: its tiling is built in")
    if not isinstance(rule, str):
        raise InputError(f"the tiling rule of {name} must be text, such as '...D,D->...D'")
    try:
        outputs = parse(rule)[1]
    except InputError as cause:
        raise InputError(f"bad tiling rule {rule!r} for {name}: {cause}") from None
    if not cuts_anything(outputs):
        raise InputError(
            f"the tiling rule {rule!r} for {name} cuts nothing: "
            "a lower-case letter or '...' must be in every output"
        )
    count = len(outputs)
    if output_types is None:
        types = [_declared_type(index) for index in range(count)]
    elif isinstance(output_types, list | tuple) and len(output_types) == count:
        types = list(map(_tensor_type, output_types))
    else:
        raise InputError(f"{name} needs a list of output types, one for each output of {rule!r}")
    OPERATORS[name] = dataclasses.replace(
        OPERATORS.get(name, UNKNOWN), is_pure=lambda _: True, **signature(rule, *types)
    )


def _declared_type(index: int) -> OutputType:
    return lambda node, shapes: node.outputs[index].dtype or shapes.dtype(node.inputs[0])


def _tensor_type(name: npt.DTypeLike) -> OutputType:
    try:
        return ir.DataType.from_numpy(np.dtype(name))
    except TypeError:
        raise InputError(f"{name!r} is not the type of a tensor's elements") from None
