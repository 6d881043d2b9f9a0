import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_memopt.cli.arguments import parse_dims, parse_further_size, parse_shape
from onnx_memopt.errors import InputError

TEXTS = st.text() | st.text("0123456789x,:=[]() -.ab")


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("ids:8x512", ("ids", (8, 512))),
        ("ids:8,512", ("ids", (8, 512))),
        ("ids:[8, 512]", ("ids", (8, 512))),
        ("ids=(8,)", ("ids", (8,))),
        ("serving:input:0:1X3", ("serving:input:0", (1, 3))),
        ("8x512", ("", (8, 512))),
        ("steps:[]", ("steps", ())),
    ],
)
def test_shapes_parse(text, parsed):
    assert parse_shape(text) == parsed


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("ids:1x12", {"ids": (1, 12)}),
        ("ids:1,12", {"ids": (1, 12)}),
        ("ids:[1, 12], mask:1x12", {"ids": (1, 12), "mask": (1, 12)}),
        ("1x12", {"": (1, 12)}),
        ("batch=1,sequence=16", {"batch": 1, "sequence": 16}),
        ("x[0]=8", {"x[0]": 8}),
    ],
)
def test_a_further_size_is_written_as_a_shape_or_as_dimensions(text, parsed):
    assert parse_further_size(text) == parsed


@pytest.mark.parametrize(
    "text", ["", "ids", "ids:", "ids:8x", "ids:-1x5", "x:1.5", "x:[8", "9" * 99]
)
def test_a_bad_shape_is_shown_the_forms(text):
    with pytest.raises(InputError, match="NAME:8x512"):
        parse_shape(text)


def test_dimensions_parse():
    assert parse_dims("batch size=4, p2o.Dim.0=512") == [("batch size", 4), ("p2o.Dim.0", 512)]
    assert parse_dims("past + 1 = 7") == [("past + 1", 7)]
    with pytest.raises(InputError, match="NAME=512"):
        parse_dims("batch=2*4")


@given(st.text(), st.lists(st.integers(0, 10**9), min_size=1), st.sampled_from(["x", ",", ", "]))
def test_any_name_can_be_given_a_shape(name, sizes, between):
    assert parse_shape(f"{name}:{between.join(map(str, sizes))}") == (name, tuple(sizes))


@given(TEXTS)
def test_any_text_gives_sizes_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert all(size >= 0 for size in parse_shape(text)[1])
    with contextlib.suppress(InputError):
        assert all(name and size >= 0 for name, size in parse_dims(text))
