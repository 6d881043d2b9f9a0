import numpy as np
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.ops import aliasing
from onnx_memopt.ops.families import OPERATORS
from tests.fuzz.calls import Call
from tests.helpers import parse
from tests.ops.binding import both_ways


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [("Gelu", '<approximate="tanh">'), ("com.microsoft.QuickGelu", ""), ("Transpose", "")],
)
def test_the_oracle_fails_kernels_that_are_wrong_in_place(operator, attributes):
    call = Call(operator, f"{attributes} [48,37,64]")
    assert not np.allclose(*both_ways(call, {}, 0, "cpu"))


def test_what_the_stock_runtime_reuses():
    model = parse("g (float[4] x) => (float[4] y) { a = Identity(x)\nb = Relu(a)\ny = Add(b, b) }")
    assert [aliasing.runtime_reuse(node) for node in model.graph] == ["view", "overwrite", None]


@pytest.mark.parametrize(
    "arguments", [{"pairs": [0, 0]}, {"pairs": [(-1, 0)]}, {"kind": "x"}, {"providers": ["tpu"]}]
)
def test_a_bad_declaration_is_refused(arguments):
    with pytest.raises(InputError):
        aliasing.register_inplace("Mine", **arguments)
    assert "Mine" not in OPERATORS
