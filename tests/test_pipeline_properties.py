"""Whatever the graph, the whole pipeline keeps its values and writes a valid plan."""

import onnx_ir as ir
import pytest

from onnx_memopt import optimize
from onnx_memopt.modelio import load_model, to_proto
from onnx_memopt.validate.plan_check import check_plan
from tests.helpers import assert_same_outputs
from tests.random_models import feeds, random_model

# The passes plan for a size at which every rewrite pays; the results then run at small ones.
TARGET = {"x": (16, 384, 8)}
UNCHECKED = {"verify": False, "measure": False}
SQUEEZE = {"budget": "1MiB", "max_slowdown": 100}


def seeds(quick, slow):
    marked = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow)]
    return [*range(quick), *marked]


def check(original, result):
    """Returns the result as it is stored."""
    stored = to_proto(result.model)
    assert_same_outputs(original, stored, feeds())
    check_plan(load_model(stored), result.plan)
    assert list(stored.graph.input) == list(original.graph.input)
    assert list(stored.graph.output) == list(original.graph.output)
    return stored


@pytest.mark.parametrize("seed", seeds(2, 6))
def test_squeezed(seed):
    original = ir.to_proto(random_model(seed))
    stored = check(original, optimize(original, shapes=TARGET, **SQUEEZE, **UNCHECKED))
    assert stored.graph.node != original.graph.node


@pytest.mark.parametrize("seed", seeds(1, 1))
def test_a_result_can_be_optimised_again(seed):
    original = ir.to_proto(random_model(100 + seed, steps=8))
    once = check(original, optimize(original, shapes=TARGET, **UNCHECKED))
    check(original, optimize(once, shapes=TARGET, **SQUEEZE, **UNCHECKED))


@pytest.mark.parametrize("seed", seeds(2, 4))
def test_without_tiling(seed):
    """Tiling leaves the other passes little to do."""
    original = ir.to_proto(random_model(200 + seed))
    check(original, optimize(original, shapes=TARGET, skip="tile", **SQUEEZE, **UNCHECKED))


@pytest.mark.slow
def test_the_same_model_gives_the_same_bytes():
    original = ir.to_proto(random_model(300, steps=6))
    first, second = (
        to_proto(optimize(original, shapes=TARGET, **SQUEEZE, **UNCHECKED).model) for _ in range(2)
    )
    assert first.SerializeToString() == second.SerializeToString()
