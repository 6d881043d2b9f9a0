import dataclasses

import onnx_ir as ir
import pytest

from onnx_memopt.ops import scratch
from onnx_memopt.passes.buffer_share import BufferSharePass
from onnx_memopt.passes.inplace_inferer import GRANTS_KEY, InplaceInfererPass
from onnx_memopt.plan.records import PLAN_KEY, Pair, Plan, read_plan
from onnx_memopt.validate.plan_check import check_plan
from tests.helpers import parse
from tests.plan_helpers import annotate, node_making, random_model

TENSOR = 16 * 16 * 4


def chain():
    text = """g (float[16, 16] x) => (float[16, 16] y) {
        a = MatMul(x, w)
        b = Relu(a)
        c = Flatten(b)
        d = MatMul(c, w)
        e = MatMul(d, w)
        y = Tanh(e)
    }"""
    return parse(text, {"w": (16, 16)})


def checked(model, **goal):
    plan = annotate(model, **goal)
    check_plan(model, plan)
    return plan


def test_pairs_join_into_buffers_that_share_offsets():
    model = chain()
    plan = checked(model)
    first, middle, last = plan.scopes[0].buffers
    assert (first.values, middle.values, last.values) == (("a", "b", "c"), ("d",), ("e", "y"))
    assert first.offset == last.offset != middle.offset
    assert plan.arena_bytes == plan.lower_bound_bytes == 2 * TENSOR
    assert list(model.metadata_props) == [PLAN_KEY]


def test_alone_it_gives_each_value_a_buffer():
    model = chain()
    BufferSharePass()(model)
    check_plan(model, read_plan(model))
    assert len(read_plan(model).scopes[0].buffers) == 6


def test_a_second_call_changes_nothing():
    model = chain()
    plan = annotate(model)
    assert not BufferSharePass()(model).modified
    assert read_plan(model) == plan == annotate(model)


def test_pairs_granted_for_an_earlier_graph_are_dropped():
    model = chain()
    InplaceInfererPass()(model)
    node_making(model, "e").replace_input_with(1, node_making(model, "a").outputs[0])
    BufferSharePass()(model)
    assert read_plan(model).scopes[0].pairs == ()


def test_a_forged_pair_is_dropped():
    model = chain()
    InplaceInfererPass()(model)
    grants = Plan.from_json(model.metadata_props[GRANTS_KEY])
    scope = dataclasses.replace(grants.scopes[0], pairs=(Pair(3, 9, 9, "overwrite"),))
    model.metadata_props[GRANTS_KEY] = dataclasses.replace(grants, scopes=(scope,)).to_json()
    BufferSharePass()(model)
    assert read_plan(model).scopes[0].pairs == ()


def test_a_body_arena_is_scratch_of_its_node():
    text = """g (float[16, 16] x, bool flag) => (float[16, 16] y) {
        y = If(flag) <
            then_branch = t() => (float[16, 16] q) { p = MatMul(x, x)\nq = MatMul(p, x) },
            else_branch = e() => (float[16, 16] r) { r = Neg(x) }>
    }"""
    main, then, otherwise = checked(parse(text)).scopes
    assert (then.owner.attribute, then.arena_bytes) == ("then_branch", 2 * TENSOR)
    assert otherwise.arena_bytes == TENSOR
    assert [(s.name, s.size_bytes) for s in main.scratch] == [("bodies", 2 * TENSOR)]
    assert main.arena_bytes == 3 * TENSOR


@pytest.mark.parametrize(("until", "last_step"), [(None, 1), ("back", 3), ("missing", 5)])
def test_scratch_lives_until_the_named_node(until, last_step):
    scratch.register_scratch("Relu", lambda call: 5 * TENSOR, until=until)
    model = chain()
    node_making(model, "d").name = "back"
    plan = checked(model)
    assert [(s.first_step, s.last_step) for s in plan.scopes[0].scratch] == [(1, last_step)]
    assert plan.arena_bytes == (7 if until else 6) * TENSOR


def test_what_cannot_be_sized_is_listed():
    text = """g (float[4] x, string[2] words) => (float[?] y, string[2] same, float[4] z) {
        list = SequenceConstruct(x, x)
        y = ConcatFromSequence<axis = 0>(list)
        same = Identity(words)
        odd = local.Unknown(x)
        z = local.Twice(odd)
    }
    <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }"""
    scope = checked(parse(text)).scopes[0]
    assert {"list", "same", "odd"} <= set(scope.unsized)
    assert scope.unsized_scratch == (4,)


def test_a_graph_without_nodes():
    assert checked(parse("g (float[4] x) => (float[4] x) { }")).arena_bytes == 0


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_pass_the_checker(seed):
    plan = checked(random_model(seed), shapes={"x": (seed % 5, 8)})
    assert plan.scopes[0].pairs


@pytest.mark.slow
def test_a_very_long_chain():
    value = source = ir.val("x", ir.DataType.FLOAT, ir.Shape([16]))
    nodes = []
    for index in range(20_000):
        nodes.append(ir.node(("Relu", "Identity", "Sign")[index % 3], [value]))
        value = nodes[-1].outputs[0]
    model = ir.Model(
        ir.Graph([source], [value], nodes=nodes, opset_imports={"": 18}), ir_version=10
    )
    assert checked(model).arena_bytes == 128
