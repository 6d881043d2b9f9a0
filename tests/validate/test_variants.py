import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.validate.variants import in_float64, with_nudged_weights
from tests.helpers import parse, run, signal


def test_the_float64_copy_gives_the_true_values_and_keeps_kernels_that_lack_the_type():
    model = parse(
        """g (float[1, 2, 64, 64] x) => (float[1, 2, 64, 64] y, float[1, 2, 1, 1] mean)
        <float far = {1e6}, float[2] gain = {2, 3}, float[2] bias = {0.5, 1}> {
            up = Add(x, far)
            normal = InstanceNormalization(up, gain, bias)
            y = Atan(normal)
            shifted = GlobalAveragePool(up)
            mean = Sub(shifted, far)
        }"""
    )
    x = signal(1, 2, 64, 64)
    y, mean = run(in_float64(model, resolve_sizes(model)), {"x": x})
    true_mean = x.mean((2, 3), np.float64, keepdims=True)
    normal = (x - true_mean) / np.sqrt(x.var((2, 3), np.float64, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y, np.arctan(normal * [[[2]], [[3]]] + [[[0.5]], [[1]]]), atol=1e-6)
    np.testing.assert_allclose(mean, true_mean, atol=1e-7)


def test_nudged_weights_move_a_model_of_integer_inputs_by_one_rounding():
    model = parse("g (int64[N] i) => (float[N, 8] y) { y = Gather(table, i) }", {"table": (9, 8)})
    before, feed = ir.to_proto(model), {"i": np.arange(9)}
    (y,), (moved,) = run(model, feed), run(with_nudged_weights(model), feed)
    assert np.testing.assert_array_max_ulp(y, moved, 1).max() == 1
    assert ir.to_proto(model) == before
