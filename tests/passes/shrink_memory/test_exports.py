"""Real exports, made by the scripts in models/recurrent."""

import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings

import onnx_memopt
from onnx_memopt.modelio import load_model, to_proto
from tests.helpers import assert_same_outputs
from tests.recurrent import (
    EDGE_LENGTHS,
    RAGGED,
    STEPS,
    largest_result,
    random_lengths,
    shrunk,
    work_share,
)

FOLDER = Path(__file__).parents[3] / "models" / "recurrent"
CELLS = {
    "packed_lstm": "LSTM",
    "packed_gru": "GRU",
    "scripted_loop": "Tanh",
    "keras_lstm": "Tanh",
    "keras_gru": "Tanh",
}
MANY = np.tile(RAGGED, 32)
"""Layers as narrow as these run in groups of hundreds of rows."""


def feed_of(name, lengths, steps=7):
    ids = np.random.default_rng(0).integers(1, 50, (len(lengths), steps))
    if not name.startswith("keras"):
        return {"ids": ids, "lengths": np.int64(lengths)}
    is_hole = ids < 5
    return {"ids": np.int32(ids * (np.arange(steps) < np.c_[lengths]) * ~is_hole)}


@functools.cache
def pair(name):
    model = load_model(FOLDER / f"{name}.onnx")
    return to_proto(model), to_proto(shrunk(model, feed_of(name, MANY, STEPS)))


@pytest.mark.parametrize("name", CELLS)
def test_same_outputs_from_a_fraction_of_the_work(name):
    model, result = pair(name)
    onnx.checker.check_model(result, full_check=True)
    feed = feed_of(name, MANY, STEPS)
    assert_same_outputs(model, result, [feed, *(feed_of(name, n) for n in EDGE_LENGTHS.values())])
    assert work_share(model, result, feed, CELLS[name]) < 0.3


def test_a_limit_behind_an_idle_cast_loads_without_a_warning(capfd):
    ort.InferenceSession(pair("keras_lstm")[1].SerializeToString())
    assert "cannot be safely updated" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["packed_lstm", "packed_gru", "keras_lstm"])
def test_neither_the_embedding_nor_the_states_are_whole(name):
    padded_embedding = len(MANY) * STEPS * 6
    assert largest_result(pair(name)[1], feed_of(name, MANY, STEPS)) <= padded_embedding / 2


@pytest.mark.parametrize("name", CELLS)
@settings(max_examples=6)
@given(lengths=random_lengths)
def test_random_lengths(name, lengths):
    assert_same_outputs(*pair(name), [feed_of(name, np.tile(lengths, 5))])


@pytest.mark.parametrize("name", ["packed_gru", "keras_lstm"])
def test_the_whole_pipeline(name):
    feed = feed_of(name, MANY, STEPS)
    shapes = {key: array.shape for key, array in feed.items()}
    result = onnx_memopt.optimize(pair(name)[0], shapes=shapes, verify=False, measure=False)
    assert_same_outputs(pair(name)[0], to_proto(result.model), [feed])
    assert work_share(pair(name)[0], to_proto(result.model), feed, CELLS[name]) < 0.3
