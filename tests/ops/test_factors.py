import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.ops.factors.cuts import why_not_cut
from tests.fuzz.calls import Call
from tests.fuzz.differences import sizes_of

CORNERS = '<coordinate_transformation_mode="align_corners">'


@pytest.mark.parametrize(
    ("operator", "text", "axis", "reason"),
    [
        ("Resize", f"{CORNERS} [B,H] _ =[1.,2]", 1, "Resize with align_corners has no rule"),
        ("Resize", f"{CORNERS} [B,H] _ =[1.,2]", 0, ""),
        ("Resize", '<mode="linear"> [B,H] _ =[1.,3]', 1, "Resize by 3 in linear mode has no rule"),
        (
            "GRU",
            '<hidden_size=4, direction="bidirectional"> [H,B,8] [2,12,8] [2,12,4]',
            0,
            "GRU that is bidirectional needs the last step before it can give the first",
        ),
        ("EyeLike", "[B,H]", 0, "EyeLike has no rule"),
        ("Hardmax", "[B,H]", 1, "Hardmax needs this axis whole"),
        ("Dropout", "[B,H] =0.5 bool=1", 0, "Dropout in training mode has no rule"),
        ("CumSum", "[B,H] int64[]=H-H", 0, "CumSum needs its axis to be known before a run"),
    ],
)
def test_a_refusal_names_its_reason(operator, text, axis, reason):
    call = Call(operator, text)
    model = call.model()
    shapes = infer_shapes(model, sizes_of(call.feed({"B": 4, "H": 6})))
    assert why_not_cut(model.graph[-1], shapes, axis) == reason
