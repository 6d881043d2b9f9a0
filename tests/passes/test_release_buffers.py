"""No dead buffer waits across the peak, and the estimate knows which would."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import ReleaseBuffersPass
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.target.buffers import buffers
from tests.fuzz.differences import release_all
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use, profile

WIDTHS = [16, 32, 48, 64, 80, 96] * 2
FEED = {"x": signal(1, 16, 96, 96)}
BETWEEN = {
    "nothing": "Identity({})",
    "a reshape to stated lengths": "Reshape({}, stated{width})",
    "a resize to stated lengths": "Resize({}, , , stated{width})",
    "a sum with a whole map": "Add({}, map{width})",
}


def network(between="nothing", batch=1):
    """Convolutions that go through six widths twice."""
    lines, weights = ["v0 = Sin(x)"], {}
    for i, (before, width) in enumerate(zip([16, *WIDTHS], WIDTHS, strict=False)):
        step = BETWEEN[between].format(f"m{i}", width=width)
        lines.append(f"c{i} = Conv(v{i}, w{i}) s{i} = Sigmoid(c{i}) m{i} = Mul(c{i}, s{i})")
        lines.append(f"v{i + 1} = {step}")
        shape = (1, width, 96, 96)
        weights[f"w{i}"] = (width, before, 1, 1)
        constants = {f"stated{width}": np.array(shape), f"map{width}": shape}
        weights |= {name: each for name, each in constants.items() if name in step}
    text = f"g (float[{batch}, 16, 96, 96] x) => (float y) {{ {' '.join(lines)}"
    return parse(f"{text} y = ReduceMax<keepdims = 0>(v{len(WIDTHS)}) }}", weights)


def analyse(model):
    return AnalysedModel(model, Goal(Sizes({"x": FEED["x"].shape})))


def released(model):
    analysed = analyse(model.clone())
    (option,) = ReleaseBuffersPass().options(analysed)
    assert option()
    analysed.model.graph.sort()
    return analysed.model


def held_bytes(model):
    """The most that the runtime holds during a run, beyond what it loaded."""
    return most_in_use(model, FEED) - profile(model, FEED)[0].bytes_in_use


def planned_bytes(model):
    program = analyse(model).estimate.program
    held = buffers(program)
    return max(
        sum(each.tensor.nbytes for each in held if each.first_step <= step <= each.last_step)
        for step in range(len(program.kernels))
    )


@pytest.mark.parametrize(
    ("between", "batch"), [*((each, 1) for each in BETWEEN), ("nothing", "N")], ids=str
)
def test_the_runtime_holds_little_more_than_is_alive(between, batch):
    model = network(between, batch)
    result = released(model)
    assert_same_outputs(model, result, [FEED])
    assert held_bytes(result) < 0.6 * held_bytes(model)
    assert held_bytes(result) == pytest.approx(planned_bytes(result), rel=0.25)


def test_the_kernels_stay_the_same():
    def kernels(model):
        return [each.op_type for each in profile(model, FEED) if each.output_bytes > 1000]

    assert kernels(released(network())) == ["Reshape", *kernels(network())]


def test_the_estimate_knows_that_an_inferred_number_replaces_a_name():
    model = network()
    for index, node in enumerate(list(model.graph)[:-1]):
        width = WIDTHS[(index - 1) // 4] if index else 16
        node.outputs[0].dtype = ir.DataType.FLOAT
        node.outputs[0].shape = ir.Shape([f"n{index}", width, f"h{index}", 96])
    assert planned_bytes(model) == planned_bytes(network())
    assert held_bytes(model) == held_bytes(network())


def test_reuse_that_costs_nothing_is_left_alone():
    model = parse(
        "g (float[1, 16, 96, 96] x) => (float[] y) { a=Sin(x) b=Cos(a) c=Sin(b) y=ReduceMax(c) }"
    )
    assert not ReleaseBuffersPass().options(analyse(model))


def test_a_kernel_still_works_in_place_on_a_shape_that_cannot_be_hidden():
    text = """g (float[1, 16, 96, 96] x) => (float y) {
        a = Add(x, whole) b = Softmax(a) y = ReduceMax<keepdims = 0>(b) }"""
    model = parse(text, {"whole": FEED["x"].shape})
    release_all(model, Sizes({"x": FEED["x"].shape}))
    assert planned_bytes(model) < 1.1 * FEED["x"].nbytes
    assert held_bytes(model) < 1.1 * FEED["x"].nbytes


def test_a_wrap_no_longer_holds_an_output_of_known_shape_from_the_start():
    text = """g (float[1, 16, 96, 96] x) => (float[1, 16, 96, 96] y) {
        wide = Concat<axis = 1>(x, x) narrow = ReduceMax(wide, one) y = Add(x, narrow) }"""
    model, goal = parse(text, {"one": np.array([1])}), Goal(Sizes({"x": FEED["x"].shape}))
    found = []
    for is_released in (False, True):
        if is_released:
            release_all(model, goal.sizes)
        wrapped, analysed = model.clone(), analyse(model.clone())
        wrap(wrapped, infer_shapes(wrapped, goal.sizes), moves_filters=True)
        early = analysed.estimate.program.as_branch().early_outputs
        found.append((len(early), most_in_use(wrapped, FEED) // FEED["x"].nbytes))
    assert found == [(1, 3), (0, 2)]
