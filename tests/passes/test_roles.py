"""What a pass added is told by records that a saved file keeps, and never by a name."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import Builder, declared_size_name
from onnx_memopt.graph.roles import expect_percent, is_added


def parsed(signature, body, ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["": 13]>'
    return ir.from_onnx_text(f"{header} g {signature} {{ {body} }}")


def reloaded(model):
    return ir.from_proto(onnx.load_from_string(ir.to_proto(model).SerializeToString()))


@pytest.mark.parametrize("ir_version", [3, 7, 10])
def test_a_role_is_saved_and_accepted_at_any_ir_version(ir_version):
    model = parsed("(float[4] x) => (float[4] y)", "y = Neg(x)", ir_version)
    wrap(model, infer_shapes(model, Sizes()), moves_filters=True)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    session = ort.InferenceSession(proto.SerializeToString())
    assert session.run(None, {"x": np.ones(4, np.float32)})[0].tolist() == [-1] * 4
    assert [node.op_type for node in reloaded(model).graph.all_nodes() if is_added(node)] == ["If"]


def test_a_slice_by_data_is_sized_only_by_what_its_node_states():
    signature = "(float[10] x, int64[1] start, int64[1] end) => (float[n] y)"
    model = parsed(signature, "y = Slice(x, start, end)")
    model.graph[0].name = Builder(model).name("Slice")
    assert infer_shapes(model, Sizes()).concrete(model.graph.outputs[0]) is None
    expect_percent(model.graph[0], 50)
    saved = reloaded(model)
    assert infer_shapes(saved, Sizes()).concrete(saved.graph.outputs[0]) == (5,)


def test_a_size_name_from_a_file_is_neither_trusted_nor_given_again():
    model = parsed("(float[n] x) => (float[n] y)", "y = Neg(x)")
    name = Builder(model).size_name()
    model.graph.outputs[0].shape = ir.Shape([name])
    assert declared_size_name(model.clone().graph.outputs[0], 0) == name
    saved = reloaded(model)
    assert declared_size_name(saved.graph.outputs[0], 0) is None
    assert Builder(saved).size_name() != name
