"""Whatever release 0.1.0 offered still holds. That release wrote the files beside this one."""

import json
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_memopt import BudgetError, Session, read_plan
from onnx_memopt.cli import main
from onnx_memopt.errors import ValidationError
from onnx_memopt.passes import MemoryPass
from onnx_memopt.validate.plan_check import check_plan
from tests.files import run_file
from tests.helpers import signal
from tests.release import surface
from tests.release.surface import MODEL

RELEASED = json.loads((surface.FOLDER / "0.1.0.json").read_text())
WITHDRAWN = re.compile(r"(Tile|Rematerialize)Pass( has obstacles| has changed|\.declines )")
"""The manual never showed these."""


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lost(part, facts):
    """Apart from what CHANGELOG.md gives an upgrade step for."""
    released = (re.sub(r"(slowdown(=| .* ))1\.1\b", r"\1None", fact) for fact in RELEASED[part])
    return sorted(fact for fact in set(released) - set(facts) if not WITHDRAWN.match(fact))


def test_every_public_name_keeps_its_parameters_methods_and_fields():
    assert lost("python", surface.python_facts()) == []


def test_every_flag_keeps_its_kind_and_default():
    assert lost("flags", surface.flag_facts()) == []


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[pytest.mark.slow] * ("advice" in run)) for run in surface.RUNS]
)
def test_every_json_field_is_still_written(run):
    assert lost(run, surface.json_facts(run)) == []


def test_a_pass_of_ones_own_gets_the_documented_goal_and_has_notes():
    class Own(MemoryPass):
        name = "own"

        def run(self, model, goal):
            self.notes += [goal.sizes.shapes, goal.provider, goal.budget_bytes, goal.max_slowdown]
            return False

    own = Own(dims={"N": 5}, provider="cuda", budget="1KiB", max_slowdown=2)
    own(ir.load(MODEL))
    assert own.notes == [{"x": (5, 8)}, "cuda", 1024, 2]


def test_a_budget_error_says_what_would_be_enough():
    assert BudgetError(1, 2).least_bytes == 2


@pytest.mark.parametrize(
    ("flag", "code"), [("--budget=1GiB", 0), ("--shape=?", 2), ("--budget=1", 3)]
)
def test_exit_codes_of_a_run(flag, code):
    assert main([str(MODEL), "-o=out.onnx", "--no-verify", "--no-measure", flag]) == code


@pytest.mark.parametrize(
    ("error", "code"), [(ValidationError, 1), (KeyError, 70), (KeyboardInterrupt, 130)]
)
def test_exit_codes_of_a_failure(error, code, monkeypatch):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.delenv("ONNX_MEMOPT_DEBUG")
    monkeypatch.setattr("onnx_memopt.pipeline.optimize.optimize", fail)
    assert main([str(MODEL), "-o=out.onnx"]) == code


def test_a_stored_plan_opens_whole_and_matches_its_graph():
    model = ir.load(MODEL)
    plan = read_plan(model)
    assert len(plan.scopes) > 1 and plan.matches(model)
    assert plan == read_plan(onnx.load(MODEL))
    stored, again = json.loads(model.metadata_props["onnx_memopt.plan"]), json.loads(plan.to_json())
    assert_holds(again, stored)
    check_plan(model, plan)


def assert_holds(whole, part):
    if isinstance(part, dict):
        for key in part:
            assert_holds(whole[key], part[key])
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == part


@pytest.mark.parametrize("rows", [1, 1031, 65536])
def test_a_stored_plan_runs_in_a_session(rows):
    session, feed = Session(MODEL), {"x": signal(rows, 8)}
    np.testing.assert_allclose(session.run(None, feed), run_file(MODEL, feed), atol=1e-6)
