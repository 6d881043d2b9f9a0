"""Seeded chains of example calls, with inputs on which the runtime runs them."""

import random
import re
from dataclasses import dataclass, field

import numpy as np

from onnx_memopt.ops.families import BUILT_IN
from onnx_memopt.ops.record import Trait
from tests.fuzz.calls import (
    Call,
    Input,
    assembled,
    chosen,
    is_in_runtime,
    letters,
    with_output_types,
)
from tests.helpers import session
from tests.ops import examples

EXAMPLES = {
    name: [text for text, cuts in examples.EXAMPLES.get(name, {}).items() if cuts]
    for name, record in BUILT_IN.items()
    if (record.factors or Trait.REGROUPS in record.traits) and is_in_runtime(name)
}
OPERATORS = sorted(EXAMPLES)
_EXAMPLES = [(name, text) for name in OPERATORS for text in EXAMPLES[name]]
_WEIGHTS = [1 + 2 * text.count("|") for _, text in _EXAMPLES]
_OPSETS = (11, 13, 17, 18, 21, 24)
_REALS = [np.float32] * 8 + [np.float16] * 3 + [np.float64]
_LETTERS = "BHWD"
_TRIES = 12
# What these make of a NaN depends on where in a vector register it falls.
_UNSURE_OF_NAN = re.compile("Max|Min|Hardmax|LogSoftmax|TopK|Quantize")
_DIES_IF_EMPTY = re.compile("LSTM|GRU|RNN|Einsum|InstanceNorm|GroupQuery|FeatureVectorizer|Skip")
_FORESTS = {  # no version of their domain has both kinds
    f"ai.onnx.ml.TreeEnsemble{kind}": bool(kind) for kind in ("", "Classifier", "Regressor")
}


@dataclass
class Trial:
    """One set of inputs, and what the chain so far makes of it."""

    lengths: list[int]
    """What a dynamic length is drawn from."""
    is_uneven: bool = False
    """Whether one length that two operands share differs between them."""
    gain: float = 1.0
    special: float | None = None
    feed: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)


def _trials(rng):
    """The first has the target size."""
    usual, equal = list(range(9, 25)), [rng.randint(6, 14)]
    return [
        Trial(rng.choice([usual, usual, equal, [*usual[:4], 0, 1]]), rng.random() < 0.15),
        Trial(usual, is_uneven=True),
        Trial([1, 2, 3], is_uneven=True),
        Trial([1, 1, 2, 3, 4, 5, 7]),
        Trial([0, 1, 6, 13]),
        Trial([0, 5, 11], is_uneven=True),
        Trial([2, 5, *range(40, 80, 7)]),
        Trial(usual, gain=300.0),
        Trial(usual, special=rng.choice([np.nan, np.inf, -np.inf])),
    ]


