"""Small graphs and inputs of the kinds on which a plausible rewrite is wrong.

Chains of example calls seldom hold these: each needs a run of operators, and inputs to suit.
"""

import random

import numpy as np

from tests.fuzz.calls import chosen
from tests.fuzz.graphs import Trial
from tests.helpers import parse, signal

_ROWS = (24, 37, 64, 9, 2)
_CONSTANTS = {
    **{f"a{n}": np.array([n]) for n in (0, 1, 2)},
    **{f"i{n}": np.array(n) for n in (0, 1)},
    "last": np.array([-1]),
    "zero": np.array(0, np.float32),
    "banned": np.array([-1e9, 0, 0, 0, 0, 0], np.float32),
}
_ENDINGS = [
    "y = Identity(z)",
    "y = Add(z, banned)",  # a sentinel, which must not set the scale of the comparison
    "y = ArgMax<axis = 1, keepdims = {0|1}>(z)",
]


def _floats(**numbers):
    return {name: np.array(number, np.float32) for name, number in numbers.items()}


def _with(array, index, value):
    array[index] = value
    return array


def _float_lengths(rng):
    """The products pass 2**24, as those of a length and a sample rate do."""
    top, bottom = rng.choice([(160, 441), (147, 160), (2, 3), (1, 2), (5, 7)])
    rate = rng.choice([1_000_003, 2**20, 999_999])
    lines = """s = Shape(x) n = Gather(s, a0)
        {m = Mul(n, top) p = Cast<to = 1>(m)|m = Cast<to = 1>(n) p = Mul(m, real_top)}
        q = Div(p, bottom) r = {Ceil|Floor|Identity}(q) count = Cast<to = 7>(r)
        {cut = Slice(x, a0, count, a0)|
        e = Squeeze(count) places = Range(i0, e, i1) cut = Gather(x, places)}
        h = Tanh(cut) y = Sin(h)"""
    weights = {"top": np.array([top * rate])} | _floats(real_top=top * rate, bottom=bottom * rate)
    lengths = (50, *(bottom * rng.randint(5, 40) + rng.choice([0, 0, 1]) for _ in range(8)))
    return "float[N, 6] x", lines, weights, [{"x": signal(n, 6)} for n in lengths]


def _differences(rng):
    """Only the true difference of two neighbours is a valid index or divisor."""
    lines = """padded = Pad(x, pads) before = Slice(padded, a0, last, a0) gap = Sub(x, before)
        {e = Gather(table, gap)|e = GatherElements(grid, gap)|
        at = Unsqueeze(gap, a2) e = GatherND(table, at)|
        real = Cast<to = 1>(x) e = ScatterElements<axis = 1, reduction = "add">(real, gap, real)|
        lens = ReduceMin<keepdims = 0>(gap, a1) real = Cast<to = 1>(x)
        e = ReverseSequence<batch_axis = 0, time_axis = 1>(real, lens)|
        near = Less(gap, six) one = Cast<to = 7>(near) whole = {Div|Mod}(x, one)
        e = Cast<to = 1>(whole)} z = Neg(e)"""
    weights = {"pads": np.array([1, 0, 0, 0]), "six": np.array(6), "table": (6,), "grid": (6, 6)}
    draw = np.random.default_rng(rng.randrange(99))
    feeds = [{"x": draw.integers(1, 6, (n, 6)).cumsum(0)} for n in _ROWS]
    return "int64[N, 6] x", f"{lines} {rng.choice(_ENDINGS)}", weights, feeds


def _quantisers(rng):
    """Pairs in a row, which the runtime merges unless something else reads between them."""
    lines, source = "h = Sin(x)", "h"
    weights = {"centre": np.array(rng.choice([128, 100]), np.uint8)}
    for i, scale in enumerate(rng.sample([0.25, 0.1, 0.02, 0.007], rng.choice([2, 2, 3]))):
        weights |= _floats(**{f"s{i}": scale})
        lines += f""" q{i} = QuantizeLinear({source}, s{i}, centre)
            d{i} = DequantizeLinear(q{i}, s{i}, centre)"""
        source = f"d{i}"
        if rng.random() < 0.3:
            lines, source = f"{lines} e{i} = {{Identity|Cast<to = 1>|Neg}}({source})", f"e{i}"
    lines += f" t = Sin({source}) z = Add(t, {{x|x|x|d0}}) {rng.choice(_ENDINGS)}"
    return "float[N, 6] x", lines, weights, [{"x": signal(n, 6)} for n in _ROWS]


