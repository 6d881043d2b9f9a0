"""Results pass the checker, and the runtime loads what it saves of them."""

import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt import Session
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.portability import make_portable
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.modelio import load_model
from onnx_memopt.ops.families.convolution import misinferred_pads
from onnx_memopt.passes import TilePass
from tests.helpers import assert_same_outputs, parse, run, session, signal
from tests.portable import MODELS, rewritten, sizes_of


def assert_portable(name, result, folder):
    (original, feed), options = MODELS[name], ort.SessionOptions()
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    options.optimized_model_filepath = str(folder / "saved.onnx")
    session(result, options)
    assert_same_outputs(original, onnx.load(folder / "saved.onnx"), [feed])


@pytest.mark.parametrize("name", MODELS)
def test_a_result_is_valid_and_can_be_saved_by_the_runtime(name, tmp_path):
    result = load_model(rewritten(name))
    assert_portable(name, result, tmp_path)
    assert wrap(result, infer_shapes(result, sizes_of(MODELS[name][1])), moves_filters=True)
    assert_portable(name, result, tmp_path)


def test_a_wrapped_resize_keeps_its_empty_scales_in_sight(tmp_path):
    model, feed = MODELS["empty scales"]
    result = model.clone()
    assert wrap(result, infer_shapes(result, sizes_of(feed)), moves_filters=True)
    assert_portable("empty scales", result, tmp_path)


@pytest.mark.parametrize("name", ["lone", "gated", "float16"])
def test_a_second_call_adds_nothing(name):
    result = load_model(rewritten(name))
    count = len(list(result.graph.all_nodes()))
    make_portable(result, sizes_of(MODELS[name][1]))
    assert len(list(result.graph.all_nodes())) == count


def test_causal_attention_is_priced_so_that_default_flags_tile_it():
    model, feed = MODELS["causal"]
    assert TilePass(shapes=sizes_of(feed).shapes)(model.clone()).modified


def test_session_runs_a_result_with_reserved_names():
    (original, feed), result = MODELS["gated"], rewritten("gated")
    assert any(value.name == "reorder" for node in result.graph for value in node.outputs)
    assert Session(result).run(None, feed)[0] == pytest.approx(run(original, feed)[0], abs=1e-4)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("taps", [2, 3, 4])
def test_spelled_out_pads_are_those_of_the_kernel(mode, taps):
    def transposed(padding):
        text = f"""g (float[1, 3, 9] x) => (float[1, 2, T] y) {{
            y = ConvTranspose<{padding}, strides = [2], output_padding = [1]>(x, up) }}"""
        return parse(text, {"up": (3, 2, taps)})

    model, feed = transposed(f'auto_pad = "{mode}"'), {"x": signal(1, 3, 9)}
    pads = misinferred_pads(model.graph[-1], infer_shapes(model, sizes_of(feed)))
    assert_same_outputs(model, transposed(f"pads = {pads}"), [feed])
