import onnx_ir as ir
import pytest

from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import RematerializePass, TilePass
from onnx_memopt.search.search import Search
from tests.random_models import random_model


@pytest.mark.parametrize("seed", range(3))
def test_trying_a_plan_leaves_its_model_as_it_was(seed):
    goal = Goal(Sizes({"x": (16, 384, 8)}), budget_bytes=1, max_slowdown=100)
    plan = Search(random_model(seed), goal, [TilePass(), RematerializePass()]).pick(goal).plan
    before = ir.to_proto(plan.round.model)
    first, second = (ir.to_proto(plan.build()) for _ in range(2))
    assert first == second != before == ir.to_proto(plan.round.model)
