"""Encodes the parts of a model that onnx-ir cannot hold, and restores them on saving."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnx_memopt.modelio.walk import attributes, scopes, value_infos
from onnx_memopt.modelio.wire import respell_text

_MARK = "onnx_memopt.carried"
_HIDDEN_ATTRIBUTE = f"{_MARK}:".encode()


class SparseWeight(ir.LazyTensor):
    """A sparse tensor that the passes see as the dense one that the runtime makes of it."""

    def __init__(self, sparse: onnx.SparseTensorProto) -> None:
        dtype = ir.DataType(sparse.values.data_type)
        super().__init__(self._dense, dtype, ir.Shape(sparse.dims), name=sparse.values.name)
        self.sparse = sparse

    def _dense(self) -> ir.TensorProtocol:
        values = ir.serde.deserialize_tensor(self.sparse.values).numpy()
        indices = ir.serde.deserialize_tensor(self.sparse.indices).numpy()
        dense = np.zeros(tuple(self.sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return ir.Tensor(dense, dtype=self.dtype)


@dataclass(frozen=True)
class _Remainder:
    """The parts of a model outside its graphs that a round trip would lose or respell."""

    training_info: list[onnx.TrainingInfoProto]
    spells_out_domain: bool
    undecodable: dict[str | bytes, bytes]
    """Text in another encoding than UTF-8, by the escaped form that stands in for it."""
    interface: dict[tuple[bool, str], tuple[bytes, bytes]]
    """For each (is output, name): how onnx-ir writes its description, and how the file did."""


def sparse_placeholder(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """A dense tensor without data that has `sparse` in its doc string."""
    return onnx.TensorProto(
        name=sparse.values.name,
        data_type=sparse.values.data_type,
        dims=sparse.dims,
        doc_string=f"{_MARK}:{sparse.SerializeToString().hex()}",
    )


def hidden_sparse(tensor: onnx.TensorProto) -> onnx.SparseTensorProto | None:
    mark, _, payload = tensor.doc_string.partition(":")
    if mark != _MARK:
        return None
    sparse = onnx.SparseTensorProto.FromString(bytes.fromhex(payload))
    sparse.values.name = tensor.name
    return sparse


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`, which is changed and must not be used again."""
    undecodable: dict[str | bytes, bytes] = {}

    def escape(text: str | bytes) -> bytes | None:
        if isinstance(text, str):
            if text.startswith(_MARK):
                raise ValueError(f"it holds text that starts with {_MARK!r}, which is reserved")
            return None
        escaped = text.decode(errors="backslashreplace")
        undecodable[escaped] = text
        return escaped.encode()

    respell_text(proto, escape)
    written = {key: info.SerializeToString() for key, info in _interface(proto.graph)}
    domains = [entry.domain for entry in proto.opset_import]
    spells_out_domain = "ai.onnx" in domains and "" not in domains
    if spells_out_domain:
        proto.opset_import[domains.index("ai.onnx")].domain = ""
    _encode_foreign(proto)
    model = ir.serde.deserialize_model(proto)
    values = [*model.graph.inputs, *model.graph.outputs]
    interface = {
        key: (ir.serde.serialize_value(value).SerializeToString(), written[key])
        for (key, _), value in zip(_interface(proto.graph), values, strict=True)
    }
    training_info = list(proto.training_info)
    model.graph.meta[_MARK] = _Remainder(training_info, spells_out_domain, undecodable, interface)
    return model


def from_ir(model: ir.Model) -> onnx.ModelProto:
    """Serialize `model`, with everything that `to_ir` put aside."""
    proto = ir.serde.serialize_model(model)
    remainder: _Remainder | None = model.graph.meta.get(_MARK)
    if remainder is not None:
        proto.training_info.extend(remainder.training_info)
        for entry in proto.opset_import:
            if remainder.spells_out_domain and not entry.domain:
                entry.domain = "ai.onnx"
        for key, info in _interface(proto.graph):
            respelled, written = remainder.interface.get(key, (None, b""))
            if info.SerializeToString() == respelled:
                info.ParseFromString(written)
    _decode_foreign(proto)
    if remainder is not None and remainder.undecodable:
        respell_text(proto, remainder.undecodable.get)
    return proto


