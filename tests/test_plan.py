import contextlib
import json

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_memopt.errors import InputError, ValidationError
from onnx_memopt.modelio import load_model, save_model
from onnx_memopt.plan.fingerprint import fingerprint
from onnx_memopt.plan.records import Plan, read_plan
from onnx_memopt.validate.plan_check import check_plan
from tests.helpers import parse
from tests.plan_helpers import annotate

TEXT = """g (float[n, 64] x, bool flag) => (float[?, ?] y) {
    a = MatMul(x, w)
    b = LeakyRelu<alpha = 0.1>(a)
    c = Reshape(b, target)
    y = If(flag) <
        then_branch = t() => (float[?, ?] p) { p = Abs(c) },
        else_branch = e() => (float[?, ?] q) { q = Neg(c) }>
}"""


def build(text=TEXT, **weights):
    return parse(text, {"w": (64, 64), "target": np.array([-1, 8]), **weights})


MODEL = build()
PLAN = annotate(MODEL)


def test_a_plan_reads_back_from_both_kinds_of_model():
    assert read_plan(ir.to_proto(MODEL)) == Plan.from_json(PLAN.to_json()) == PLAN
    assert read_plan(build()) is None


@pytest.mark.parametrize("external_data", [False, True])
def test_the_fingerprint_survives_saving(tmp_path, external_data):
    model = build()
    model.graph[1].attributes["alpha"] = ir.AttrFloat32("alpha", 0.1)  # Not yet rounded.
    annotate(model)
    save_model(model, tmp_path / "m.onnx", external_data=external_data)
    for loaded in load_model(tmp_path / "m.onnx"), ir.load(tmp_path / "m.onnx"):
        check_plan(loaded, read_plan(loaded))


def test_the_fingerprint_reads_no_large_weight():
    model = build()
    unreadable = ir.LazyTensor(lambda: pytest.fail("read"), ir.DataType.FLOAT, ir.Shape([64, 64]))
    model.graph.initializers["w"].const_value = unreadable
    assert PLAN.matches(model)


@pytest.mark.parametrize(
    "other",
    [
        build(TEXT.replace("0.1", "0.2")),
        build(TEXT.replace("Abs(c)", "Abs(a)")),
        build(TEXT.replace("Neg", "Exp")),
        build(target=np.array([-1, 4])),
        build(w=(64, 32)),
    ],
)
def test_the_fingerprint_notices_changes(other):
    assert fingerprint(other) != PLAN.fingerprint


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ('{"version": 2}', "version is 2"),
        ('{"version": true}', "version is True"),
        ('{"version": 1}', "fingerprint is missing"),
        (PLAN.to_json().replace('"offset":0', '"offset":0.0'), "offset: expected int"),
        (PLAN.to_json().replace('"offset":0', '"offset":-64'), "outside its arena"),
        (PLAN.to_json().replace('"view"', '"alias"'), "expected view or overwrite"),
        (PLAN.to_json().replace("[0,1,2,3]", "[0,1,2,2]"), "each node once"),
        (PLAN.to_json().replace('"scope":0', '"scope":1'), "does not follow"),
    ],
    ids=range(10),
)
def test_a_bad_plan_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        Plan.from_json(text)


def test_fields_of_later_releases_are_ignored():
    assert Plan.from_json(json.dumps({**json.loads(PLAN.to_json()), "more": 1})) == PLAN


def places(item):
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    for key in keys:
        yield item, key
        yield from places(item[key])


junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | st.text("ab"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(-1, 6) | junk, st.booleans())
def test_a_damaged_plan_raises_only_our_errors(where, value, delete):
    stored = json.loads(PLAN.to_json())
    found = list(places(stored))
    holder, key = found[where % len(found)]
    holder[key] = value
    if delete and value is None:
        del holder[key]
    with contextlib.suppress(InputError, ValidationError):
        plan = Plan.from_json(json.dumps(stored))
        assert Plan.from_json(plan.to_json()) == plan
        check_plan(MODEL, plan)
