from dataclasses import replace

import pytest

from onnx_memopt.errors import ValidationError
from onnx_memopt.plan.records import Pair
from onnx_memopt.validate.plan_check import check_plan
from tests.helpers import parse
from tests.plan_helpers import annotate

TEXT = """g (float[16, 16] x, bool flag) => (float[16, 16] early, float[16, 16] y) {
    early = Neg(x)
    a = MatMul(x, x)
    v = Identity(a)
    b = Relu(a)
    c = Softmax<axis = 0>(b)
    y = If(flag) <
        then_branch = t() => (float[16, 16] p) { p = Add(v, c) },
        else_branch = e() => (float[16, 16] q) { q = Neg(c) }>
}"""


def change(scope, name, **fields):
    buffers = [replace(b, **fields) if name in b.values else b for b in scope.buffers]
    return replace(scope, buffers=tuple(buffers))


def offset(scope, name):
    return next(buffer.offset for buffer in scope.buffers if name in buffer.values)


def overwrite_under_a_live_view(scope):
    joined = change(scope, "a", values=("a", "v", "b", "c"))
    buffers = tuple(buffer for buffer in joined.buffers if buffer.values != ("b", "c"))
    return replace(scope, buffers=buffers, pairs=(*scope.pairs, Pair(3, 0, 0, "overwrite")))


def with_pair(*pair):
    return lambda scope: replace(scope, pairs=(*scope.pairs, Pair(*pair)))


FAULTS = {
    "overwritten, then read": overwrite_under_a_live_view,
    "overlaps itself": lambda s: change(s, "b", offset=offset(s, "a")),
    "an output is overwritten": lambda s: change(s, "early", offset=offset(s, "a")),
    "too little room": lambda s: change(s, "a", size_bytes=64),
    "'early' has too little room": lambda s: change(s, "early", values=()),
    "not aligned": lambda s: change(s, "early", offset=4),
    "leaves the arena": lambda s: change(s, "a", offset=s.arena_bytes),
    "after its stated end": lambda s: change(s, "a", last_step=3),
    "runs before its input": lambda s: replace(s, order=(0, 2, 1, 3, 4, 5)),
    "the order is not whole": lambda s: replace(s, order=(0, 1)),
    "not declared": with_pair(1, 0, 0, "overwrite"),
    "from another buffer": with_pair(0, 0, 0, "overwrite"),
    "scratch 'scratch' of Softmax": lambda s: replace(s, scratch=s.scratch[1:]),
    "scratch 'bodies' of If": lambda s: replace(s, scratch=s.scratch[:1]),
}


@pytest.fixture(scope="module")
def planned():
    model = parse(TEXT)
    plan = annotate(model)
    check_plan(model, plan)
    return model, plan


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found(planned, fault):
    model, plan = planned
    broken = replace(plan, scopes=(FAULTS[fault](plan.scopes[0]), *plan.scopes[1:]))
    with pytest.raises(ValidationError, match=fault):
        check_plan(model, broken)


def test_bodies_are_checked(planned):
    model, plan = planned
    main, then, otherwise = plan.scopes
    with pytest.raises(ValidationError, match="'p' has too little room"):
        check_plan(model, replace(plan, scopes=(main, change(then, "p", size_bytes=4), otherwise)))
    with pytest.raises(ValidationError, match="a subgraph has no plan"):
        check_plan(model, replace(plan, scopes=(main, then)))


def test_a_plan_of_another_graph_is_refused(planned):
    with pytest.raises(ValidationError, match="another graph"):
        check_plan(parse(TEXT.replace("Relu", "Tanh")), planned[1])
