"""Small decoders with a cache, in the forms that exporters write."""

import numpy as np

from tests.helpers import parse

HEADS, KV_HEADS, HEAD_SIZE, WORDS = 4, 2, 16, 50
_WIDTH, _KV_WIDTH = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
_WEIGHTS = {
    "table": (WORDS, _WIDTH),
    "to_q": (_WIDTH, _WIDTH),
    "to_k": (_WIDTH, _KV_WIDTH),
    "to_v": (_WIDTH, _KV_WIDTH),
    "to_words": (_WIDTH, WORDS),
}
_CACHE = f"float[B,{KV_HEADS},P,{HEAD_SIZE}]"
_PRESENT = f"float[B,{KV_HEADS},T,{HEAD_SIZE}]"
_PROJECTED = """x = Gather(table, ids)
    q = MatMul(x, to_q)  k = MatMul(x, to_k)  v = MatMul(x, to_v)"""
_SPLIT = """by_head = Constant<value_ints=[0,0,-1,16]>()
    q1 = Reshape(q, by_head)  q2 = Transpose<perm=[0,2,1,3]>(q1)
    k1 = Reshape(k, by_head)  k2 = Transpose<perm=[0,2,1,3]>(k1)
    v1 = Reshape(v, by_head)  v2 = Transpose<perm=[0,2,1,3]>(v1)"""
_JOINED = """o1 = Transpose<perm=[0,2,1,3]>(o2)
    by_token = Constant<value_ints=[0,0,-1]>()  o = Reshape(o1, by_token)"""
_PADDING = (
    """real = Cast<to=9>(mask)  two = Constant<value_ints=[1,2]>()  real4 = Unsqueeze(real, two)"""
)
_FORMS = {
    "plain": f"""{_SPLIT} {_PADDING}
        keys = Concat<axis=2>(old_keys, k2)  values = Concat<axis=2>(old_values, v2)
        all_k = Gather<axis=1>(keys, groups)  all_v = Gather<axis=1>(values, groups)
        zero = Constant<value_int=0>()  one = Constant<value_int=1>()
        past1 = Shape<start=2, end=3>(old_keys)  past = Squeeze(past1)
        total1 = Shape<start=2, end=3>(keys)  total = Squeeze(total1)
        rows = Range(past, total, one)  columns = Range(zero, total, one)
        last = Constant<value_ints=[1]>()  rows2 = Unsqueeze(rows, last)
        causal = LessOrEqual(columns, rows2)  seen = And(causal, real4)
        none = Constant<value_float=0.0>()  hidden = Constant<value_float=-1e30>()
        bias = Where(seen, none, hidden)
        turned = Transpose<perm=[0,1,3,2]>(all_k)
        scale = Constant<value_float=0.25>()  scaled = Mul(turned, scale)
        scores = MatMul(q2, scaled)  biased = Add(scores, bias)  shares = Softmax(biased)
        o2 = MatMul(shares, all_v)  {_JOINED}""",
    "standard": f"""{_SPLIT}
        o2, keys, values = Attention<is_causal=1>(q2, k2, v2, "", old_keys, old_values)
        {_JOINED}""",
    "multi-head": f"""mask32 = Cast<to=6>(mask)  q1 = Tanh(k)
        o1, keys, values = com.microsoft.MultiHeadAttention<num_heads={KV_HEADS}, unidirectional=1>
            (q1, k, v, "", mask32, "", old_keys, old_values)
        o = Concat<axis=2>(o1, o1)""",
    "grouped": f"""last = Constant<value_ints=[1]>()  one = Constant<value_int=1>()
        counts = ReduceSum<keepdims=0>(mask, last)  ends = Sub(counts, one)
        ends32 = Cast<to=6>(ends)
        lengths = Shape(mask)  total = Gather(lengths, one)  total32 = Cast<to=6>(total)
        o, keys, values = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={KV_HEADS}>
            (q, k, v, old_keys, old_values, ends32, total32)""",
}


def decoder(form="plain"):
    """No name tells what an input is for, and the grouped form leaves the head size open."""
    cache = _CACHE.replace(f"{HEAD_SIZE}]", "cache_dim]") if form == "grouped" else _CACHE
    text = f"""g (int64[B,S] ids, int64[B,S] mask, {cache} old_keys, {cache} old_values)
        => (float[B,S,{WORDS}] logits, {_PRESENT} keys, {_PRESENT} values) {{
        {_PROJECTED} {_FORMS[form]}
        logits = MatMul(o, to_words)
    }}"""
    groups = {"groups": np.arange(HEADS) // (HEADS // KV_HEADS)} if form == "plain" else {}
    return parse(text, _WEIGHTS | groups, opset=23)


def merged_decoder():
    """One branch for the first call, and one that reads the cache."""
    results = "(float[B,S,8] {0}_y, float[B,T,8] {0}_cache)"
    text = f"""g (float[B,S,8] x, float[B,E,8] encoder_states, float[B,P,8] cache, bool[1] switch)
        => (float[B,S,8] y, float[B,T,8] new_cache) {{
        y, new_cache = If(switch) <
            then_branch = later () => {results.format("a")} {{
                a_y = Tanh(x)  a_cache = Concat<axis=1>(cache, x) }},
            else_branch = first () => {results.format("b")} {{ b_y = Tanh(x)  b_cache = Neg(x) }}>
    }}"""
    return parse(text.replace("B,S", "B,seq").replace("B,E", "B,encoder_seq"))


def decoder_feed(tokens, past=0, batch=1, left_padding=0):
    rng = np.random.default_rng([tokens, past])
    mask = np.ones((batch, past + tokens), np.int64)
    mask[-1, :left_padding] = 0
    keys, values = rng.standard_normal((2, batch, KV_HEADS, past, HEAD_SIZE), np.float32)
    ids = rng.integers(0, WORDS, (batch, tokens))
    return {"ids": ids, "mask": mask, "old_keys": keys, "old_values": values}
