"""The oracle: every claim of every operator's record, held against its examples on the runtime."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.ops.factors.cuts import factors_of, why_not_cut
from onnx_memopt.ops.families import BUILT_IN, is_repeatable
from onnx_memopt.ops.record import Trait
from onnx_memopt.ops.scratch import scratch_bytes
from tests.fuzz.calls import Call, is_in_runtime, variants, with_output_types
from tests.fuzz.differences import assert_shapes_hold, sizes_of
from tests.fuzz.graphs import is_defined
from tests.helpers import assert_same_outputs, session
from tests.ops.binding import both_ways
from tests.ops.examples import EXAMPLES
from tests.tiling import forced_tilings

# The first sizes are the target; the others are ragged and small.
SIZES = (
    {"B": 5, "H": 32, "W": 24, "D": 12},
    {"B": 7, "H": 61, "W": 37, "D": 17},
    {"B": 1, "H": 8, "W": 7, "D": 7},
)
EDGES = (  # compared where the runtime takes them
    {"B": 2, "H": 1, "W": 2, "D": 1},
    {"B": 0, "H": 9, "W": 8, "D": 7},
    {"B": 3, "H": 0, "W": 8, "D": 0},
)
LARGE = {"B": 3, "H": 296, "W": 128, "D": 4}  # for several threads, and a kernel's blocks to show
UNCLAIMED_BYTES = 2**17  # a kernel's fixed working space, which does not grow with its operands


def calls(name):
    for example, cuts in EXAMPLES.get(name, {}).items():
        yield from ((Call(name, text), cuts) for text in variants(example))


EVERY_CALL = [
    pytest.param(call, cuts, id=f"{name} {call.text}")
    for name in filter(is_in_runtime, BUILT_IN)
    for call, cuts in calls(name)
]


def test_every_claim_has_an_example():
    claiming = {name for name, r in BUILT_IN.items() if r.factors or r.pairs or r.scratch}
    assert claiming <= EXAMPLES.keys() <= BUILT_IN.keys()


def edge_feeds(call, running):
    for feed in map(call.feed, EDGES):
        try:
            if is_defined(call.operator, list(feed.values())):
                running.run(None, feed)
                yield feed
        except Exception:  # the runtime's errors share no base class
            continue


@pytest.mark.parametrize(("call", "cuts"), EVERY_CALL)
def test_shapes_purity_and_cuts(call, cuts):
    model, feeds = call.model(), [call.feed(sizes) for sizes in SIZES]
    running, node = session(model), model.graph[-1]
    first, second = (running.run(None, feeds[0]) for _ in range(2))
    with_output_types(model, first)
    feeds += edge_feeds(call, running)

    proven = assert_shapes_hold(model, feeds)
    assert BUILT_IN[call.operator].shape is None or call.outputs[0] in {v.name for v in proven}

    is_same = all(np.array_equal(*pair, equal_nan=True) for pair in zip(first, second, strict=True))
    assert is_same or not is_repeatable(node)
    assert Trait.RANDOM not in BUILT_IN[call.operator].traits or is_same == is_repeatable(node)

    tilings = list(forced_tilings(model, feeds[0]))
    assert len(tilings) == cuts
    for tiled, _ in tilings:
        assert_same_outputs(model, tiled, feeds)
    shapes = infer_shapes(model, sizes_of(feeds[0]))
    for _, region in tilings:
        cut = list(region.placements.values())[-1].outputs[0]
        assert cut is None or why_not_cut(node, shapes, cut.axis) == ""


@pytest.mark.parametrize(("call", "cuts"), EVERY_CALL)
def test_no_value_fails_a_kernel_that_claims_so(call, cuts):
    model, feed = call.model(), call.feed(SIZES[-1])
    running, node, shapes = session(model), model.graph[-1], infer_shapes(model, sizes_of(feed))
    cut = {i for f in factors_of(node, shapes) for i, a in enumerate(f.inputs) if a is not None}
    for index in cut:
        name = node.inputs[index].name
        if name in feed and not BUILT_IN[call.operator].may_fail(node, shapes, index):
            is_real = feed[name].dtype.kind == "f"
            for number in (0, 1e30, -np.inf, np.nan) if is_real else (0, -(2**30), 2**30):
                odd = np.full(feed[name].shape, number).astype(feed[name].dtype)
                running.run(None, feed | {name: odd})


def pairs():
    for name, record in BUILT_IN.items():
        for pair in record.pairs:
            for device in sorted(pair.devices):
                yield pytest.param(
                    name,
                    pair,
                    device,
                    marks=[pytest.mark.gpu] * (device == "cuda"),
                    id=f"{name}-{pair.input}-{device}",
                )


@pytest.mark.parametrize(("name", "pair", "device"), list(pairs()))
def test_a_pair_is_right_at_one_address(name, pair, device):
    outcomes = [both_ways(call, LARGE, pair.input, device) for call, _ in calls(name)]
    assert any(outcomes)
    for wanted, got in filter(None, outcomes):
        assert np.array_equal(got, wanted, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if is_in_runtime(name)])
def test_declaring_shapes_changes_no_value(name):
    """A loop declares them, and the runtime may then let the output overwrite the input."""
    is_wrong = False
    for call, _ in calls(name):
        model, feed = call.model(), call.feed(SIZES[0])
        node = model.graph[-1]
        source, result = node.inputs[0], node.outputs[0]
        if source.name not in feed or not result.name or not is_repeatable(node):
            continue
        wanted = session(model).run([result.name], feed)[0]
        if (wanted.shape, wanted.itemsize) != (feed[source.name].shape, feed[source.name].itemsize):
            continue
        # Neither may be an input or an output of the graph.
        before = ir.node("Concat", [source], {"axis": 0}, outputs=[ir.Value(name="before")])
        after = ir.node("Concat", [result], {"axis": 0}, outputs=[ir.Value(name="after")])
        node.replace_input_with(0, before.outputs[0])
        model.graph.insert_before(node, before)
        model.graph.append(after)
        model.graph.outputs[0] = after.outputs[0]
        before.outputs[0].dtype, result.dtype = source.dtype, ir.DataType.from_numpy(wanted.dtype)
        before.outputs[0].shape = result.shape = ir.Shape(wanted.shape)
        is_wrong |= not np.array_equal(session(model).run(None, feed)[0], wanted, equal_nan=True)
    assert not is_wrong or Trait.WRONG_IF_OVERWRITING in BUILT_IN[name].traits


def measured_scratch(model, feed, folder):
    """Beyond the results. None if the runtime runs other kernels than the node's own."""
    # An arena that grows by what is asked for does not round it up to a power of two.
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    running = session(model, options)
    running.run(None, feed)
    events = json.loads(Path(running.end_profiling()).read_text())
    kernels = [event["args"] for event in events if "mem_in_use_peak" in event.get("args", ())]
    if [kernel["op_name"] for kernel in kernels][-1:] != [model.graph[-1].op_type]:
        return None
    return int(kernels[-1]["mem_in_use_peak"]) - int(kernels[-1]["mem_bytes_in_use"])


@pytest.mark.parametrize(("call", "cuts"), EVERY_CALL)
def test_scratch_is_what_the_kernel_takes(call, cuts, tmp_path):
    model, feed = call.model(), call.feed(LARGE)
    claimed = scratch_bytes(model.graph[-1], infer_shapes(model, sizes_of(feed)))
    measured = measured_scratch(model, feed, tmp_path)
    if not all(each.is_in_arena for each in BUILT_IN[call.operator].scratch.values()):
        claimed = 0  # test_scratch.py measures the process
    if measured is None:
        assert claimed == 0
    elif claimed:
        assert claimed == pytest.approx(measured, rel=0.25)
    else:
        assert measured <= UNCLAIMED_BYTES


def test_what_claims_a_float16_kernel_has_one_in_its_newest_version():
    kernels = [k for k in get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
    halves = {
        kernel.op_name
        for kernel in kernels
        if kernel.version_range[1] > 1000
        and any("tensor(float16)" in types for types in kernel.type_constraints.values())
    }
    claimed = {name for name, record in BUILT_IN.items() if Trait.HALF_KERNEL in record.traits}
    assert "Max" in claimed & halves
    if tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32):  # older ones have fewer
        assert claimed & {kernel.op_name for kernel in kernels} <= halves
