"""Tied weights in the branches of a merged decoder, and at further sizes."""

import numpy as np

from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import WeightsPass
from tests.helpers import assert_same_outputs, parse, weight

TABLE = weight("table", (4096, 256))


def merged():
    branch = (
        "{0} () => (float[T,4096] {0}y) {{ {0}x = Gather(table, ids)  {0}y = MatMul({0}x, head) }}"
    )
    text = f"""g (int64[T] ids, bool[1] switch) => (float[T,4096] y) {{
        y = If(switch) <then_branch = {branch.format("a")}, else_branch = {branch.format("b")}>
    }}"""
    return parse(text, {"table": TABLE, "head": TABLE.T.copy()})


def tied(*further_tokens):
    model, further = merged(), (Sizes({"ids": (n,), "switch": (1,)}) for n in further_tokens)
    WeightsPass.for_goal(Goal(Sizes({"ids": (2000,), "switch": (1,)}), also_at=(*further,)))(model)
    return model


def test_branches_share_one_copy():
    result = tied(1)
    assert len(result.graph.initializers) == 1
    feeds = [{"ids": np.arange(n), "switch": np.array([n > 1])} for n in (1, 9)]
    assert_same_outputs(merged(), result, feeds)


def test_a_few_rows_cannot_afford_to_pack_the_matrix_on_each_run():
    assert len(tied(4).graph.initializers) == 2
