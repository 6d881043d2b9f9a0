"""What the pipeline does when a pass is wrong, slow, useless or broken."""

import re

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import ValidationError, optimize, passes
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.tile import offers
from onnx_memopt.units import MIB
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.race import Race
from onnx_memopt.validate.reference import Check, Reference
from tests.files import MLP, SQUEEZED, proto
from tests.helpers import assert_same_outputs, signal
from tests.tiling import count_scans

FEEDS = [{"x": signal(1031, 8)}]
SINE = proto(MLP.replace("Tanh", "Sin"))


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
    """Let the real pass make its changes before the search, and then the fault."""
    step = "canonicalise" if issubclass(pass_class, SearchPass) else "run"
    real = getattr(pass_class, step)
    monkeypatch.setattr(pass_class, step, lambda *args: (real(*args), fault(args[1]), True)[-1])


def test_a_mismatch_costs_only_the_pass_at_fault(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda model: append(model, "Identity"))
    plant(monkeypatch, passes.ShrinkMemoryPass, lambda m: append(m, "Mul", np.float32(1.01)))
    result = optimize(proto(), budget=1, max_slowdown=100, measure=False)
    message = r"the pass 'shrink-memory' was left out: .* output 'y' differs by .* 0.01 of its"
    assert any(re.match(message, note) for note in result.report.notes)
    assert {one.name for one in result.report.passes if one.changed} >= {"weights", "tile"}
    assert_same_outputs(proto(), result.to_proto(), FEEDS)


def test_a_mismatch_costs_only_the_loop_at_fault(monkeypatch):
    blocks = " ".join(
        f"a{i} = MatMul(x{i}, up{i}) b{i} = Tanh(a{i}) c{i} = MatMul(b{i}, down{i})"
        f" x{i + 1} = CumSum<reverse = 1>(c{i}, zero)"
        for i in range(3)
    )
    widths = dict(enumerate((1024, 256, 1024)))
    model = proto(
        f"g (float[N, 8] x0) => (float[N, 8] x3) <int64 zero = {{0}}> {{ {blocks} }}",
        {f"up{i}": (8, n) for i, n in widths.items()}
        | {f"down{i}": (n, 8) for i, n in widths.items()},
    )
    real = offers.apply_region

    def wrong_in_the_middle(model, timeline, shapes, region, *args, **options):
        is_middle = any(node.outputs[0].name == "b1" for node in region.placements)
        real(model, timeline, shapes, region, *args, **options)
        for node in model.graph.all_nodes():
            if is_middle and node.outputs[0].name.startswith("b1/"):
                node.op_type = "Sin"

    monkeypatch.setattr(offers, "apply_region", wrong_in_the_middle)
    result = optimize(
        model, dims={"N": 4096}, passes="tile", budget=1, max_slowdown=100, measure=False
    )
    (note,) = (note for note in result.report.notes if "dropped" in note)
    assert note.startswith("one rewrite of 'tile' (3 nodes into a loop") and "'x3' differs" in note
    assert count_scans(result.model) == 2
    assert_same_outputs(model, result.to_proto(), [{"x0": signal(1031, 8)}])


def test_a_wrong_option_costs_only_its_pass(monkeypatch):
    def wrong(self, analysed):
        return [lambda: (append(analysed.model, "Mul", np.float32(1.01)), ["planted"])[1]]

    monkeypatch.setattr(passes.SchedulePass, "options", wrong)
    found = optimize(proto(), recipe="1,schedule:1", dims={"N": 8192}, measure=False)
    assert found.report.notes[0].startswith("the pass 'schedule' was left out")
    assert count_scans(found.model) == 1
    assert_same_outputs(proto(), found.to_proto(), FEEDS)


def test_nothing_is_written_if_not_even_the_unchanged_graph_matches(monkeypatch):
    monkeypatch.setattr(Reference, "check", lambda *args, **options: Check(problem="it is off"))
    with pytest.raises(ValidationError, match=r"differs from itself.*it is off"):
        optimize(proto(), passes="no-pattern", measure=False)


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
def test_a_pass_whose_result_fails_anywhere_is_left_out(monkeypatch, fault, problem):
    plant(monkeypatch, passes.SchedulePass, lambda model: append(model, *fault))
    report = optimize(proto(), dims={"N": 64}, passes="schedule", measure=False).report
    assert not report.rewritten
    assert f"'schedule' was left out: after it, it {problem}" in report.notes[0]


