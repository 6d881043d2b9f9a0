import re
import sys
from pathlib import Path

import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.ops import scratch
from tests.fuzz.calls import Call
from tests.fuzz.differences import sizes_of
from tests.helpers import parse, session


def one_node(call):
    return parse(f"g (float[8, 8] x) => (float[8, 8] y) {{ y = {call} }}")


def test_softmax_on_the_last_axis_asks_for_nothing():
    model = one_node("Softmax(x)")
    assert scratch.scratch_bytes(model.graph[0], infer_shapes(model, Sizes())) == 0


def test_requests_of_a_user_are_told_apart_by_lifetime():
    scratch.register_scratch("Neg", lambda call: call.shape()[0] * call.itemsize)
    scratch.register_scratch("Neg", lambda call: 7, name="saved", until=lambda node: "backward")
    model = one_node("Neg(x)")
    node, shapes = model.graph[0], infer_shapes(model, Sizes())
    assert scratch.scratch_bytes(node, shapes) == 32
    assert scratch.saved_scratch(node, shapes) == [scratch.ScratchRequest("saved", 7, "backward")]


def test_a_size_must_be_a_function():
    with pytest.raises(InputError, match="function"):
        scratch.register_scratch("Neg", 64)


SUPPORT_VECTORS = Call(
    "ai.onnx.ml.SVMClassifier",
    "<classlabels_ints=[0,1], vectors_per_class=[1,1023], rho=[0.], kernel_params=[1.,0.,1.], "
    f"support_vectors={[1.0] * 1024}, coefficients={[1.0] * 1024}> [H,1] ->xx",
)
SCATTER = Call("ScatterElements", '<reduction="add"> [4,512] int32[H,512] [H,512]')


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("call", [SUPPORT_VECTORS, SCATTER], ids=lambda call: call.operator)
def test_some_kernels_take_their_scratch_from_the_heap(call):
    model, feed = call.model(), call.feed({"H": 2**14})
    running = session(model)

    def status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status_bytes("VmRSS")
    running.run(None, feed)
    claimed = scratch.scratch_bytes(model.graph[0], infer_shapes(model, sizes_of(feed)))
    assert claimed == pytest.approx(status_bytes("VmHWM") - before, rel=0.25)