def _quantised_matrix(rng):
    """The runtime fuses a product with a quantised matrix only if it shares nothing."""
    lines = """w = DequantizeLinear(q, scale) h = MatMul(x, w) t = Sin(h)
        {z = Cos(t)|z = MatMul(t, w)|total = ReduceSum(w) z = Add(t, total)|
        v = DequantizeLinear({q|p}, {scale|equal|other}) z = MatMul(t, v)}"""
    draw = np.random.default_rng(rng.randrange(99))
    weights = {name: draw.integers(-99, 99, (32, 32), np.int8) for name in "qp"}
    weights |= _floats(scale=0.002, equal=0.002, other=0.003)
    feeds = [{"x": signal(n, 32)} for n in _ROWS]
    return "float[N, 32] x", f"{lines} y = Identity(z)", weights, feeds


def _extremes(rng):
    """Zeros beside overflow, and infinities among values whose exponentials underflow."""
    reducer = rng.choice(["Prod", "Prod", "LogSumExp", "Mean", "L2", "SumSquare", "Sum"])
    lines = f"h = Neg(x) t = Neg(h) y = Reduce{reducer}<keepdims = {{0|1}}>(t, a0)"
    feeds = [
        signal(24, 6),
        _with(np.full((64, 6), 1e30, np.float32), 0, 0),
        np.full((64, 6), 2e37, np.float32),
        _with(signal(64, 6) - 200, slice(1, None, rng.choice([2, 3])), -np.inf),
        _with(signal(37, 6), rng.randrange(37), rng.choice([np.inf, np.nan])),
    ]
    return "float[N, 6] x", lines, {}, [{"x": x} for x in feeds]


