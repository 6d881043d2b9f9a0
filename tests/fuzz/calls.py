"""Turning an operator's example calls into nodes, weights and inputs.

docs/architecture.md gives their notation.
"""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnxruntime.capi._pybind_state import get_all_operator_schema

from onnx_memopt.ops.nodes import qualified_name
from tests.helpers import parse, signal, weight

DEFAULT_OPSET = 23
_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_CALL = re.compile(r"(<.*>(?= ))?(.*?)(?: ->(\S+))?(?: @(\d+))?")
_OPERAND = re.compile(r"(\w*)(?:\[([^\]]*)\])?(?:=(.*))?")
_TYPE_NAMES = {"float32": "float", "float64": "double"}
_IN_RUNTIME = {qualified_name(each.domain, each.name) for each in get_all_operator_schema()}


def is_in_runtime(operator):
    """Older releases lack the newest operators."""
    return operator in _IN_RUNTIME


def evaluate(text, sizes):
    return eval(text, {"__builtins__": {}, "inf": np.inf}, sizes)


def letters(text):
    return re.findall("[A-Z]", text)


def variants(example):
    """Enough texts to take each alternative of each choice once."""
    most = max((choice.count("|") for choice in _CHOICE.findall(example)), default=0)
    for turn in range(most + 1):
        yield chosen(example, lambda options, turn=turn: options[turn % len(options)])


def chosen(example, pick):
    return _CHOICE.sub(lambda found: pick(found[1].split("|")), example)


@dataclass(frozen=True)
class Input:
    dtype: np.dtype
    dims: list[str]
    fill: str | None = None

    def declared(self, name):
        dims = ",".join("?" if letters(size) else size for size in self.dims)
        kind = _TYPE_NAMES.get(self.dtype.name, self.dtype.name)
        return f"{kind}[{dims}] {name}" if dims else f"{kind} {name}"

    def shape(self, sizes):
        return [evaluate(size, sizes) for size in self.dims]

    def array(self, shape, sizes, seed):
        if self.fill is not None:
            return np.full(shape, evaluate(self.fill, sizes), self.dtype)
        values = signal(*shape, seed=seed)
        if self.dtype.kind == "b":
            return np.asarray(values > -1)
        return np.asarray(values if self.dtype.kind == "f" else np.abs(values) * 7 % 4, self.dtype)


class Call:
    """One node, with names that start with `stem`. Floats have the type `real`."""

    def __init__(self, operator, text, real=np.float32, stem="v"):
        attributes, operands, outputs, opset = _CALL.fullmatch(text).groups()
        self.operator, self.text, self.opset = operator, text, int(opset or DEFAULT_OPSET)
        self.inputs, self.weights, self.lines = {}, {}, []
        self.drawn = []
        """The weights that hold random floats, and no setting."""
        self._real, self._names = np.dtype(real), (f"{stem}_{n}" for n in itertools.count())
        names = [self._operand(spec, i == 0) for i, spec in enumerate(operands.split())]
        results = [next(self._names) if mark == "x" else '""' for mark in outputs or "x"]
        self.outputs = [name for name in results if name != '""']
        self.lines.append(
            f"{', '.join(results)} = {operator}{attributes or ''}({', '.join(names)})"
        )

    def _operand(self, spec, is_first):
        if spec == "_":
            return '""'
        kind, dims, fill = _OPERAND.fullmatch(spec).groups()
        if kind == "shape":
            return self._node("Concat<axis = 0>", *map(self._length, dims.split(",")))
        if dims is None:
            array = np.array(evaluate(fill, {}))
            return self._weight(array.astype(kind or (self._real if array.dtype == float else int)))
        made = Input(np.dtype(kind or self._real), dims.split(",") if dims else [], fill)
        if is_first or letters(spec):
            return self._input(made)
        if made.dtype.kind == "f" and fill is None:
            self.drawn.append(self._weight(weight(spec, made.shape({})).astype(made.dtype)))
            return self.drawn[-1]
        return self._weight(made.array(made.shape({}), {}, len(self.weights)))

    def _length(self, text):
        if not letters(text):
            return self._weight(np.array([int(text)]))
        times, _, letter = text.rpartition("*")
        holder = next((name for name, spec in self.inputs.items() if letter in spec.dims), None)
        holder = holder or self._input(Input(self._real, [letter]))
        axis = self.inputs[holder].dims.index(letter) - len(self.inputs[holder].dims)
        length = self._node("Gather", self._node("Shape", holder), self._weight(np.array([axis])))
        return self._node("Mul", length, self._length(times)) if times else length

    def _node(self, call, *inputs):
        name = next(self._names)
        self.lines.append(f"{name} = {call}({', '.join(inputs)})")
        return name

    def _input(self, spec):
        self.inputs[name := next(self._names)] = spec
        return name

    def _weight(self, array):
        self.weights[name := next(self._names)] = array
        return name

    def feed(self, sizes):
        specs = enumerate(self.inputs.items())
        return {name: spec.array(spec.shape(sizes), sizes, seed) for seed, (name, spec) in specs}

    def model(self, opset=None):
        return assembled(self.inputs, self.outputs, self.lines, self.weights, opset or self.opset)


def assembled(inputs, outputs, lines, weights, opset):
    declared = ", ".join(spec.declared(name) for name, spec in inputs.items())
    body = "\n".join(lines)
    return parse(f"g ({declared}) => ({', '.join(outputs)}) {{ {body} }}", weights, opset)


def with_output_types(model, arrays):
    for value, array in zip(model.graph.outputs, arrays, strict=True):
        value.dtype = ir.DataType.from_numpy(array.dtype)
    return model