class Chain:
    """Each call reads the first result of the one before."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.real, self.trials = rng.choice(_REALS), _trials(rng)
        self.inputs, self.weights, self.lines, self.drawn = {}, {}, [], []
        self.operators, self.outputs, self.last = [], [], None
        # Every operator has its turn at the start, where nothing constrains its operands.
        name = OPERATORS[seed // 2 % len(OPERATORS)]
        first = (name, rng.choice(EXAMPLES[name])) if seed % 2 else self._example()
        call = self._call(*first)
        self.opset = call.opset if rng.random() < 0.6 else rng.choice(_OPSETS)
        if not self._append(call):
            self.real, self.opset, self.trials = np.float32, None, _trials(rng)
            self.trials[0] = Trial(self.trials[1].lengths)
            call = self._call(*first)
            self.opset = call.opset
            self._append(call)
        for _ in range(rng.randint(0, 4) if self.last else 0):
            any(self._append(self._call(*self._example())) for _ in range(_TRIES))

    def _example(self):
        return self.random.choices(_EXAMPLES, _WEIGHTS)[0]

    def _call(self, name, example):
        return Call(name, chosen(example, self.random.choice), self.real, f"v{len(self.lines)}")

    def _append(self, call):
        """Add the call if it fits, and keep the trials on which it runs."""
        first = next(iter(call.inputs))
        if len({_FORESTS.get(name) for name in (*self.operators, call.operator)} - {None}) > 1:
            return False
        if self.last is not None:
            spec, given = call.inputs[first], self.trials[0].values[self.last]
            pairs = zip(spec.dims[::-1], given.shape[::-1], strict=False)
            fits = all(letters(size) or int(size) == length for size, length in pairs)
            if not fits or given.dtype != spec.dtype or given.ndim - len(spec.dims) not in (0, 1):
                return False
            call.inputs[first] = Input(
                spec.dtype, ["X"] * (given.ndim - len(spec.dims)) + spec.dims
            )
        runs = self._runs(call, first)
        if not runs:
            return False
        self.trials = [trial for trial, _, _ in runs]
        lines = call.lines
        if self.last is not None:
            lines = [re.sub(rf"\b{first}\b", self.last, line) for line in lines]
            del call.inputs[first]
        for trial, feed, results in runs:
            trial.feed.update({name: feed[name] for name in call.inputs})
            trial.values.update(zip(call.outputs, results, strict=True))
        self.inputs |= call.inputs
        self.weights |= call.weights
        self.lines += lines
        self.drawn += call.drawn
        self.operators.append(call.operator)
        self.outputs += call.outputs[1:]
        self._branch(call.outputs[0])
        return True

    def _runs(self, call, first):
        runs = []
        try:
            running = session(call.model(self.opset))
        except Exception:  # no such kernel in this opset or type
            return runs
        for trial in self.trials:
            feed = self._feed(call, first, trial)
            try:
                if feed is not None and is_defined(call.operator, list(feed.values())):
                    runs.append((trial, feed, running.run(None, feed)))
            except Exception:  # the runtime's errors share no base class
                pass
            if not runs:
                break
        return runs

    def _feed(self, call, first, trial):
        rng = self.random
        sizes = {letter: rng.choice(trial.lengths) for letter in _LETTERS}
        sizes["B"] = sizes["B"] if len(trial.lengths) == 1 else min(sizes["B"], rng.randint(2, 6))
        sizes["D"] = min(sizes["D"], 12)
        feed = {}
        if self.last is not None:
            feed[first] = trial.values[self.last]
            sizes.update(zip(call.inputs[first].dims, feed[first].shape, strict=True))
            if feed[first].size > 2**17:
                return None
        shapes = {name: spec.shape(sizes) for name, spec in call.inputs.items() if name not in feed}
        axes = [
            (n, i) for n in shapes for i, size in enumerate(call.inputs[n].dims) if letters(size)
        ]
        if trial.is_uneven and axes:
            name, axis = rng.choice(axes)
            shapes[name][axis] = rng.choice([1, 1, 0, 2 * shapes[name][axis]])
        for name, shape in shapes.items():
            feed[name] = array = call.inputs[name].array(shape, sizes, rng.randrange(99))
            if array.dtype.kind == "f":
                array *= trial.gain
                if trial.special is not None and array.size:
                    array.flat[rng.choice([0, -1, rng.randrange(array.size)])] = trial.special
        return feed

    def _branch(self, result):
        """Now and then a value has other readers, and a skip connection passes a call."""
        before, self.last, draw = self.last, result, self.random.random()
        if before is None:
            return
        if draw < 0.15:
            self.outputs.append(before)
        elif draw < 0.3:
            self._derive(f"{result}_shape", f"Shape({before})", lambda v: np.array(v[before].shape))
            self.outputs.append(f"{result}_shape")
        elif self.operators[-1] == "Neg":  # the sum would be nothing but rounding
            return
        elif draw < 0.6 and _can_add(self.trials[0].values[before], self.trials[0].values[result]):
            self.trials = [t for t in self.trials if _can_add(t.values[before], t.values[result])]
            self.last = f"{result}_sum"
            self._derive(self.last, f"Add({before}, {result})", lambda v: v[before] + v[result])

    def _derive(self, name, call, compute):
        self.lines.append(f"{name} = {call}")
        for trial in self.trials:
            with np.errstate(all="ignore"):
                trial.values[name] = np.asarray(compute(trial.values))

    def model(self, change=dict):
        """`change` maps the random weights to others."""
        weights = self.weights | change({name: self.weights[name] for name in self.drawn})
        outputs = [self.last, *self.outputs]
        model = assembled(self.inputs, outputs, self.lines, weights, self.opset)
        return with_output_types(model, [self.trials[0].values[name] for name in outputs])


def _can_add(a, b):
    pairs = zip(a.shape, b.shape, strict=False)
    is_alike = a.dtype == b.dtype and a.dtype.kind == "f" and a.ndim == b.ndim
    return is_alike and all(m == n or 1 in (m, n) for m, n in pairs)


def is_defined(operator, arrays):
    """False where the runtime is known to die, or has no one answer."""
    if _UNSURE_OF_NAN.search(operator) and any(np.isnan(array).any() for array in arrays):
        return False
    if operator == "Attention" and arrays[0].dtype == np.float64:
        return False  # spelled out by the runtime, in a form where masks enlarge the result
    if operator == "PRelu":  # the runtime lets the slope enlarge the input, but plans otherwise
        return np.broadcast_shapes(*(array.shape for array in arrays)) == arrays[0].shape
    if all(array.size for array in arrays):
        return True
    if operator.endswith("Concat"):
        model = next((array for array in arrays if array.size), arrays[0])
        others = {(a.shape[0], *a.shape[2:]) for a in arrays if a.shape[1] or a is model}
        return len(others) == 1  # or else some of the result is never written
    return not _DIES_IF_EMPTY.search(operator)
