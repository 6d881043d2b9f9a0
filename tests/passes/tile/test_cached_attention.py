"""Fused attention with a cache, spelled out and cut by query rows."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.fused_attention import can_spell_out, spell_out
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

# Batch, queries, new keys and past.
SIZES = [(2, 9, 9, 0), (2, 9, 9, 4), (1, 1, 1, 7), (3, 1, 1, 0), (2, 3, 5, 2), (2, 5, 3, 2)]
MULTI_HEAD = "com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={}>"
CALLS = [
    *(
        (f"Attention<is_causal={causal}{heads}>(q, k, v, {mask}, pk, pv)", 3 if heads else 4)
        for causal in (0, 1)
        for heads in ("", ", q_num_heads=2, kv_num_heads=2")
        for mask in ('""', "seen", "added", "lowest")
    ),
    ("Attention<is_causal=1>(q, k, v)", 4),
    *(
        (f"{MULTI_HEAD.format(causal)}(q, k, v, {more}, pk, pv)", 3)
        for causal in (0, 1)
        for more in ('"", "", ""', 'bias, real, ""', '"", real, added')
    ),
    (f"{MULTI_HEAD.format(1)}(q, k, v, bias)", 3),
]


def feed_of(call, rank, batch, rows, keys, past):
    """The last row of the batch is padded on the left, so its first queries see no key."""
    past *= "pk" in call
    real = np.ones((batch, past + keys), np.int32)
    real[-1, :2] = 0
    seen = np.broadcast_to(real[:, None, None] > 0, (batch, 1, rows, past + keys))
    feed = {"real": real, "seen": seen.copy()}
    feed["added"] = np.where(seen, signal(*seen.shape), -np.inf if "real" not in call else -9)
    feed["lowest"] = np.where(seen, 0, np.finfo(np.float32).min).astype(np.float32)
    for seed, (name, length) in enumerate({"q": rows, "k": keys, "v": keys}.items()):
        feed[name] = signal(
            *((batch, length, 16) if rank == 3 else (batch, 2, length, 8)), seed=seed
        )
    return feed | {"pk": signal(batch, 2, past, 8), "pv": signal(batch, 2, past, 8, seed=1)}


@pytest.mark.parametrize(("call", "rank"), CALLS)
def test_outputs_and_caches_stay(call, rank):
    new = "float[?,?,16]" if rank == 3 else "float[?,2,?,8]"
    cache, plane = "float[?,2,?,8]", "[?,1,?,?]"
    model = parse(
        f"""g ({new} q, {new} k, {new} v, {cache} pk, {cache} pv, int32[?,?] real,
               bool{plane} seen, float{plane} added, float{plane} lowest)
            => ({new} y, {cache} keys, {cache} values) {{ y, keys, values = {call} }}""",
        {"bias": (48,)},
        opset=23,
    )
    feeds = [feed_of(call, rank, *sizes) for sizes in SIZES]
    result = model.clone()
    shapes = infer_shapes(result, sizes_of(feeds[0]))
    assert can_spell_out(result.graph[0], shapes)
    spell_out(result, shapes, result.graph[0])
    assert_same_outputs(model, result, feeds)
    places = [i for i, node in enumerate(result.graph) if "Attention" in node.op_type]
    for place in places:
        tilings = [tiled for tiled, _ in forced_tilings(result, feeds[0], place)]
        assert len(tilings) >= 2
        for tiled in tilings:
            assert_same_outputs(model, tiled, feeds)
