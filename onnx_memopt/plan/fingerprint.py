"""A digest of what a plan depends on: operators, wiring, attributes, and the shapes of weights.

It leaves out how weights are stored, the contents of large ones, node names and declared shapes
of intermediate values, so that saving, loading and moving weights out of the file keep it.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Iterator

import onnx_ir as ir

# Tensors this small can be shapes, axes or scales, on which other sizes depend.
_MAX_HASHED_ELEMENTS = 64


def fingerprint(model: ir.Model) -> str:
    digest = hashlib.sha256(ascii(sorted(model.opset_imports.items())).encode())
    pending: list[ir.Graph] = [function.graph for _, function in sorted(model.functions.items())]
    pending.append(model.graph)
    while pending:
        for part in _graph_parts(pending.pop(), pending):
            digest.update(ascii(part).encode())
    return digest.hexdigest()


def _graph_parts(graph: ir.Graph, pending: list[ir.Graph]) -> Iterator[object]:
    yield _names(graph.inputs), _names(graph.outputs)
    for name, weight in sorted(graph.initializers.items()):
        yield name, _tensor(weight.const_value)
    for node in graph:
        attributes = [(name, _attribute(a, pending)) for name, a in sorted(node.attributes.items())]
        yield node.domain, node.op_type, _names(node.inputs), _names(node.outputs), attributes


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    names = [(value and value.name) or "" for value in values]
    while names and not names[-1]:
        names.pop()  # Saving drops trailing optional outputs.
    return names


def _tensor(tensor: ir.TensorProtocol | None) -> object:
    if tensor is None:
        return None
    is_hashed = tensor.size <= _MAX_HASHED_ELEMENTS and tensor.dtype != ir.DataType.STRING
    try:
        contents = bytes(tensor.tobytes()) if is_hashed else b""
    except (OSError, ValueError):
        contents = b""  # Its data file is out of reach; then nothing was derived from it either.
    return int(tensor.dtype), tensor.shape.numpy(), contents


def _attribute(attribute: ir.Attr, pending: list[ir.Graph]) -> object:
    if attribute.is_ref() or attribute.value is None:
        return attribute.ref_attr_name
    kind = attribute.type.name
    items = attribute.value if kind.endswith("S") else [attribute.value]
    match kind.removesuffix("S"):
        case "INT":
            return [int(item) for item in items]
        case "FLOAT":
            return struct.pack(f"<{len(items)}f", *items)  # A file holds 32 bits of each.
        case "STRING":
            return [item.encode() if isinstance(item, str) else item for item in items]
        case "TENSOR":
            return [_tensor(item) for item in items]
        case "GRAPH":
            pending.extend(items)
    return kind