def names_used_in_training(model: ir.Model) -> set[str]:
    """The values that the model's `training_info` reads or updates."""
    remainder: _Remainder | None = model.graph.meta.get(_MARK)
    names: set[str] = set()
    for training in remainder.training_info if remainder else ():
        names.update(b.key for b in (*training.initialization_binding, *training.update_binding))
        for scope in scopes(onnx.ModelProto(graph=training.algorithm)):
            names.update(name for node in scope.node for name in node.input)
    return names


def _interface(graph: onnx.GraphProto) -> Iterable[tuple[tuple[bool, str], onnx.ValueInfoProto]]:
    yield from (((False, info.name), info) for info in graph.input)
    yield from (((True, info.name), info) for info in graph.output)


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind


def _is_foreign(attribute: onnx.AttributeProto) -> bool:
    """Whether onnx-ir would raise on this attribute, or lose some of it."""
    if attribute.ref_attr_name:
        return False
    if attribute.type == attribute.STRINGS:
        return any(text.decode(errors="ignore").encode() != text for text in attribute.strings)
    if attribute.type in (attribute.TYPE_PROTO, attribute.TYPE_PROTOS):
        kinds = (attribute.tp, *attribute.type_protos)
        return any(_innermost(kind).HasField("map_type") for kind in kinds)
    return attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS)


def _encode_foreign(proto: onnx.ModelProto) -> None:
    for scope in scopes(proto):
        for info in value_infos(scope):
            if (kind := _innermost(info.type)).HasField("map_type"):
                name = kind.map_type.SerializeToString().hex()
                kind.opaque_type.domain, kind.opaque_type.name = _MARK, name
        for attribute in attributes(scope):
            if attribute.s.startswith(_HIDDEN_ATTRIBUTE):
                raise ValueError(f"an attribute starts with {_MARK!r}, which is reserved")
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                tensor = sparse_placeholder(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
            elif _is_foreign(attribute):
                text = _HIDDEN_ATTRIBUTE + attribute.SerializeToString().hex().encode()
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, text))
        if isinstance(scope, onnx.GraphProto):
            scope.initializer.extend(map(sparse_placeholder, scope.sparse_initializer))


def _decode_foreign(proto: onnx.ModelProto) -> None:
    for scope in scopes(proto):
        for info in value_infos(scope):
            if (kind := _innermost(info.type)).opaque_type.domain == _MARK:
                kind.map_type.ParseFromString(bytes.fromhex(kind.opaque_type.name))
        for attribute in attributes(scope):
            if attribute.s.startswith(_HIDDEN_ATTRIBUTE):
                payload = attribute.s.removeprefix(_HIDDEN_ATTRIBUTE).decode()
                attribute.ParseFromString(bytes.fromhex(payload))
            elif attribute.HasField("t") and (sparse := hidden_sparse(attribute.t)):
                attribute.CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
        if isinstance(scope, onnx.GraphProto):
            _restore_initializers(scope)


def _restore_initializers(graph: onnx.GraphProto) -> None:
    # onnx-ir describes every initializer again, which adds nothing and is wrong for a sparse one.
    names = {tensor.name for tensor in graph.initializer}
    described = [
        info
        for info in graph.value_info
        if info.name not in names
        or info.doc_string
        or info.metadata_props
        or not info.type.HasField("tensor_type")
    ]
    del graph.value_info[:]
    graph.value_info.extend(described)
    for index in reversed(range(len(graph.initializer))):
        if sparse := hidden_sparse(graph.initializer[index]):
            graph.sparse_initializer.insert(0, sparse)
            del graph.initializer[index]
