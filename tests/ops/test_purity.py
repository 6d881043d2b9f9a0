import onnx_ir as ir
import pytest

from onnx_memopt.ops.families import is_repeatable


def last_node(body, inputs=""):
    model = ir.from_onnx_text(
        f"""
        <ir_version: 8, opset_import: ["": 18, "com.microsoft": 1, "mine": 1]>
        g (float[4] x, bool flag {inputs}) => (float[4] y) <bool no = {{0}}, bool yes = {{1}}> {{
            {body}
        }}"""
    )
    return model.graph[-1]


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(x)",
        "y = com.microsoft.Gelu(x)",
        "y = Dropout(x)",
        'y = Dropout(x, "", no)',
        'off = Constant<value = bool {0}>()\ny = Dropout(x, "", off)',
    ],
)
def test_plain_functions_are_repeatable(body):
    assert is_repeatable(last_node(body))


@pytest.mark.parametrize(
    "body",
    [
        "y = RandomUniformLike<seed = 1.0>(x)",
        "y = Bernoulli(x)",
        'y = Dropout(x, "", yes)',
        'y = Dropout(x, "", flag)',
        "y = com.microsoft.BiasDropout(x, x)",
        "y = mine.Relu(x)",
        "y = NoSuchOperator(x)",
        """y = If<
            then_branch = a () => (float[4] p) { p = Relu(x) },
            else_branch = b () => (float[4] q) { q = Neg(x) }
        >(flag)""",
    ],
)
def test_random_unknown_and_nested_nodes_are_not(body):
    assert not is_repeatable(last_node(body))


def test_a_training_mode_that_the_caller_may_override_is_not_trusted():
    assert not is_repeatable(last_node('y = Dropout(x, "", no)', inputs=", bool no"))
