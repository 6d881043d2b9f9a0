"""Copies of a model that validation runs: seeded, nudged, in float64, or only a part."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import copy_node, replace_value, working_copy
from onnx_memopt.limits import LEAST_DATA_ELEMENTS, SMALL_ELEMENTS
from onnx_memopt.modelio.walk import all_nodes, replace_tensors
from onnx_memopt.ops.families import has_trait, is_repeatable
from onnx_memopt.ops.kinds import seed_attribute, sums_whole_pictures
from onnx_memopt.ops.nodes import attribute, is_used, operator_name
from onnx_memopt.ops.record import Trait

_DRAW = "onnx_memopt.draw"
_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_NUDGED_ELEMENTS = range(LEAST_DATA_ELEMENTS, SMALL_ELEMENTS + 1)
"""Smaller tensors hold settings. Biases and gains reach every layer, so large ones can stay."""


def part_of(
    model: ir.Model, outputs: Collection[str | None], inputs: Collection[str | None] = ()
) -> ir.Model:
    """The nodes that lead to the values named `outputs`. Those named `inputs` become inputs."""
    part = model.clone()
    values = [value for node in part.graph for value in node.outputs]
    part.graph.outputs.clear()
    part.graph.outputs.extend(value for value in values if value.name in outputs)
    for value in part.graph.outputs:
        value.shape = None
    shapes = infer_shapes(part, Sizes()) if inputs else None
    for value in values:
        if shapes and value.name in inputs:
            part.graph.inputs.append(fed := ir.val(f"{value.name}/fed", shapes.dtype(value)))
            replace_value(value, fed)
            fed.shape = None
    RemoveUnusedNodesPass()(part)
    return part


def nudged(content: Any) -> Any:
    """`content` with half its floats moved by a last bit. Whole numbers, such as masks, stay."""
    is_float = isinstance(content, np.ndarray) and content.dtype.kind == "f"
    if not is_float or content.size < LEAST_DATA_ELEMENTS:
        return content
    is_moved = np.random.default_rng(0).integers(2, size=content.shape, dtype=bool)
    is_moved &= content != np.round(content)
    return np.where(is_moved, np.nextafter(content, content.dtype.type(0)), content)


def with_nudged_weights(model: ir.Model) -> ir.Model:
    """A copy that the runtime optimises alike, and that rounds otherwise even on integer inputs."""

    def nudge(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_nudged = tensor.dtype in _NARROW and tensor.size in _NUDGED_ELEMENTS
        return ir.tensor(nudged(tensor.numpy()), name=tensor.name) if is_nudged else tensor

    copy = working_copy(model)
    replace_tensors(copy, nudge)
    return copy


def in_float64(model: ir.Model, sizes: Sizes) -> ir.Model | None:
    """A copy with the same interface that computes in float64 wherever the runtime has kernels.

    None if nothing widens, or if the model is quantised. Its rounding is then meant, and depends
    on what the runtime fuses, so a run in another type tells nothing about the original.
    """
    copy = working_copy(model, inlined=True)
    shapes = infer_shapes(copy, sizes)
    made = (value for value in shapes.facts if not value.is_graph_input())
    if any(
        dtype and dtype.is_integer() and dtype.bitwidth <= 8 for dtype in map(shapes.dtype, made)
    ):
        return None
    builder = Builder(copy)
    wide: dict[ir.Value | None, ir.Value] = {}

    def widen(value: ir.Value | None) -> ir.Value:
        if value not in wide:
            wide[value] = builder.op("Cast", value, to=ir.DataType.DOUBLE)
        return wide[value]

    for node in list(copy.graph):
        result, *others = node.outputs
        dtype = shapes.dtype(result)
        if dtype not in _NARROW or any(map(is_used, others)) or [*subgraphs(node)]:
            continue
        if operands := _float64_operands(operator_name(node), builder.opset):
            inputs = [
                widen(value) if value and operands[min(index, len(operands) - 1)] else value
                for index, value in enumerate(node.inputs)
            ]
            precise = copy_node(builder, node, inputs).outputs[0]
        elif sums_whole_pictures(node) and shapes.concrete(result):
            precise = _long_sum(builder, node, [*map(widen, node.inputs)], shapes)
        else:
            continue
        narrow = builder.op("Cast", precise, to=dtype)
        copy.graph.insert_before(node, builder.nodes)
        builder.nodes.clear()
        replace_value(result, narrow)
        wide[narrow] = precise
    RemoveUnusedNodesPass()(copy)
    return copy if wide else None


@functools.cache
def _float64_operands(operator: str, opset: int) -> list[bool]:
    """Which inputs have the result's type, if the CPU has a float64 kernel for the operator."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    if not onnx.defs.has(operator, opset):
        return []
    schema = onnx.defs.get_schema(operator, opset)
    type_name = schema.outputs[0].type_str
    has_kernel = any(
        (kernel.op_name, kernel.domain, kernel.provider) == (operator, "", "CPUExecutionProvider")
        and kernel.version_range[0] <= schema.since_version <= kernel.version_range[1]
        and "tensor(double)" in kernel.type_constraints.get(type_name, ())
        for kernel in get_all_opkernel_def()
    )
    operands = [each.type_str == type_name for each in schema.inputs]
    return operands if has_kernel and any(operands) else []


def _long_sum(builder: Builder, node: ir.Node, inputs: list[ir.Value], shapes: Shapes) -> ir.Value:
    source, *affine = inputs
    axes = range(2, len(shapes.concrete(node.outputs[0]) or ()))
    mean = builder.reduce("ReduceMean", source, axes, keepdims=True)
    if not affine:
        return mean
    gain, bias = (builder.unsqueeze(each, range(1, len(axes) + 1)) for each in affine)
    centred = builder.op("Sub", source, mean)
    squares = builder.op("Mul", centred, centred)
    variance = builder.reduce("ReduceMean", squares, axes, keepdims=True)
    epsilon = builder.constant(attribute(node, "epsilon", 1e-5), np.float64)
    factor = builder.op("Div", gain, builder.op("Sqrt", builder.op("Add", variance, epsilon)))
    return builder.op("Add", builder.op("Mul", centred, factor), bias)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in all_nodes(model)
        if has_trait(node, Trait.RANDOM) and not is_repeatable(node)
    ]


def number_draws(model: ir.Model, like: ir.Model | None = None) -> None:
    """Number the random nodes. Clones keep the numbers, wherever a pass moves the nodes.

    With `like`, a node takes the number of the node with the same output there, if all have one.
    """
    nodes = random_nodes(model)
    known = {node.outputs[0].name: node.meta[_DRAW] for node in random_nodes(like)} if like else {}
    matched = all(node.outputs[0].name in known for node in nodes)
    for number, node in enumerate(nodes, 1):
        node.meta[_DRAW] = known[node.outputs[0].name] if matched else number


def seeded(model: ir.Model) -> ir.Model:
    """A copy in which each random node has its number as its seed; `model` if it has none."""
    if not random_nodes(model):
        return model
    copy = model.clone()
    for position, node in enumerate(random_nodes(copy), 1):
        if "seed" not in node.attributes:
            # Far apart, because the runtime's generator starts alike from near seeds.
            seed = node.meta.get(_DRAW, position) * 1_000_003 % 2**24
            node.attributes["seed"] = seed_attribute(node, seed)
    return copy
