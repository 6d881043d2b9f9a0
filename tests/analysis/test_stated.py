"""Sizes that come from the configs beside a model, or from its weights."""

import json

import numpy as np
import pytest

from onnx_memopt import optimize
from onnx_memopt.analysis.interface import position_limit
from onnx_memopt.cli import main
from onnx_memopt.pipeline.baseline import open_original
from tests.files import proto, write
from tests.helpers import parse

TEXT = "int64[batch, sequence] input_ids"
PICTURE = "float[batch, 3, height, width] pixel_values"
LATENT = "float[batch, 4, height, width] latent_sample"
TOKENIZER, PREPROCESSOR = "tokenizer_config.json", "preprocessor_config.json"
LIMIT = {TOKENIZER: {"model_max_length": 256}}
ENCODER = """g (float[batch, 8, frames] input_features) => (float[batch, 8, T] y) {
    h = Conv<strides = [2], pads = [1, 1]>(input_features, w)
    y = Add(h, positions)
}"""
ENCODER_WEIGHTS = {"w": (8, 8, 3), "positions": (8, 1500)}


def taking(inputs):
    first = inputs.partition("] ")[2].partition(",")[0]
    return proto(f"g ({inputs}) => (int64 y) {{ y = Size({first}) }}", {})


@pytest.fixture
def beside(tmp_path):
    def beside(model, configs):
        path = write(taking(model) if isinstance(model, str) else model, tmp_path / "a" / "m.onnx")
        for name, content in configs.items():
            (file := path.parent / name).parent.mkdir(exist_ok=True)
            file.write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        return path

    return beside


def opened(path, shapes=None, **dims):
    return open_original(path, shapes, dims, None)


@pytest.mark.parametrize(
    ("inputs", "configs", "shapes"),
    [
        (TEXT, LIMIT, [(16, 256)]),
        (TEXT, {f"../{TOKENIZER}": {"model_max_length": 128.0}}, [(16, 128)]),
        (TEXT, {**LIMIT, f"../{TOKENIZER}": {"model_max_length": 128}}, [(16, 256)]),
        (TEXT, {**LIMIT, "../sentence_bert_config.json": {"max_seq_length": 75}}, [(16, 75)]),
        (TEXT, {**LIMIT, "sentence_bert_config.json": {"max_seq_length": None}}, [(16, 256)]),
        (TEXT, {TOKENIZER: {"model_max_length": int(1e30)}}, [(16, 512)]),
        (TEXT, {TOKENIZER: {"model_max_length": 2048}}, [(4, 2048)]),
        (TEXT, {TOKENIZER: {"model_max_length": 131_072}}, [(1, 8192)]),
        (TEXT, {"genai_config.json": {"model": {"context_length": 300}}}, [(16, 300)]),
        (TEXT, {TOKENIZER: '{"model_max_length": 64}'.encode("utf-16")}, [(16, 64)]),
        (TEXT, {TOKENIZER: b'\xef\xbb\xbf{"model_max_length": 64}\r\n'}, [(16, 64)]),
        ("int64[?, ?] input_ids, int64[?, ?] mask", LIMIT, [(16, 256), (16, 256)]),
        (f"{TEXT}, {PICTURE}", {**LIMIT, PREPROCESSOR: {"size": 96}}, [(16, 256), (16, 3, 96, 96)]),
        (PICTURE, LIMIT, [(4, 3, 448, 448)]),
        (PICTURE, {PREPROCESSOR: {"size": {"height": 480, "width": 640}}}, [(4, 3, 480, 640)]),
        (PICTURE, {PREPROCESSOR: {"size": 256, "crop_size": 240}}, [(4, 3, 240, 240)]),
        (PICTURE, {PREPROCESSOR: {"size": 256, "do_resize": False}}, [(4, 3, 448, 448)]),
        (
            PICTURE,
            {PREPROCESSOR: {"size": {"shortest_edge": 800, "longest_edge": 1333}}},
            [(4, 3, 800, 1333)],
        ),
        (
            "float[batch, 80, frames] input_features",
            {**LIMIT, PREPROCESSOR: {"nb_max_frames": 3000}},
            [(2, 80, 3000)],
        ),
        (
            f"{TEXT}, float[batch, encoder_length, 8] encoder_hidden_states",
            {**LIMIT, PREPROCESSOR: {}, "config.json": {"max_source_positions": 1500}},
            [(5, 256), (5, 1500, 8)],
        ),
        (
            "float[batch, 4, height, width] sample, float[batch, L, 8] encoder_hidden_states",
            {
                "config.json": {"sample_size": 96},
                "../model_index.json": {},
                f"../tokenizer/{TOKENIZER}": {"model_max_length": 77},
            },
            [(2, 4, 96, 96), (2, 77, 8)],
        ),
        (
            LATENT,
            {
                "config.json": {
                    "sample_size": 768,
                    "latent_channels": 4,
                    "block_out_channels": [1] * 4,
                }
            },
            [(2, 4, 96, 96)],
        ),
    ],
)
def test_a_config_gives_the_size(beside, inputs, configs, shapes):
    original = opened(beside(inputs, configs))
    assert ([*original.sizes.shapes.values()], original.notes) == (shapes, [])


