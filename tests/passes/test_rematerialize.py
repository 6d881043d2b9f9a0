import math
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from models import training_chain
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import RematerializePass
from onnx_memopt.passes.schedule.anchors import is_anchor
from onnx_memopt.search.offers import Site
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.timeline import build_timeline
from onnx_memopt.units import MIB
from tests.helpers import assert_same_outputs, parse, run, signal
from tests.profiling import most_in_use, name_nodes, profile
from tests.random_models import SIZES, feeds, random_model

LARGE = (2**17, 8)
FEEDS = [{"x": signal(rows, 8)} for rows in (512, 37, 1, 0)]
WEIGHTS = {"up": (8, 256), "down": (256, 8), "up2": (8, 256), "down2": (256, 8), "last": (256, 8)}
SKIP = """g (float[N, 8] x) => (float[N, 8] y {outputs}) {{
    wide = MatMul(x, up)
    {make}
    narrow = MatMul(skip, down)
    a = MatMul(narrow, up2)
    b = Sin(a)
    c = Cos(b)
    d = Max(a, b, c)
    e = MatMul(d, down2)
    total = ReduceMax(e, columns)
    {use}
    y = MatMul(joined, last)
}}"""


def skip_model(make="skip = Sin(wide)", use="joined = Mul(skip, total)", outputs=""):
    """`skip` lies idle while five tensors of its size are alive, one of them inside Max."""
    text = SKIP.format(make=make, use=use, outputs=outputs)
    return name_nodes(parse(text, WEIGHTS | {"columns": np.array([1]), "gain": (256,)}))


def rematerialized(model, shape, **options):
    result = model.clone()
    shapes = {model.graph.inputs[0].name: shape}
    RematerializePass(shapes=shapes, **{"max_slowdown": 2} | options)(result)
    return result


