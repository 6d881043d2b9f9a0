"""Walks over every scope of a model, as a proto and as onnx-ir."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

ProtoScope = onnx.GraphProto | onnx.FunctionProto


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def scopes(model: onnx.ModelProto) -> list[ProtoScope]:
    """The main graph, the functions and all of their subgraphs."""
    found: list[ProtoScope] = [model.graph, *model.functions]
    for scope in found:
        found.extend(body for node in scope.node for body in bodies(node))
    return found


def attributes(scope: ProtoScope) -> Iterator[onnx.AttributeProto]:
    for node in scope.node:
        yield from node.attribute
    if isinstance(scope, onnx.FunctionProto):
        yield from scope.attribute_proto


def value_infos(scope: ProtoScope) -> Iterator[onnx.ValueInfoProto]:
    yield from scope.value_info
    if isinstance(scope, onnx.GraphProto):
        yield from scope.input
        yield from scope.output


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the main graph, the functions and all of their subgraphs."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Put `replace(tensor)` in the place of each initializer and tensor attribute, in order."""
    graphs = [model.graph]
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.GRAPH:
                graphs.append(attribute.value)
            elif attribute.type == ir.AttributeType.GRAPHS:
                graphs.extend(attribute.value)
            elif attribute.type == ir.AttributeType.TENSOR:
                tensor = replace(attribute.value)
                if tensor is not attribute.value:
                    node.attributes[name] = ir.AttrTensor(name, tensor, attribute.doc_string)
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)


def tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Each initializer and tensor attribute, once for every place that holds it."""
    found: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, note)
    return found
