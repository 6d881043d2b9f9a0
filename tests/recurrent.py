"""Applying `shrink-memory`, and seeing how much work its results do."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from hypothesis import strategies as st

from onnx_memopt.passes import ShrinkMemoryPass
from tests.helpers import session

ROWS, STEPS = 64, 20
"""The sizes that the pass is given. The tests run at many others."""

RAGGED = np.array([STEPS, *[2, 3, 1] * 21])
"""A tenth of this padded batch is real."""

EDGE_LENGTHS = {
    "ragged": np.random.default_rng(0).integers(0, 8, 37),
    "equal": np.full(20, 7),
    "ties": np.array([3, 7] * 9),
    "ascending": np.arange(24) // 4 + 1,
    "one long row": np.array([0] * 11 + [7] + [0] * 3),
    "all zero": np.zeros(12, np.int64),
    "many blocks": np.random.default_rng(1).integers(1, 8, 1031),
    "one row": np.array([4]),
}

random_lengths = st.lists(st.integers(0, 7), min_size=9, max_size=150).map(np.array)


def shrink(model, feed, max_slowdown=100):
    """A rewritten copy, and the pass's notes. By default even tiny cells are worth rewriting."""
    result = model.clone()
    shapes = {name: array.shape for name, array in feed.items()}
    shrinker = ShrinkMemoryPass(shapes=shapes, max_slowdown=max_slowdown)
    is_modified = shrinker(result).modified
    assert is_modified == any(not note.startswith("left") for note in shrinker.notes)
    return result, shrinker.notes


def shrunk(model, feed):
    """A copy in which every recurrence was rewritten."""
    result, notes = shrink(model, feed)
    assert notes and not any(note.startswith("left") for note in notes), notes
    return result


def traffic(model, feed):
    """For each operator, the elements of the first input and largest output of each call."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        running = session(model, options)
        running.run(None, feed)
        events = json.loads(Path(running.end_profiling()).read_text())
    calls = {}
    for details in (event["args"] for event in events if event["cat"] == "Node"):
        read, made = (_elements(details.get(f"{side}_type_shape")) for side in ("input", "output"))
        calls.setdefault(details["op_name"], []).append([read[0], max(made)])
    return {name: np.array(sizes) for name, sizes in calls.items()}


def _elements(tensors):
    return [math.prod(shape) for tensor in tensors or () for shape in tensor.values()] or [0]


def work_share(original, result, feed, op_type):
    """How much of the original's input to that operator the result still gives it."""
    before, after = (traffic(model, feed)[op_type][:, 0].sum() for model in (original, result))
    return after / before


def largest_result(model, feed):
    """The elements of the largest tensor that any kernel makes."""
    return max(calls[:, 1].max() for calls in traffic(model, feed).values())