def _attention_bias(rng):
    """A number at a key that the causal mask hides from most rows."""
    inputs = "float[2, N, 4] x, float[2, 4, K] k, float[2, K, 4] v, float[K] bias"
    lines = """s = Shape(x) n = Gather(s, i1) places = Range(i0, n, i1)
        rows = Unsqueeze(places, a1) seen = LessOrEqual(places, rows)
        causal = Where(seen, zero, least) mask = Add(causal, bias) raw = MatMul(x, k)
        masked = Add(raw, mask) p = Softmax<axis = -1>(masked) y = MatMul(p, v)"""
    feeds = [
        {"x": signal(2, n, 4), "k": signal(2, 4, n), "v": signal(2, n, 4, seed=1)}
        | {"bias": _with(signal(n), rng.randrange(n // 2, n), number)}
        for n, number in ((24, 0), (37, np.nan), (24, np.nan), (31, np.inf), (24, -np.inf))
    ]
    return inputs, lines, _floats(least=rng.choice([-np.inf, np.finfo(np.float32).min])), feeds


def _recurrences(rng):
    """Windows before and after, so that tiles overlap by any amount, and sequences that end."""
    name, gates = rng.choice([("LSTM", 16), ("LSTM", 16), ("GRU", 12), ("RNN", 4)])
    window = "{Sin(%s)|Conv<pads = [{2, 2|4, 0|0, 4|9, 7}]{||, strides = [2]}>(%s, taps)}"
    ends = "h0, c0" if name == "LSTM" else "h0"
    lines = f"""a = {window % ("x", "x")} b = Transpose<perm = [2, 0, 1]>(a)
        s = Shape<end = 1>(b) n = Cast<to = 6>(s) counts = Min(lengths, n)
        steps, {ends} = {name}<hidden_size = 4>(b, w, r, bias, {{""|counts}}{{|, state}})
        c = Squeeze(steps, a1) {{d = Neg(c)|again = {name}<hidden_size = 4>(c, w, r)
        d = Squeeze(again, a1)}} e = Transpose<perm = [1, 2, 0]>(d) f = {window % ("e", "e")}
        end = Sum({ends}) turned = Transpose<perm = [1, 2, 0]>(end)
        y = {{Sin(f)|Add(f, turned)|Softmax(f)|Sin(turned)|CumSum(f, minus)}}"""
    weights = {"taps": (4, 4, 5), "w": (1, gates, 4), "r": (1, gates, 4), "bias": (1, 2 * gates)}
    draw = np.random.default_rng(rng.randrange(99))
    feeds = [
        {"x": signal(3, 4, n), "state": signal(1, 3, 4) / 4}
        | {"lengths": draw.choice([0, 1, n // 3, n // 2, n, n], 3).astype(np.int32)}
        for n in (48, 101, 37, 64, 17, 9, 2, 1, 40)
    ]
    feeds[-1]["x"][1, 0, rng.randrange(40)] = np.nan
    inputs = "float[3, 4, N] x, float[1, 3, 4] state, int32[3] lengths"
    return inputs, lines, weights | {"minus": np.array(-1)}, feeds


def _messages(rng):
    """Edges repeat and count from the end, and a second scatter waits for the first."""
    reduction = '<reduction = "{add|add|max|min|mul|none}">'
    scatter = f"{{ScatterElements{reduction}(%s, where, %s)|ScatterND{reduction}(%s, column, %s)}}"
    lines = f"""a = Gather(x, source) m = Sin(a) column = Unsqueeze(target, a1)
        s = Shape(m) where = Expand(column, s) first = {scatter % (("x", "m") * 2)}
        {{y = Neg(first)|b = Gather(first, source) t = Cos(b) n = Mul(t, m)
        y = {scatter % (("first", "n") * 2)}}}"""
    draw = np.random.default_rng(rng.randrange(99))
    feeds = [
        {"x": signal(n, 6), "source": draw.integers(-n, n, e), "target": draw.integers(-n, n, e)}
        for n, e in ((5, 24), (7, 61), (40, 9), (1, 1), (3, 0), (9, 37))
    ]
    feeds[-1]["x"][rng.randrange(9), 0] = rng.choice([np.nan, np.inf])
    return "float[N, 6] x, int64[E] source, int64[E] target", lines, {}, feeds


def _sums_of_products(rng):
    """Over rows that have halos, over merged axes, and over groups of channels."""
    lines = """a = {Sin(x)|Conv<pads = [3, 1]>(x, taps)} b = {Cos(a)|Conv<pads = [0, 4]>(a, taps)}
        {t = Transpose<perm = [0, 2, 1]>(b) z = MatMul(a, t)|
        z = Einsum<equation = "{bcn,bdn->bcd|bcn,bdn->dc}">(a, b)|
        t = Transpose<perm = [0, 2, 1]>(b) f = Flatten<axis = 2>(t)
        z = Gemm<transA = 1>(f, f, bias)|
        wide = Conv(b, up, more) r = Relu(wide) g = Conv<group = {12>(r, each|6>(r, pairs}, more)
        h = Tanh(g) z = Conv(h, down, bias)} y = Neg(z)"""
    weights = {"taps": (6, 6, 5), "bias": (6,), "up": (12, 6, 1), "more": (12,)}
    weights |= {"each": (12, 1, 2), "pairs": (12, 2, 2), "down": (6, 12, 1)}
    feeds = [{"x": signal(b, 6, n)} for b, n in ((2, 24), (3, 61), (1, 9), (2, 2), (2, 37))]
    feeds[-1]["x"][1, 0, rng.randrange(37)] = rng.choice([np.nan, np.inf])
    return "float[B, 6, N] x", lines, weights, feeds


def _lookups(rng):
    """A few entries of a table of all pairs. What lies between them must not spread."""
    lines = """t = Transpose(x) all = MatMul(x, t) table = {Sin(all)|Log(all)}
        {z = GatherND(table, pairs)|z = Gather<axis = {0|1}>(table, pairs)|
        z = GatherElements<axis = {0|1}>(table, pairs)} y = Neg(z)"""
    draw = np.random.default_rng(rng.randrange(99))
    sizes = ((24, 5), (37, 30), (9, 0), (2, 2), (64, 11))
    feeds = [{"x": signal(n, 6), "pairs": draw.integers(-n, n, (e, 2))} for n, e in sizes]
    return "float[N, 6] x, int64[E, 2] pairs", lines, {}, feeds


HAZARDS = {
    "float lengths": _float_lengths,
    "differences as indices": _differences,
    "quantisers in a row": _quantisers,
    "quantised matrix": _quantised_matrix,
    "extreme values": _extremes,
    "attention bias": _attention_bias,
    "recurrences": _recurrences,
    "messages": _messages,
    "sums of products": _sums_of_products,
    "lookups": _lookups,
}


class Hazard:
    """Number `turn` of the kinds above, with what the fuzzer reads of a `Chain`."""

    operators, opset, real, last = (), 21, np.float32, "y"

    def __init__(self, seed, turn):
        self.random, self.name = random.Random(seed), list(HAZARDS)[turn % len(HAZARDS)]
        self._inputs, text, weights, feeds = HAZARDS[self.name](self.random)
        while "|" in text:
            text = chosen(text, self.random.choice)
        words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
        self._weights = {k: v for k, v in (_CONSTANTS | weights).items() if k in words}
        self.lines = [line.strip() for line in text.splitlines()]
        self.trials = [Trial([], feed=feed) for feed in feeds]

    def model(self, change=dict):
        """The weights are settings, so `change` leaves them alone."""
        body = "\n".join(self.lines)
        kind = "int64" if "ArgMax" in body else "float"
        return parse(f"g ({self._inputs}) => ({kind}[] y) {{ {body} }}", self._weights, self.opset)
