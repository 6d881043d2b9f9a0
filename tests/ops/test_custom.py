import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import InputError, optimize, register_inplace, register_tiling
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.ops.factors.cuts import factors_of, why_not_cut
from onnx_memopt.ops.families import OPERATORS
from onnx_memopt.passes import TilePass
from tests.helpers import assert_same_outputs, parse, signal


def analysed(rule, inputs, outputs="y", **options):
    register_tiling("Op", rule, domain="local", **options)
    declared = ", ".join(f"float{list(shape)} x{i}" for i, shape in enumerate(inputs))
    names = ", ".join(f"x{i}" for i in range(len(inputs)))
    model = parse(f"g ({declared}) => ({outputs}) {{ {outputs} = local.Op<units = 9>({names}) }}")
    return model.graph[0], infer_shapes(model, Sizes())


@pytest.mark.parametrize(
    ("rule", "inputs", "result", "cut_inputs"),
    [
        ("...D,D->...D", [(2, 3, 4), (4,)], (2, 3, 4), [(0, None), (1, None)]),
        ("..., ... -> ...", [(2, 1), (3,)], (2, 3), [(0, None), (None, 0)]),
        ("mk,kn->mn", [(2, 3), (3, 4)], (2, 4), [(0, None), (None, 1)]),
        ("bc*,bp2->bcp", [(2, 3, 7, 7), (2, 5, 2)], (2, 3, 5), [(0, 0), (1, None), (None, 1)]),
        ("n*,*->n* 12 {units}", [(2, 3, 4), (5,)], (2, 3, 4, 12, 9), [(0, None)]),
        ("n_,n_,n_->n", [(2, 3), (2, 4)], (2,), [(0, 0)]),
        ("nm,nm->nm", [(2, 3), (1, 3)], (2, 3), [(1, 1)]),
    ],
)
def test_a_rule_gives_the_shape_and_the_factors(rule, inputs, result, cut_inputs):
    node, shapes = analysed(rule, inputs)
    assert shapes.concrete(node.outputs[0]) == result
    assert [factor.inputs for factor in factors_of(node, shapes)] == cut_inputs


def test_outputs_have_the_given_types():
    node, shapes = analysed("nF->n,n{units}", [(5, 3)], "y, z", output_types=["int64", np.float32])
    assert list(map(shapes.dtype, node.outputs)) == [ir.DataType.INT64, ir.DataType.FLOAT]
    assert [factor.outputs for factor in factors_of(node, shapes)] == [(0, 0)]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ([(2, 3, 4)], "Op with 3 axes in input 0, unlike 'nF->n', has no rule"),
        ([(2, 3), (2, 3)], "Op with more operands than in 'nF->n' has no rule"),
    ],
)
def test_a_node_that_does_not_fit_is_not_cut_and_says_why(inputs, reason):
    node, shapes = analysed("nF->n", inputs)
    assert factors_of(node, shapes) == []
    assert why_not_cut(node, shapes, 0) == reason


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        ("ab", {}, "needs one '->'"),
        ("a.b->a", {}, r"'\.' is no axis"),
        ("...a*->a", {}, "more than one"),
        ("aa->a", {}, "'a' stands twice"),
        ("a->ab", {}, "no input gives the length of the output's 'b'"),
        ("a_->a_", {}, "no input gives the length"),
        ("AB->AB", {}, "cuts nothing"),
        ("ab->a,b", {}, "cuts nothing"),
        (None, {}, "must be text"),
        ("a->a", {"output_types": "int64"}, "a list of output types"),
        ("a->a", {"output_types": ["wide"]}, "'wide' is not the type"),
        ("a->a", {"domain": ""}, "not a custom operator"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rule, options, cause):
    before = dict(OPERATORS)
    with pytest.raises(InputError, match=cause):
        register_tiling("Op", rule, **{"domain": "local"} | options)
    assert before == OPERATORS


def test_other_rules_of_the_operator_stay():
    register_inplace("Op", domain="local")
    register_tiling("Op", "...->...", domain="local")
    assert OPERATORS["local.Op"].pairs


def test_a_loop_takes_in_the_operator_only_with_a_rule():
    def tiled():
        model = parse(
            """g (float[N, 8] x) => (float[N, 8] y) {
                wide = MatMul(x, up)
                bent = local.Bend(wide)
                y = MatMul(bent, down)
            }""",
            {"up": (8, 1024), "down": (1024, 8)},
        )
        TilePass(shapes={"x": (8192, 8)}, max_slowdown=2)(model)
        return model, next(node for node in model.graph.all_nodes() if node.op_type == "Bend")

    original, node = tiled()
    assert node.graph is original.graph
    register_tiling("Bend", "...D->...D", domain="local")
    result, inner = tiled()
    assert inner.graph is not result.graph
    for each in (node, inner):  # a kernel that the runtime has stands in for the user's
        each.domain, each.op_type = "", "Softmax"
    assert_same_outputs(original, result, [{"x": signal(rows, 8)} for rows in (3001, 1)])


def test_an_operator_from_a_library_is_tiled_and_checked():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y) {
            wide = MatMul(x, up)
            below, above = ai.onnx.contrib.NegPos(wide)
            size = Sub(above, below)
            y = MatMul(size, down)
        }""",
        {"up": (8, 1024), "down": (1024, 8)},
    )
    model.opset_imports["ai.onnx.contrib"] = 1
    register_tiling("NegPos", "...->...,...", domain="ai.onnx.contrib")
    result = optimize(model, dims={"N": 2048}, custom_ops=[library], measure=False, max_slowdown=2)
    assert "NegPos" not in {node.op_type for node in result.model.graph}
    assert result.report.largest_error < 1e-5
