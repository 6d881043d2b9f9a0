"""The frontier and what is left, as the summary gives them."""

import json

from onnx_memopt import optimize
from onnx_memopt.cli import main
from onnx_memopt.report.tables import remaining_table
from onnx_memopt.units import MIB
from tests.files import MLP, normalised_cnn, proto, write

UNCHECKED = {"verify": False, "measure": False}


def deep_cnn():
    """Its halos are wide, so that less memory takes ever more time."""
    layers = " ".join(f"x{i + 1} = Conv<pads = [3, 3, 3, 3]>(x{i}, w)" for i in range(1, 13))
    text = f"""g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) {{
        x1 = Conv(x, first) {layers} y = Conv(x13, last) }}"""
    return proto(text, {"first": (32, 1, 1, 1), "w": (32, 32, 7, 7), "last": (1, 32, 1, 1)})


def test_the_flags_of_each_row_give_that_row(tmp_path):
    source = write(normalised_cnn(), tmp_path / "model.onnx")

    def summary(*flags):
        words = [source, "-o", tmp_path / "out.onnx", "--json", tmp_path / "summary.json", *flags]
        assert main([*map(str, words), "--shape=1x1x1024x1024", "--no-verify", "--no-measure"]) == 0
        return json.loads((tmp_path / "summary.json").read_text())

    first = summary()
    rows = first["frontier"]
    assert 3 <= len(rows) <= 5
    assert rows[first["chosen_row"]]["flags"] == []
    assert rows[-1]["peak_bytes"] < 0.8 * first["after"]["estimated_peak_bytes"]
    for row in rows:
        assert row.keys() == {
            "peak_bytes",
            "time_ratio",
            "flags",
            "is_measured",
            "small_time_ratio",
        }
        again = summary(*row["flags"])
        assert again["after"]["estimated_peak_bytes"] == row["peak_bytes"]
        assert again["estimated_time_ratio"] == row["time_ratio"]


def reasons(model, **options):
    report = optimize(model, **UNCHECKED, **options).report
    assert sum(vars(report.peak_parts).values()) == report.after.estimated_peak_bytes
    return {each.name: (each.shape, each.reason) for each in report.remaining}


def test_a_tensor_without_a_rule_is_named_with_its_reason():
    model = proto(MLP.replace("Tanh(", "Hardmax<axis = 0>("))
    shape, reason = reasons(model, dims={"N": 65536})["wide"]
    assert shape == (65536, 1024) and reason.startswith("Hardmax needs")


def test_an_output_is_called_one_under_its_own_name():
    model = proto(
        MLP.replace("8] y", "64] y"),
        {"up": (8, 1024), "down": (1024, 64)},
    )
    assert reasons(model, dims={"N": 2**17})["y"][1] == "an output"


def test_what_time_would_free_says_how_much_time():
    found = reasons(deep_cnn(), shapes={"x": (1, 1, 1024, 1024)}, max_slowdown=1)
    assert found and all(reason.startswith("less would take 1.") for _, reason in found.values())


def test_an_impossible_budget_gains_little_over_the_default_in_the_same_time():
    options = {"shapes": {"x": (1, 1, 1024, 1024)}, "max_slowdown": 1.5, **UNCHECKED}
    default, squeezed = (
        optimize(deep_cnn(), budget=budget, **options).report.after.estimated_peak_bytes
        for budget in (None, MIB)
    )
    assert default <= 1.15 * squeezed


def test_the_chosen_row_names_the_passes_that_were_skipped():
    report = optimize(proto(), dims={"N": 65536}, skip="tile", **UNCHECKED).report
    assert report.frontier[report.chosen_row].flags == ("--skip", "tile")


def test_what_is_left_begins_with_its_largest_part():
    report = optimize(proto(), dims={"N": 4096}, **UNCHECKED).report
    assert remaining_table(report).rows[0][1] == "the runtime's slack"
