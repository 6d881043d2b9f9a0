"""Which recipe the search picks, and what that recipe builds."""

import re
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import InputError
from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import replace_node
from onnx_memopt.passes import (
    HalfWeightsPass,
    NoPatternPass,
    RematerializePass,
    SchedulePass,
    StoredFiltersPass,
    TilePass,
    WeightsPass,
)
from onnx_memopt.search.offers import Proposer
from onnx_memopt.search.recipe import Choice, Recipe
from onnx_memopt.search.search import Search
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB
from tests.files import MLP, ROOT, normalised_cnn
from tests.halves import parse_exact
from tests.helpers import parse
from tests.random_models import random_model

PASSES = (WeightsPass, TilePass, RematerializePass, SchedulePass, StoredFiltersPass, NoPatternPass)


def searched(model, shapes, **goal):
    goal = Goal(Sizes(shapes), **goal)
    return Search(model, goal, [each() for each in PASSES]), goal


def mlp(rows, middle="Tanh("):
    model = parse(MLP.replace("Tanh(", middle), {"up": (8, 1024), "down": (1024, 8)})
    return searched(model, {"x": (rows, 8)})


def cnn():
    return searched(ir.from_proto(normalised_cnn()), {"x": (1, 1, 1024, 1024)})


def passes_in(recipe):
    return [rewrite.pass_name for rewrite in recipe.rewrites]


def test_wide_rows_get_one_loop_and_nothing_else():
    search, goal = mlp(65536)
    picked = search.pick(goal)
    assert re.fullmatch(r"tile: 3 nodes into a loop of \d+ tiles", str(picked.recipe))
    assert picked.cost.peak_bytes < 32 * MIB


def test_a_small_model_is_left_as_it_is():
    search, goal = mlp(64)
    assert search.pick(goal).recipe == Recipe()


def test_what_cannot_be_tiled_is_still_wrapped():
    search, goal = mlp(65536, "Hardmax<axis = 0>(")
    recipe = search.pick(goal).recipe
    assert recipe.wrap and not recipe.offers and passes_in(recipe) == ["no-pattern"]


def test_a_budget_that_the_model_meets_takes_no_loop():
    search, goal = mlp(65536)
    assert not search.pick(replace(goal, budget_bytes=2048 * MIB)).recipe.offers


def test_a_tied_matrix_is_a_choice_of_the_recipe():
    text = """g (int64[N] ids) => (float[N, 16384] y) {
        h = Gather(table, ids) turned = Transpose(table) y = MatMul(h, turned) }"""
    search, goal = searched(parse(text, {"table": (16384, 512)}), {"ids": (256,)})
    assert search.pick(goal).recipe.choices == (Choice("weights", 1),)


def test_the_order_is_a_choice_of_the_recipe():
    model = ir.load(ROOT / "models" / "branches.onnx")
    goal = Goal(resolve_sizes(model))
    recipe = Search(model, goal, [SchedulePass()]).pick(goal).recipe
    assert recipe.choices == (Choice("schedule", 1),)


def test_more_time_buys_a_leaner_recipe_within_each_limit():
    peaks = []
    for limit in (1.0, 2.0):
        search, goal = cnn()
        cost = search.pick(replace(goal, max_slowdown=limit, is_limit_given=True)).cost
        assert max(cost.time_ratios) <= limit
        peaks.append(cost.peak_bytes)
    assert peaks == sorted(set(peaks), reverse=True)


def test_a_recipes_cost_is_the_estimate_of_the_model_that_it_emits():
    search, goal = cnn()
    picked = search.pick(goal)
    candidates = [picked, *search.alternatives(picked, (1.0, 2.0))]
    assert any(each.recipe.wrap for each in candidates)
    for each in candidates:
        emitted = estimate_peak(search.emit(each.recipe), goal)
        assert each.cost.peak_bytes == pytest.approx(emitted.peak_bytes, rel=0.05)


def test_a_key_gives_the_same_bytes_in_a_search_that_has_tried_nothing_else():
    search, goal = cnn()
    for each in search.alternatives(search.pick(goal), (1.0, 2.0)):
        fresh = cnn()[0]
        named = fresh.recipes.named(search.recipes.key(each.recipe))
        assert fresh.candidate(named).cost == each.cost
        assert ir.to_proto(fresh.emit(named)) == ir.to_proto(search.emit(each.recipe))


@pytest.mark.parametrize("key", ["", "x", "999", "0,tile:1", "0,no-pattern:9", "0,other:1", "-1"])
def test_a_key_that_names_no_recipe_is_refused(key):
    with pytest.raises(InputError, match="there is no recipe"):
        mlp(65536)[0].recipes.named(key)


@pytest.mark.parametrize("seed", range(3))
def test_searching_and_emitting_leave_every_model_as_it_was(seed):
    model = random_model(seed)
    given = ir.to_proto(model)
    search, goal = searched(model, {"x": (16, 384, 8)}, budget_bytes=1, max_slowdown=100)
    rounds = [ir.to_proto(each.analysed.model) for each in search.recipes.rounds]
    recipe = search.pick(goal).recipe
    first, second = (ir.to_proto(search.emit(recipe)) for _ in range(2))
    assert first == second != given == ir.to_proto(model)
    assert rounds == [ir.to_proto(each.analysed.model) for each in search.recipes.rounds]


class Shortcut(Proposer):
    """Its option spares the last product, for one more small weight."""

    name = "shortcut"

    def options(self, analysed):
        def edit():
            node, builder = analysed.model.graph[-1], Builder(analysed.model)
            ones = builder.constant(np.ones((64, 512)), np.float32)
            replace_node(node, builder, builder.op("Mul", node.inputs[0], ones))
            return ["a product less"]

        return [edit]


def test_an_option_that_only_saves_time_joins_the_later_one_that_meets_the_budget():
    lines = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(12))
    text = f"g (float[T, 512] h0) => (float[T, 512] y) {{ {lines} y = MatMul(h12, w0) }}"
    model = parse_exact(text, {f"w{i}": (512, 512) for i in range(12)})
    goal = Goal(Sizes({"h0": (64, 512)}), external_data=True, max_slowdown=9)
    search = Search(model, goal, [Shortcut(), HalfWeightsPass()])
    budget_bytes = search.candidate(Recipe()).cost.peak_bytes - 2 * MIB
    recipe = search.pick(replace(goal, budget_bytes=budget_bytes)).recipe
    assert passes_in(recipe) == ["shortcut", "half-weights"]
    assert search.recipes.named(search.recipes.key(recipe)) == recipe
