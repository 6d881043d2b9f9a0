import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.interface import position_limit
from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.errors import InputError
from onnx_memopt.ops.input_uses import index_limit
from tests.files import EXAMPLE, MLP
from tests.helpers import parse


def taking(inputs, body="y = Identity(x)", weights=None):
    return parse(f"g ({inputs}) => (float y) {{ {body} }}", weights)


@pytest.mark.parametrize(
    ("declared", "assumed"),
    [
        ("int64[batch_size, sequence_length]", (16, 512)),
        ("int64[?, ?]", (16, 512)),
        ("float[batch, 3, height, width]", (4, 3, 448, 448)),
        ("float[batch, 3, sample_height, sample_width]", (4, 3, 448, 448)),
        ("float[-1, -1, -1, 3]", (4, 448, 448, 3)),
        ("float[batch, channels, height, width]", (4, 3, 448, 448)),
        ("float[2, 4, height, width]", (2, 4, 64, 64)),
        ("float[batch, 3, 224, 224]", (8, 3, 224, 224)),
        ("float[batch, sequence_length]", (4, 160_000)),
        ("float[time, batch, 40]", (512, 16, 40)),
        ("float[N, 8]", (4096, 8)),
        ("float[1, 1024, 384]", (1, 1024, 384)),
    ],
)
def test_dynamic_dimensions_get_realistic_sizes(declared, assumed):
    assert resolve_sizes(taking(f"{declared} x")).shapes == {"x": assumed}


def test_the_first_weights_tell_what_the_declaration_leaves_open():
    shapeless = parse(MLP.replace("float[N, 8]", "float[]"), {"up": (8, 16), "down": (16, 8)})
    assert resolve_sizes(shapeless).shapes["x"] == (4096, 8)
    grey = taking("float[N, C, H, W] x", "y = Conv(x, w)", {"w": (4, 1, 3, 3)})
    assert resolve_sizes(grey).shapes["x"][1] == 1


@pytest.mark.parametrize(
    ("positions", "limit"),
    [
        ("ids = Range(zero, length, one) y = Gather(table, ids)", 77),
        ("ids = CumSum(x, one) y = Gather(table, ids)", 75),
        ("y = Slice(table, zero, length)", 77),
    ],
)
def test_a_sequence_stays_within_the_table_of_positions(positions, limit):
    weights = {"table": (77, 4), "zero": np.array(0), "one": np.array(1)}
    model = taking("int64[batch, sequence] x", f"length = Size(x) {positions}", weights)
    assert position_limit(model) == limit
    assert resolve_sizes(model).shapes["x"] == (16, limit)


def test_ids_are_limited_by_the_table_that_they_index():
    assert [index_limit(value) for value in ir.load(EXAMPLE).graph.inputs] == [256, None]


def test_a_mask_covers_the_past_and_the_sequence():
    model = taking(
        "int64[batch, sequence] x, int64[batch, total_length] mask, float[batch, 2, past, 8] cache"
    )
    shapes = resolve_sizes(model, dims={"sequence": 10, "past": 5}).shapes
    assert (shapes["mask"][1], shapes["cache"][2]) == (15, 5)


def test_one_given_shape_sizes_the_other_inputs():
    model = taking("int64[batch, sequence] x, int64[batch, sequence] mask, int64[?, ?] kinds")
    assert set(resolve_sizes(model, {"x": [3, 40]}).shapes.values()) == {(3, 40)}


def test_one_name_may_stand_for_two_sizes():
    model = taking("float[N, 8] x, float[N, 8] other")
    given = {"x": (3, 8), "other": (5, 8)}
    assert resolve_sizes(model, given).shapes == given


def test_lengths_are_ragged_with_one_full_row():
    sizes = resolve_sizes(taking("int64[batch, sequence] x, int64[batch] lengths"), {"x": (9, 40)})
    lengths = sizes.values["lengths"]
    assert (len(lengths), max(lengths)) == (9, 40)
    assert 1 <= min(lengths) < 40


def test_real_inputs_give_shapes_and_lengths_and_flags_override_them():
    model = taking("int64[batch, sequence] x, int64[batch] lengths")
    feed = {"x": np.zeros((2, 7), np.int64), "lengths": np.array([7, 3])}
    assert resolve_sizes(model, feed=feed).values == {"lengths": (7, 3)}
    assert resolve_sizes(model, dims={"batch": 6}, feed=feed).shapes == {
        "x": (6, 7),
        "lengths": (6,),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"z": (1, 2)}}, r"no input 'z'; its inputs are: 'x' \(float, Nx8\), 'k' \("),
        ({"shapes": {"": (1, 8)}}, "say which input is meant"),
        ({"shapes": {"x": (4,)}}, "takes Nx8, not 4: its rank is 2"),
        ({"shapes": {"x": (4, 9)}}, "axis 1 is fixed at 8"),
        ({"shapes": {"x": (-4, 8)}}, "whole numbers"),
        ({"shapes": {"x": (2**40, 8)}}, "beyond the limit"),
        ({"dims": {"M": 3}}, r"no dynamic dimension 'M'; .* are: 'N', 'k\[0\]'"),
        ({"dims": {"N": 2.5}}, "whole number"),
        (
            {"dims": {"N": 3}, "shapes": {"x": (4, 8)}},
            "given as 3, but the shape of 'x' makes it 4",
        ),
    ],
)
def test_a_wrong_size_is_told_what_is_valid(options, message):
    with pytest.raises(InputError, match=message):
        resolve_sizes(taking("float[N, 8] x, float[?] k"), **options)
