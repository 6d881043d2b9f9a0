"""Refusals of broken or hostile models, made on the proto before anything costly is built."""

from __future__ import annotations

import graphlib
import math
from collections import ChainMap
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnx_memopt import limits
from onnx_memopt.errors import InputError
from onnx_memopt.modelio.walk import ProtoScope, attributes, bodies, scopes

_FunctionId = tuple[str, str, str]
_KNOWN_TYPES = frozenset(ir.DataType)


def check_model(model: onnx.ModelProto) -> None:
    """Refuse only what no runtime would run, or what is beyond the limits."""
    if not model.HasField("graph") or not model.ir_version:
        raise InputError("not an ONNX model: it has no graph or no IR version")
    if not model.graph.output:
        raise InputError("the graph has no outputs")
    if not model.opset_import:
        raise InputError("the model names no operator set")
    _check_extent(model)
    _check_names(model.graph, ChainMap())
    for function in model.functions:
        _check_names(function, ChainMap())
    for scope in scopes(model):
        _check_tensors(scope)


def _check_extent(model: onnx.ModelProto) -> None:
    """Bound nodes and nesting as they will be once every function call is inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    extents: dict[_FunctionId, tuple[int, int]] = {}

    def extent(scope: ProtoScope, depth: int) -> tuple[int, int]:
        count, height = len(scope.node), 0
        _check_limits(count, depth)
        for node in scope.node:
            inner = [extent(body, depth + 1) for body in bodies(node)]
            if functions and (called := (node.domain, node.op_type, node.overload)) in functions:
                if called not in extents:
                    extents[called] = extent(functions[called], depth + 1)
                inner.append(extents[called])
            for inner_count, inner_height in inner:
                count, height = count + inner_count, max(height, inner_height + 1)
        _check_limits(count, depth + height)
        return count, height

    total = extent(model.graph, 0)[0]
    for name, function in functions.items():
        if name not in extents:
            total += extent(function, 1)[0]
    _check_limits(total, 0)


def _check_limits(nodes: int, nesting: int) -> None:
    if nodes > limits.MAX_NODES:
        raise InputError(f"the model is beyond the limit of {limits.MAX_NODES:,} nodes")
    if nesting > limits.MAX_NESTING:
        raise InputError(
            f"subgraphs and function calls are nested beyond the limit of {limits.MAX_NESTING}, "
            "or a function calls itself"
        )


def _check_names(scope: ProtoScope, outer: ChainMap[str, None]) -> None:
    if isinstance(scope, onnx.GraphProto):
        given = [info.name for info in scope.input] + [t.name for t in scope.initializer]
        given += [sparse.values.name for sparse in scope.sparse_initializer]
        outputs = [info.name for info in scope.output]
    else:
        given, outputs = list(scope.input), list(scope.output)
    local: dict[str, None] = dict.fromkeys(given)
    for node in scope.node:
        for name in filter(None, node.output):
            if name in local:
                raise InputError(f"the value {name!r} is defined twice")
            local[name] = None
    visible = outer.new_child(local)
    for node in scope.node:
        for name in node.input:
            if name and name not in local and name not in visible:
                raise InputError(f"{_describe(node)} reads {name!r}, which nothing defines")
        for body in bodies(node):
            _check_names(body, visible)
    for name in outputs:
        if name not in local:
            raise InputError(f"nothing in graph {scope.name!r} makes its output {name!r}")


def _describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type!r} node {node.name or next(iter(node.output), '')!r}"


def describe_cycle(model: onnx.ModelProto) -> str:
    """Name some values of a cycle that sorting has run into."""
    for scope in scopes(model):
        needs = {name: list(node.input) for node in scope.node for name in node.output if name}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            return f"the graph has a cycle: {' -> '.join(map(repr, error.args[1][:6]))}"
    return "the graph has a cycle through a subgraph"


def _check_tensors(scope: ProtoScope) -> None:
    dense: list[onnx.TensorProto] = []
    embedded: list[onnx.TensorProto] = []
    sparse: list[onnx.SparseTensorProto] = []
    if isinstance(scope, onnx.GraphProto):
        dense += scope.initializer
        sparse += scope.sparse_initializer
    for attribute in attributes(scope):
        if attribute.ref_attr_name:
            continue
        if attribute.type == attribute.UNDEFINED:
            raise InputError(f"the attribute {attribute.name!r} has no type")
        if attribute.type == attribute.TENSOR:
            dense.append(attribute.t)
        elif attribute.type == attribute.SPARSE_TENSOR:
            sparse.append(attribute.sparse_tensor)
        elif attribute.type == attribute.TENSORS:
            embedded += attribute.tensors
    if isinstance(scope, onnx.FunctionProto):
        embedded += (default.t for default in scope.attribute_proto if default.HasField("t"))
    for held in sparse:
        _check_dims(held.values.name, held.dims, limits.MAX_SPARSE_ELEMENTS)
        embedded += [held.values, held.indices]
    for tensor in embedded:
        if tensor.data_location == tensor.EXTERNAL:
            raise InputError(
                f"tensor {tensor.name!r} is in a data file, which is supported only for dense "
                "initializers and the tensor attributes of nodes"
            )
    for tensor in dense + embedded:
        count = _check_dims(tensor.name, tensor.dims, limits.MAX_TENSOR_ELEMENTS)
        if not tensor.data_type or tensor.data_type not in _KNOWN_TYPES:
            raise InputError(f"tensor {tensor.name!r} has the unknown type {tensor.data_type}")
        if count and tensor.data_location != tensor.EXTERNAL and not _has_data(tensor, count):
            raise InputError(f"the data of tensor {tensor.name!r} does not fit its shape")


def _check_dims(name: str, dims: Sequence[int], most: int) -> int:
    if len(dims) > limits.MAX_RANK or any(size < 0 for size in dims):
        raise InputError(f"tensor {name!r} has an impossible shape")
    if math.prod(filter(None, dims)) > most:
        raise InputError(f"tensor {name!r} is beyond the limit of {most:,} elements")
    return math.prod(dims)


def _has_data(tensor: onnx.TensorProto, count: int) -> bool:
    if tensor.data_type == tensor.STRING:
        return len(tensor.string_data) == count
    bits = ir.DataType(tensor.data_type).bitwidth
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == (count * bits + 7) // 8
    stored = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    return stored * 8 >= count * min(bits, 8)  # Narrow types are packed into bytes.