def test_a_pass_that_breaks_down_is_left_out_with_a_note(monkeypatch):
    def half_done(model):
        append(model, "Neg")
        raise KeyError("lost")

    monkeypatch.delenv("ONNX_MEMOPT_DEBUG")
    plant(monkeypatch, passes.WeightsPass, half_done)
    result = optimize(proto(), **SQUEEZED)
    (broken,) = (one for one in result.report.passes if one.failed)
    assert broken.name == "weights" and "KeyError: 'lost'" in broken.notes[0]
    assert result.report.rewritten
    assert_same_outputs(proto(), result.to_proto(), [{"x": signal(1031, 8)}])


def test_a_rewrite_that_does_not_help_is_undone(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda m: append(m, "Tile", np.array([1, 256])))
    result = optimize(proto(), passes="weights,buffer-share", max_slowdown=100, verify=False)
    assert not result.report.rewritten and "above the original" in result.report.notes[0]
    assert result.to_proto().graph == proto().graph
    assert result.plan.matches(result.model)


def scripted(monkeypatch, peaks_mib, races, **options):
    """The real passes, with the given figures for the results in turn. The original's is 1,000."""
    peaks, races = iter(peaks_mib), iter(races)

    def run_original(self, *args):
        self.measurement = Measurement(1000 * MIB, 1.0, 0)

    def check(*_, measure, limit):
        if not measure:
            return Check()
        return Check(Measurement(next(peaks) * MIB, 1.0, 0), race=Race(*next(races), 1.0, 1.0, 3))

    monkeypatch.setattr(Reference, "_try", run_original)
    monkeypatch.setattr(Reference, "check", check)
    result = optimize(SINE, dims={"N": 30_000}, verify=False, **options)
    assert next(peaks, None) is None
    return result


def unchecked(**options):
    return optimize(SINE, dims={"N": 30_000}, verify=False, measure=False, **options)


def test_the_time_is_that_of_the_race(monkeypatch):
    report = scripted(monkeypatch, [20], [(0.9, 0.8, 1.0)]).report
    assert report.after.seconds / report.before.seconds == 0.9
    row = report.frontier[report.chosen_row]
    assert (row.time_ratio, row.is_measured, report.notes) == (0.9, True, ())


@pytest.mark.parametrize(("limit", "race"), [(None, (1.45, 1.4, 1.6)), (1.1, (1.2, 1.05, 1.4))])
def test_without_a_clear_breach_the_clock_changes_no_byte(monkeypatch, limit, race):
    result = scripted(monkeypatch, [20], [race], max_slowdown=limit)
    assert result.to_proto() == unchecked(max_slowdown=limit).to_proto()


def test_a_peak_far_from_its_estimate_is_said_and_replaces_nothing(monkeypatch):
    result = scripted(monkeypatch, [100], [(1, 1, 1)])
    assert re.match(
        "the estimate was wrong: a result peaked at 100 MiB, not", result.report.notes[0]
    )
    assert result.to_proto() == unchecked().to_proto()


def test_a_clear_breach_of_the_limit_replaces_the_pick_and_says_by_how_much(monkeypatch):
    report = scripted(monkeypatch, [20, 200], [(1.8, 1.7, 1.9), (1, 1, 1)]).report
    assert report.after.peak_bytes == 200 * MIB
    assert re.search(r"estimate was wrong.* took 1.80 times the time, not \d", report.notes[0])
    rejected = next(row for row in report.frontier if row.peak_bytes == 20 * MIB)
    assert rejected.is_measured and rejected.flags[0] == "--recipe"
    assert unchecked(recipe=rejected.flags[1]).to_proto() == unchecked().to_proto()


def test_a_second_breach_leaves_the_graph_as_it_was(monkeypatch):
    report = scripted(monkeypatch, [20, 200], [(1.8, 1.7, 1.9)] * 2).report
    assert not report.rewritten and "written as it was" in report.notes[1]


def test_a_recipe_that_was_asked_for_is_held_to_no_limit(monkeypatch):
    assert scripted(monkeypatch, [20], [(3, 3, 3)], recipe="1").report.rewritten


def test_a_breach_of_the_budget_takes_a_leaner_recipe(monkeypatch):
    first = unchecked(budget="300MiB").report.after.estimated_peak_bytes
    report = scripted(monkeypatch, [500, 95], [(1, 1, 1)] * 2, budget="300MiB").report
    assert report.budget_met and report.after.estimated_peak_bytes < first
    assert "peaked at 500 MiB, not" in report.notes[0]
