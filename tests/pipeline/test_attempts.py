"""What the pipeline does when a pass is wrong, slow, useless or broken."""

import re
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import ValidationError, optimize, passes
from onnx_memopt.goal import Goal
from onnx_memopt.passes.search import Search
from onnx_memopt.passes.tile import offers
from onnx_memopt.units import MIB
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.race import Race
from onnx_memopt.validate.reference import Check, Reference
from tests.files import MLP, SQUEEZED, proto
from tests.helpers import assert_same_outputs, signal
from tests.tiling import count_scans

FEEDS = [{"x": signal(1031, 8)}]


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


def scripted(monkeypatch, peaks_mib, races, **options):
    """The real passes, with the given figures for the results in turn. The original's is 1,000."""
    peaks, races = iter(peaks_mib), iter(races)

    def run_original(self, *args):
        self.measurement = Measurement(1000 * MIB, 1.0, 0)

    monkeypatch.setattr(Reference, "_try", run_original)

    def check(*_, measure, limit):
        race = Race(*next(races), 1.0, 1.0, 3) if measure else None
        return Check(Measurement(next(peaks) * MIB, 1.0, 0), race=race)

    monkeypatch.setattr(Reference, "check", check)
    result = optimize(
        proto(MLP.replace("Tanh", "Sin")), dims={"N": 30_000}, verify=False, **options
    )
    assert next(peaks, None) is None
    return result.report


def test_the_time_is_that_of_the_race(monkeypatch):
    report = scripted(monkeypatch, [100], [(0.9, 0.8, 1.0)])
    assert report.after.seconds / report.before.seconds == 0.9
    assert report.frontier[report.chosen_row].time_ratio == 0.9 and not report.notes


def test_noise_changes_no_graph_and_is_reported(monkeypatch):
    report = scripted(monkeypatch, [100], [(1.2, 1.05, 1.4)])
    assert report.after.peak_bytes == 100 * MIB
    assert "too noisy to tell" in report.notes[0]


def tile_count(report):
    note = next(each.notes[0] for each in report.passes if each.name == "tile")
    return int(re.search(r"(\d+) tiles", note)[1])


def test_a_slow_result_gives_way_to_its_neighbour(monkeypatch):
    quick = scripted(monkeypatch, [100], [(1, 1, 1)])
    report = scripted(monkeypatch, [100, 200], [(1.2, 1.15, 1.24), (1, 1, 1)])
    assert report.after.peak_bytes == 200 * MIB
    assert tile_count(report) < tile_count(quick)
    assert "peaks at 100 MiB took 1.20 times the time" in report.notes[0]
    dropped = next(row for row in report.frontier if row.peak_bytes == 100 * MIB)
    assert dropped.flags == ("--max-slowdown", "1.25")


def test_when_every_loop_is_slow_the_free_passes_remain(monkeypatch):
    figures = iter([100, 110, 120])
    monkeypatch.setattr(
        Search, "faster_than", lambda s, *_: replace(s.pick(Goal()), peak_bytes=next(figures))
    )
    report = scripted(monkeypatch, [100, 110, 120, 600], [(1.5, 1.5, 1.5)] * 3 + [(1, 1, 1)])
    assert report.after.peak_bytes == 600 * MIB
    assert {one.name for one in report.passes if one.changed} >= {"no-pattern"}
    assert not next(one for one in report.passes if one.name == "tile").changed


def test_slow_weights_do_not_cost_the_other_savings(monkeypatch):
    plant(monkeypatch, passes.WeightsPass, lambda model: append(model, "Identity"))
    races = [(1.3, 1.3, 1.3), (1, 1, 1)]
    report = scripted(monkeypatch, [400, 600], races, passes="weights,no-pattern")
    assert report.after.peak_bytes == 600 * MIB
    assert [one.name for one in report.passes if one.changed] == ["no-pattern"]
    assert "peaks at 400 MiB took 1.30 times the time" in report.notes[0]


def test_a_missed_budget_steps_to_a_leaner_point(monkeypatch):
    missed = scripted(monkeypatch, [90], [(1, 1, 1)], budget="100MiB")
    report = scripted(monkeypatch, [500, 95], [(1, 1, 1)] * 2, budget="100MiB", max_slowdown=3)
    assert report.budget_met
    assert report.after.estimated_peak_bytes < missed.after.estimated_peak_bytes


def test_a_result_that_is_only_faster_is_kept(monkeypatch):
    assert scripted(monkeypatch, [1000], [(0.5, 0.5, 0.5)]).rewritten