def test_flags_win_also_for_the_axes_that_follow_them(beside):
    path = beside("int64[?, ?] mask, int64[?, ?] input_ids", LIMIT)
    original = opened(path, {"mask": (2, 9)})
    assert (original.sizes.shapes["input_ids"], original.stated) == ((2, 9), {})
    assert opened(beside(TEXT, LIMIT), sequence=40).sizes.shapes == {"input_ids": (16, 40)}
    assert opened(beside(TEXT, LIMIT), batch=3).sizes.shapes == {"input_ids": (3, 256)}


def test_a_limit_stays_within_the_table_of_positions(beside):
    text = f"g ({TEXT}) => (float y) {{ n = Size(input_ids) y = Slice(table, zero, n) }}"
    path = beside(proto(text, {"table": (77, 4), "zero": np.array(0)}), LIMIT)
    (stated,) = opened(path).stated.values()
    assert (stated.size, stated.source) == (77, f"model_max_length in {TOKENIZER}, cut from 256")


@pytest.mark.parametrize(("words", "tokens"), [(50, 8192), (49_152, 4096), (262_144, 1024)])
def test_a_long_context_is_cut_to_a_prompt_whose_logits_fit(beside, words, tokens):
    text = f"""g ({TEXT}, float[batch, P, 8] old) => (float[batch, S, {words}] y, float new)
        {{ y = Gather(table, input_ids)  new = Concat<axis = 1>(old, old) }}"""
    search = {"search": {"max_length": 32_768}, "model": {"context_length": 64}}
    path = beside(proto(text, {"table": (2, words)}), {"genai_config.json": search})
    assert opened(path).sizes.shapes["input_ids"] == (1, tokens)


def test_a_window_is_no_table_of_positions():
    text = f"g ({TEXT}) => (float y) {{ n = Size(input_ids) y = Slice(window, zero, n) }}"
    assert position_limit(parse(text, {"window": (20,), "zero": np.array(0)})) is None


@pytest.mark.parametrize(
    "content",
    [b"", b'{"model_max_length": 25', b"[256]", b"\xff\xfe\xfd", b"[" * 100_000]
    + [{"model_max_length": value} for value in ("long", 0, -1, True, 2.5, [1], float("nan"))],
    ids=lambda content: str(content)[:30],
)
def test_a_broken_config_gets_a_note(beside, content):
    original = opened(beside(TEXT, {TOKENIZER: content}))
    (note,) = original.notes
    assert TOKENIZER in note and original.assumed() == {"batch": 16, "sequence": 512}


def test_a_table_that_is_added_whole_fixes_a_length(beside):
    original = opened(beside(proto(ENCODER, ENCODER_WEIGHTS), {}))
    assert original.sizes.shapes["input_features"][1:] == (8, 3000)
    assert original.stated["frames"].source == "the model's table of 1,500 rows"


def test_a_config_that_the_model_refuses_gives_way(beside):
    text = f"""g ({TEXT}) => (int64[batch, N, 128] y) <int64[3] rows = {{0, -1, 128}}> {{
        y = Reshape(input_ids, rows) }}"""
    path = beside(proto(text, {}), {TOKENIZER: {"model_max_length": 77}})
    report = optimize(path, measure=False, passes="weights").report
    assert (report.stated, report.assumed["sequence"]) == ({}, 512)
    assert "refuses 16x77" in report.notes[0]


def test_the_summary_says_where_a_size_came_from(beside, capsys):
    path = beside(TEXT, {f"../{TOKENIZER}": LIMIT[TOKENIZER]})
    assert main(["analyze", str(path), "--json", str(path.with_name("s.json"))]) == 0
    source = f"model_max_length in ../{TOKENIZER}"
    assert f"Took sequence=256 from {source}\nAssumed batch=16;" in capsys.readouterr().out
    stated = json.loads(path.with_name("s.json").read_text())["stated"]
    assert stated == {"sequence": {"size": 256, "source": source}}