def operators(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def site_of(model, shape):
    goal = Goal(Sizes({model.graph.inputs[0].name: shape}), max_slowdown=2)
    shapes = infer_shapes(model, goal.sizes)
    return Site(model, goal, shapes, build_timeline(model.graph, shapes))


def take_offer(model, shape, share):
    """Apply the first offer that reaches a share of the peak, or else the lowest."""
    site = site_of(model, shape)
    proposal, level = RematerializePass().propose(site), share * site.timeline.peak_bytes
    offers = [
        (o, e) for o, make in zip(proposal.offers, proposal.edits, strict=True) if (e := make())
    ]
    for offer, edit in ([each for each in offers if each[0].peak_bytes <= level] or offers[-1:])[
        :1
    ]:
        edit.apply()
        return offer


def lowered(model, shape=LARGE, share=0.1):
    result = model.clone()
    take_offer(result, shape, share)
    return result


@pytest.mark.parametrize("priority_based", [False, True])
def test_the_copy_survives_the_optimiser_and_runs_late(priority_based):
    original = skip_model()
    result = lowered(original)
    ran = [kernel.op_type for kernel in profile(result, FEEDS[0], priority_based=priority_based)]
    assert ran.count("Sin") == 3
    assert "Sin" in ran[ran.index("ReduceMax") :]
    assert_same_outputs(original, result, FEEDS, share=0)


def test_a_copy_runs_late_even_if_another_tool_strips_the_anchors():
    result = lowered(ir.from_proto(training_chain.build(16)), (2**16, 64), 0.5)
    feed = {"h0": signal(256, 64)}
    anchored = most_in_use(result, feed)
    result.graph.remove([node for node in result.graph if is_anchor(node)], safe=True)
    assert most_in_use(result, feed) < 1.3 * anchored


@pytest.mark.parametrize("layers", [16, 64, pytest.param(256, marks=pytest.mark.slow)])
def test_a_chain_keeps_a_square_root_for_one_more_forward_pass(layers):
    original = ir.from_proto(training_chain.build(layers))
    most_kept = 2 * math.isqrt(layers) + 3
    # The runtime holds a few dead buffers for reuse, beyond what is planned.
    planned = most_kept - math.isqrt(layers) / 4
    result = lowered(original, (2**16, 64), planned / (layers + 2))

    feed = {"h0": signal(256, 64)}
    kernels = profile(result, feed)
    alive_bytes = max(kernel.bytes_in_use for kernel in kernels) - kernels[0].bytes_in_use
    assert 1 + alive_bytes // feed["h0"].nbytes <= most_kept
    assert layers < sum(kernel.op_type == "MatMul" for kernel in kernels) <= 2 * layers
    assert_same_outputs(original, result, [feed, {"h0": signal(3, 64)}], share=0)


def test_a_tensor_goes_together_with_its_view():
    original = skip_model(
        make="skip = Sin(wide) view = Unsqueeze(skip, columns)",
        use="back = Squeeze(view, columns) joined = Mul(back, total)",
    )
    result = lowered(original)
    assert operators(result)["Sin"] == 3
    peaks = [site_of(model, LARGE).timeline.peak_bytes for model in (original, result)]
    assert [round(peak / (LARGE[0] * 256 * 4), 1) for peak in peaks] == [6, 5]
    assert_same_outputs(original, result, FEEDS, share=0)


def test_one_result_of_several_is_made_again():
    original = skip_model(
        make="skip, mean = LayerNormalization(wide, gain)",
        use="shift = Add(total, mean) joined = Mul(skip, shift)",
    )
    result = lowered(original)
    assert operators(result)["LayerNormalization"] == 2
    assert_same_outputs(original, result, FEEDS[:3], share=0)


def test_a_body_that_captures_a_dropped_tensor_reads_the_copy():
    original = skip_model(
        use="""count = Size(total)
        flag = Cast<to = 9>(count)
        joined = If<then_branch = t () => (float[N, 256] p) { p = Mul(skip, total) },
                    else_branch = f () => (float[N, 256] q) { q = Neg(skip) }>(flag)"""
    )
    result = lowered(original)
    assert all(use.node.graph is result.graph for use in result.graph[1].outputs[0].uses())
    assert operators(result)["Sin"] == 3
    assert_same_outputs(original, result, FEEDS, share=0)


@pytest.mark.parametrize(
    "make",
    [
        "skip = RandomNormalLike(wide)",
        "noise = RandomUniformLike(wide) skip = Sin(noise)",
        'on = Constant<value = bool {1}>() skip = Dropout(wide, "", on)',
        "skip = local.Mystery(wide)",
    ],
)
def test_random_and_unknown_operators_are_never_repeated(make):
    original = skip_model(make)
    before, after = operators(original), operators(lowered(original))
    for op_type in ("RandomNormalLike", "RandomUniformLike", "Dropout", "Mystery"):
        assert after[op_type] == before[op_type]


def test_an_output_is_never_dropped():
    original = skip_model(outputs=", float[N, 256] skip")
    result = lowered(original)
    assert {node.name for node in result.graph.outputs[1].consumers()} >= {"narrow", "joined"}
    assert len(run(result, FEEDS[0])) == 2


def test_a_looser_budget_and_a_tighter_slowdown_repeat_less():
    original = ir.from_proto(training_chain.build(16))
    shape = (2**16, 64)
    results = [rematerialized(original, shape, budget=mib * MIB) for mib in (1000, 280, 200)]
    products = [operators(result)["MatMul"] for result in results]
    assert 16 == products[0] < products[1] < products[2]
    estimate = estimate_peak(results[2], Goal(Sizes({"h0": shape})))
    assert estimate.peak_bytes - estimate.pattern_bytes <= 200 * MIB
    assert operators(rematerialized(original, shape, max_slowdown=1.1))["MatMul"] < products[2]
    assert operators(rematerialized(original, shape, max_slowdown=1))["MatMul"] == 16


def test_nothing_is_offered_where_nothing_is_idle():
    text = "g (float[N, 8] x) => (float[] y) { a = MatMul(x, up) b = Sin(a) y = MatMul(b, down) }"
    assert RematerializePass().propose(site_of(parse(text, WEIGHTS), LARGE)).offers == []


def test_an_offer_keeps_the_values_and_its_promise_on_random_models():
    repeats = 0
    for seed in range(12):
        original = random_model(seed)
        result = original.clone()
        if offer := take_offer(result, (*SIZES[0], 8), 0.3):
            repeats += offer.added_seconds > 0
            peak_bytes = site_of(result, (*SIZES[0], 8)).timeline.peak_bytes
            assert peak_bytes <= 1.02 * offer.peak_bytes, seed
            assert_same_outputs(original, result, feeds(), share=1e-5)
    assert repeats >= 6
