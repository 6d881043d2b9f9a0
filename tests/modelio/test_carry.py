"""What onnx-ir cannot hold comes through the whole pipeline as it was."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_memopt import optimize
from onnx_memopt.modelio import load_model, to_proto
from tests.files import MLP, SQUEEZED, proto, run_file
from tests.helpers import assert_same_outputs, run, signal, weight

FEEDS = [{"x": signal(rows, 8)} for rows in (1031, 1)]


def squeezed(model, **options):
    result = optimize(model, **SQUEEZED, **options)
    assert result.report.rewritten
    return result.to_proto()


def interface(model):
    return [info.SerializeToString() for info in (*model.graph.input, *model.graph.output)]


def sparse_down(*, coordinates=False):
    places = np.arange(0, 1024 * 8, 7)
    indices = np.stack(np.divmod(places, 8), 1) if coordinates else places
    values = numpy_helper.from_array(weight("down", (len(places), 1))[:, 0], "down")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [1024, 8])


@pytest.mark.parametrize("coordinates", [False, True])
def test_a_sparse_initializer_stays_sparse(tmp_path, coordinates):
    model = proto(weights={"up": (8, 1024)})
    model.graph.sparse_initializer.append(sparse_down(coordinates=coordinates))
    assert to_proto(load_model(model)).graph.sparse_initializer == model.graph.sparse_initializer

    dense = load_model(model).graph.initializers["down"].const_value.numpy()
    assert_same_outputs(model, proto(weights={"up": (8, 1024), "down": dense}), FEEDS)
    optimize(model, **SQUEEZED, external_data=True).save(tmp_path / "out.onnx")
    got = run_file(tmp_path / "out.onnx", FEEDS[0])
    np.testing.assert_allclose(got, run(model, FEEDS[0]), atol=1e-4)


def test_a_sparse_constant_stays_sparse():
    model = proto(weights={"up": (8, 1024)})
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["down"], sparse_value=sparse_down())
    )
    assert to_proto(load_model(model)).graph.node[0].attribute[0].name == "sparse_value"
    assert_same_outputs(model, squeezed(model), FEEDS)


def test_maps_come_through():
    model = proto(MLP.replace("(float[N, 8] y)", "(float[N, 8] y, float[N, 8] x)"))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    labels = {"classlabels_int64s": range(8), "domain": "ai.onnx.ml"}
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["scores"], **labels))
    scalar = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    kind = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.INT64, scalar)
    )
    model.graph.output[1].CopyFrom(helper.make_value_info("scores", kind))
    result = squeezed(model)
    assert interface(result) == interface(model)
    assert run(result, FEEDS[1])[1][0] == pytest.approx(run(model, FEEDS[1])[1][0], abs=1e-5)


def test_odd_dimension_names_and_descriptions_come_back_byte_for_byte(tmp_path):
    model = proto()
    hostile = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for info in (*model.graph.input, *model.graph.output):
        shape = ["batch size", "a-b", hostile, "?", "", -1, None, 8]
        info.CopyFrom(helper.make_tensor_value_info(info.name, 1, shape, doc_string="Rows."))
        info.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        info.type.denotation = ""
    result = squeezed(model, shapes={"x": (8, 8, 8, 2, 2, 2, 2, 8)})
    assert interface(result) == interface(model)
    assert_same_outputs(model, result, [{"x": signal(3, 5, 7, 2, 1, 3, 2, 8)}])
    assert not (tmp_path / "ran").exists()


def test_the_spelling_of_the_default_domain_is_kept():
    model = proto()
    model.opset_import[0].domain = "ai.onnx"
    assert squeezed(model).opset_import == model.opset_import


def test_attributes_that_onnx_ir_refuses_are_kept():
    model = proto()
    node = model.graph.node.add(op_type="Odd", domain="local", input=["x"], output=["z"])
    node.attribute.add(name="words", type=onnx.AttributeProto.STRINGS, strings=[b"\xff\xfe"])
    node.attribute.append(helper.make_attribute("table", sparse_down()))
    assert to_proto(load_model(model)).graph.node[-1].attribute == node.attribute


def test_training_info_keeps_the_values_that_it_reads():
    model = proto()
    training = model.training_info.add()
    training.algorithm.node.append(helper.make_node("ReduceSum", ["h"], ["loss"]))
    training.update_binding.add(key="up", value="loss")
    result = optimize(model, **SQUEEZED).to_proto()
    assert result.training_info == model.training_info
    assert "h" in [name for node in result.graph.node for name in node.output]


def test_text_in_another_encoding_is_kept(tmp_path):
    model = proto()
    model.doc_string = model.graph.node[0].name = "XXXX"
    helper.set_model_props(model, {"labels": "XXXX"})
    chinese = "模型".encode("gbk")
    data = model.SerializeToString().replace(b"XXXX", chinese).replace(b"wide", b"w\xe9de")
    optimize(data, **SQUEEZED).save(tmp_path / "out.onnx")
    result = onnx.load(tmp_path / "out.onnx")
    assert result.doc_string == result.metadata_props[0].value == chinese
    assert_same_outputs(model, result, FEEDS)
