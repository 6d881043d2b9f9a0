"""What the pipeline does when a pass is wrong, slow, useless or broken."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import ValidationError, optimize, passes
from onnx_memopt.goal import Goal
from onnx_memopt.modelio import load_model
from onnx_memopt.pipeline import attempts
from onnx_memopt.pipeline.catalogue import PASSES
from onnx_memopt.pipeline.stages import Draft
from onnx_memopt.report.summary import PassReport
from onnx_memopt.units import MIB
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.reference import Check
from tests.files import SQUEEZED, proto
from tests.helpers import assert_same_outputs, parse, signal

REWRITES = [entry for entry in PASSES if entry.kind != "annotate"]


def append(model, op_type, *operands):
    """Send the first output through one more node."""
    old = model.graph.outputs[0]
    name, old.name = old.name, f"{old.name}_before_{len(model.graph)}"
    constants = [ir.node("Constant", [], {"value": ir.tensor(array)}) for array in operands]
    node = ir.node(op_type, [old, *(constant.outputs[0] for constant in constants)])
    model.graph.extend([*constants, node])
    model.graph.outputs[0] = node.outputs[0]
    node.outputs[0].name = name


def plant(monkeypatch, pass_class, fault):
    """Let the real pass run, and then the fault."""
    real = pass_class.run
    monkeypatch.setattr(pass_class, "run", lambda *args: (real(*args), fault(args[1]), True)[-1])


def test_a_mismatch_names_the_output_the_error_and_the_pass(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda model: append(model, "Identity"))
    plant(monkeypatch, passes.ShrinkMemoryPass, lambda m: append(m, "Mul", np.float32(1.01)))
    message = r"after the pass 'shrink-memory', output 'y' differs by .* 0.01 of its largest"
    with pytest.raises(ValidationError, match=message):
        optimize(proto(), budget=1, max_slowdown=100, measure=False)


@pytest.mark.slow
def test_a_given_tolerance_lets_a_mismatch_through(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda m: append(m, "Mul", np.float32(1.01)))
    report = optimize(proto(), passes="weights", rtol=0.02, measure=False).report
    assert report.largest_error == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (("Reshape", np.array([64, 8])), "does not run at 47x8"),
        pytest.param(("NoSuchOperator",), "does not load", marks=pytest.mark.slow),
    ],
)
def test_a_result_that_fails_anywhere_is_refused(monkeypatch, fault, problem):
    plant(monkeypatch, passes.SchedulePass, lambda model: append(model, *fault))
    with pytest.raises(ValidationError, match=f"'schedule', it {problem}"):
        optimize(proto(), dims={"N": 64}, passes="schedule", measure=False)


def test_a_pass_that_breaks_down_is_left_out_with_a_note(monkeypatch):
    def half_done(model):
        append(model, "Neg")
        raise KeyError("lost")

    monkeypatch.delenv("ONNX_MEMOPT_DEBUG")
    plant(monkeypatch, passes.WeightsPass, half_done)
    result = optimize(proto(), **SQUEEZED)
    broken, *others = result.report.passes
    assert broken.failed and "KeyError: 'lost'" in broken.notes[0]
    assert result.report.rewritten and not any(one.failed for one in others)
    assert_same_outputs(proto(), result.to_proto(), [{"x": signal(1031, 8)}])


def test_a_rewrite_that_does_not_help_is_undone(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda m: append(m, "Tile", np.array([1, 256])))
    result = optimize(proto(), passes="weights,buffer-share", max_slowdown=100, verify=False)
    assert not result.report.rewritten and "no better" in result.report.notes[0]
    assert result.to_proto().graph == proto().graph
    assert result.plan.matches(result.model)


def measured(peak_mib, seconds, cpu_seconds=None):
    return Measurement(peak_mib * MIB, seconds, 0, cpu_seconds or seconds, 3)


class Script:
    """Stands in for the passes, the bench and the runs: each new rewrite gets the next figures."""

    measurement = measured(1000, 1.0)
    outputs, target = {}, None

    def __init__(self, monkeypatch, figures, timed_again=None, estimates_mib=(1, 1)):
        estimates = (SimpleNamespace(peak_bytes=mib * MIB) for mib in estimates_mib)
        monkeypatch.setattr(attempts, "estimate_peak", lambda *args: next(estimates))
        self.figures, self.timed_again, self.goals = list(figures), timed_again, []
        monkeypatch.setattr(attempts, "run_passes", self.run_passes)
        self.stage_model = self.discard_model = lambda *args: None
        self.remeasure = lambda: self.measurement

    def run_passes(self, original, goal, entries, progress):
        self.goals.append((goal, [entry.name for entry in entries]))
        model = parse(f"g (float x) => (float y) {{ y = Elu<alpha = {len(self.goals)}.0>(x) }}")
        return Draft(model, [PassReport("tile", changed=True)]) if entries else Draft(original)

    def check(self, model_file):
        self.last = self.figures.pop(0)
        return Check(self.last)

    def measure(self, model_file, trial):
        return self.timed_again or self.last

    def best(self, **goal):
        self.trials = attempts.Trials(load_model(proto()), Goal(**goal), self, self, lambda _: None)
        return self.trials.best(REWRITES).check.measurement


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (measured(100, 1.15), None),
        (measured(100, 2), measured(100, 1)),
        (measured(100, 2, 1), None),
    ],
    ids=["within noise", "once only", "a busy machine"],
)
def test_timing_noise_drops_nothing(monkeypatch, first, again):
    script = Script(monkeypatch, [first], again)
    assert script.best().peak_bytes == 100 * MIB
    assert len(script.goals) == 1


def test_a_slow_result_is_searched_again_with_less_time(monkeypatch):
    script = Script(monkeypatch, [measured(100, 1.5), measured(200, 1.05)])
    assert script.best().peak_bytes == 200 * MIB
    assert [goal.max_slowdown for goal, _ in script.goals] == pytest.approx([1.1, 1.02])
    assert [goal.tile_growth for goal, _ in script.goals] == [1, 3]
    assert "peaks at 100 MiB took 1.50 times the time" in script.trials.notes[0]


def test_when_every_search_is_slow_the_free_passes_remain(monkeypatch):
    script = Script(monkeypatch, [*[measured(100, 1.5)] * 3, measured(600, 1.0)])
    assert script.best().peak_bytes == 600 * MIB
    assert script.goals[-1][1] == ["weights", "shrink-memory", "schedule", "no-pattern"]


def test_a_missed_budget_is_searched_again_and_the_leanest_is_kept(monkeypatch):
    script = Script(monkeypatch, [measured(600, 1), measured(490, 1)])
    assert script.best(budget_bytes=500 * MIB).peak_bytes == 490 * MIB
    assert script.goals[1][0].budget_bytes < 500 / 600 * 500 * MIB
    script = Script(monkeypatch, [measured(600, 1), measured(550, 1), measured(570, 1)])
    assert script.best(budget_bytes=500 * MIB).peak_bytes == 550 * MIB


def test_a_result_that_is_only_faster_is_kept(monkeypatch):
    faster = dataclasses.replace(Script.measurement, seconds=0.5, cpu_seconds=0.5)
    assert Script(monkeypatch, [faster]).best() == faster


@pytest.mark.parametrize(
    ("bolder", "estimates_mib", "kept_mib"),
    [
        (measured(200, 1.05), (600, 200), 200),
        (measured(200, 1.15), (600, 200), 600),
        (None, (600, 550), 600),
    ],
    ids=["within the limit", "only within noise", "hardly leaner"],
)
def test_time_that_was_won_is_spent_on_a_leaner_result(
    monkeypatch, bolder, estimates_mib, kept_mib
):
    script = Script(monkeypatch, [measured(600, 0.6), bolder], estimates_mib=estimates_mib)
    assert script.best().peak_bytes == kept_mib * MIB
    assert script.goals[1][0].max_slowdown == pytest.approx(1.6)
