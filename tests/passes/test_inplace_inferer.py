import numpy as np
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.ops import aliasing
from onnx_memopt.passes.inplace_inferer import InplaceInfererPass
from tests.helpers import parse
from tests.plan_helpers import annotate, node_making

WEIGHTS = {"w": (4, 4), "row": (4,), "flat": np.array([16]), "square": np.array([4, 4])}


def verdicts(body, outputs="float[4, 4] y", provider="cpu"):
    text = f"g (float[4, 4] x, bool flag) => ({outputs}) {{ src = MatMul(x, w)\n{body} }}"
    model = parse(text, WEIGHTS, opset=20)
    inferer = InplaceInfererPass(provider=provider)
    inferer(model)
    return lambda name, index=0: inferer.may_reuse(node_making(model, name), index)


def test_only_the_later_of_two_readers_runs_in_place():
    verdict = verdicts("a = Relu(src)\nb = Relu(src)\ny = Add(a, b)")
    assert not verdict("a")
    assert "read later, by Relu" in verdict("a").reason
    assert verdict("b")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Relu(x)\ny = Add(a, src)", "'x' is a graph input"),
        ("v = Identity(x)\na = Relu(v)\ny = Add(a, src)", "'x' is a graph input"),
        ("a = Relu(w)\ny = Add(a, src)", "'w' is a weight"),
        ("c = Constant<value_float = 1.0>()\na = Relu(c)\ny = Add(a, src)", "'c' is a weight"),
        ("y = Neg(src)\na = Relu(y)", "'y' is a graph output"),
        ("y = Identity(src)\na = Relu(src)", "its view 'y' is a graph output"),
        ("v = Identity(src)\na = Relu(src)\ny = Add(a, v)", "read later, by Add"),
        ("v = Identity(src)\na = Relu(v)\ny = Add(a, src)", "read later, by Add"),
        ("r = Neg(row)\na = Add(r, x)\ny = Add(a, src)", "64 bytes and the input 16"),
        ("a = Cast<to = 10>(src)\ny = Cast<to = 1>(a)", "32 bytes and the input 64"),
        ("a = Transpose(src)\ny = Neg(a)", "declares no in-place pair"),
        ("a = Sum(src, x, src)\ny = Neg(a)", "input 2 reads the same buffer"),
        ("a = Gelu(src)\ny = Neg(a)", "cpu kernel of Gelu"),
        ("n = NonZero(src)\na = Neg(n)\ny = Neg(x)", "size of 'n' is unknown"),
        (
            "a = Relu(src)\ny = If(flag) <then_branch = t() => (float[4, 4] p) { p = Neg(src) },"
            "else_branch = e() => (float[4, 4] q) { q = Neg(a) }>",
            "read later, by If",
        ),
        (
            "y = If(flag) <then_branch = t() => (float[4, 4] a) { a = Neg(src) },"
            "else_branch = e() => (float[4, 4] q) { q = Neg(x) }>",
            "enclosing graph",
        ),
    ],
)
def test_refusals_give_their_reason(body, reason):
    verdict = verdicts(body)("a")
    assert not verdict.allowed
    assert reason in verdict.reason


def test_taking_a_shape_is_no_read():
    assert verdicts("a = Relu(src)\ns = Shape(src)\ny = Reshape(a, s)")("a")


def test_a_dead_view_does_not_stand_in_the_way():
    verdict = verdicts("v = Reshape(src, flat)\na = Relu(v)\ny = Reshape(a, square)")
    assert verdict("v") and verdict("a") and verdict("y")


def test_an_output_is_no_view_of_an_input_or_of_another_output():
    verdict = verdicts(
        "y = Identity(x)\nz = Identity(src)\nt = Identity(src)",
        "float[4, 4] y, float[4, 4] z, float[4, 4] t",
    )
    assert [bool(verdict(name)) for name in "yzt"] == [False, True, False]


def test_the_second_input_serves_when_the_first_cannot():
    verdict = verdicts("y = Add(x, src)")
    assert (bool(verdict("y", 0)), bool(verdict("y", 1))) == (False, True)


def test_squaring_in_place_takes_one_pair():
    verdict = verdicts("y = Mul(src, src)")
    assert (bool(verdict("y", 0)), bool(verdict("y", 1))) == (True, False)


def test_safety_depends_on_the_provider():
    assert verdicts("y = Gelu(src)", provider="cuda")("y")


def test_a_possible_broadcast_is_guarded():
    model = parse(
        "g (float[a, 4] x, float[b, 4] z) => (float[?, 4] y)"
        "{ p = Neg(x)\nq = Add(p, z)\ny = Relu(q) }"
    )
    plan = annotate(model, shapes={"x": (3, 4), "z": (3, 4)})
    assert [(pair.node, pair.guarded) for pair in plan.scopes[0].pairs] == [(1, True), (2, False)]


def test_a_registered_operator_is_granted():
    body = "y = local.Fused(x, src)"
    assert not verdicts(body)("y", 1)
    aliasing.register_inplace("Fused", [(1, 0)], domain="local", providers=["cpu"])
    assert verdicts(body)("y", 1)
    assert not verdicts(body, provider="cuda")("y", 1)


def test_asking_before_a_run_is_an_error():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    with pytest.raises(InputError, match="run the pass"):
        InplaceInfererPass().may_reuse(model.graph[0])
