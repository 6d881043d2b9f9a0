from dataclasses import replace

import numpy as np
import pytest

from onnx_memopt import InputError
from onnx_memopt.plan.records import PLAN_KEY
from onnx_memopt.runtime.exact import run_stored_plan
from tests.helpers import parse, run, signal
from tests.plan_helpers import annotate, random_model
from tests.runtime.session_helpers import mlp

SEEDS = [*range(100, 115), *(pytest.param(s, marks=pytest.mark.slow) for s in range(115, 160))]


@pytest.mark.parametrize("seed", SEEDS)
def test_stored_plans_give_the_right_values(seed):
    model, feed = random_model(seed, 20), {"x": signal(33, 8)}
    annotate(model, shapes={"x": (33, 8)})
    for wanted, got in zip(run(model, feed), run_stored_plan(model, feed), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_constants_and_outputs_that_are_inputs():
    text = """g (float[4] x) => (float[4] y, float[4] x) {
        c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>()
        v = Identity(c)
        y = Add(v, x)
    }"""
    model, x = parse(text), signal(4)
    annotate(model)
    np.testing.assert_array_equal(run_stored_plan(model, {"x": x}), run(model, {"x": x}))


def test_a_buffer_that_ends_too_early_is_poisoned():
    model = mlp()
    plan = annotate(model, shapes={"x": (5, 32)})
    (scope,) = plan.scopes
    early = replace(scope.buffers[0], last_step=2)
    wrong = replace(plan, scopes=(replace(scope, buffers=(early, *scope.buffers[1:])),))
    model.metadata_props[PLAN_KEY] = wrong.to_json()
    assert np.isnan(run_stored_plan(model, {"x": signal(5, 32)})[0]).all()


def test_other_sizes_and_other_graphs_are_refused():
    model = mlp()
    annotate(model, shapes={"x": (5, 32)})
    with pytest.raises(InputError, match=r"shape \(5, 32\)"):
        run_stored_plan(model, {"x": signal(6, 32)})
    model.graph[1].op_type = "Sigmoid"
    with pytest.raises(InputError, match="no longer matches"):
        run_stored_plan(model, {"x": signal(5, 32)})
