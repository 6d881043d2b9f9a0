"""What the tests of Session share."""

import numpy as np
import onnxruntime as ort

from onnx_memopt import Session
from tests.helpers import parse, run

WIDTH = 32
MLP = """g (float[rows, 32] x) => (float[rows, 32] y) {
    a = MatMul(x, w)
    b = Tanh(a)
    c = MatMul(b, w)
    d = Mul(c, b)
    y = MatMul(d, w)
}"""


def mlp():
    return parse(MLP, {"w": (WIDTH, WIDTH)})


def one_thread():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def open_session(model, **keywords):
    return Session(model, one_thread(), **keywords)


def assert_agrees(session, model, feed):
    for wanted, got in zip(run(model, feed), session.run(None, feed), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
