"""Whether the very kernel that a node gets, on this provider and runtime, is right in place."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from onnx_memopt.limits import SMALL_ELEMENTS
from onnx_memopt.ops.aliasing import declared_pairs, is_runtime_overwrite
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.plan.records import Pair
from onnx_memopt.runtime.dispatch import bind_tensors
from onnx_memopt.runtime.launcher import Launcher
from onnx_memopt.runtime.memory import Array, Shape, TensorRef


class Prober:
    """Runs a kernel once apart and once in place, on small inputs, and remembers the answer."""

    def __init__(self, model: ir.Model, launcher: Launcher) -> None:
        self._model, self._launcher = model, launcher
        self._answers: dict[Hashable, bool] = {}

    def is_safe(self, node: ir.Node, pair: Pair, shapes: Shapes) -> bool:
        ours = (p for p in declared_pairs(node) if (p.input, p.output) == (pair.input, pair.output))
        if self._launcher.device.is_host and any(is_runtime_overwrite(node, p) for p in ours):
            return True
        given = [value for value in node.inputs if value is not None]
        if any(shapes.nbytes(value) is None for value in given):
            return False
        # Kernels choose their path by type, and by which axes broadcast.
        operands = tuple(
            value
            and (shapes.dtype(value), tuple(size == 1 for size in shapes.concrete(value) or ()))
            for value in node.inputs
        )
        outputs = tuple(bool(value.name) for value in node.outputs)
        attributes = repr(sorted(node.attributes.items()))
        key = node.op_identifier(), attributes, operands, outputs, pair.input, pair.output
        if key not in self._answers:
            try:
                self._answers[key] = self._agrees(node, pair, shapes)
            except Exception:  # A kernel that refuses the probe has not been shown to be safe.
                self._answers[key] = False
        return self._answers[key]

    def _agrees(self, node: ir.Node, pair: Pair, shapes: Shapes) -> bool:
        feed = _sample_inputs(node, pair, shapes)
        settings = {"log_severity_level": 4, "enable_profiling": False}
        session = self._launcher.open_as_is(self._one_node_model(node, feed), settings)
        names = [output.name for output in session.get_outputs()]
        wanted = dict(zip(names, session.run(None, feed), strict=True))

        device = self._launcher.device
        inputs = {name: device.upload(TensorRef.of_array(array)) for name, array in feed.items()}
        outputs = {
            name: device.empty(array.shape, ir.DataType.from_numpy(array.dtype))
            for name, array in wanted.items()
        }
        shared, target = inputs[f"in{pair.input}"], f"out{pair.output}"
        if shared.nbytes != outputs[target].nbytes:
            return False
        outputs[target] = shared._replace(shape=wanted[target].shape, dtype=outputs[target].dtype)
        binding: ort.IOBinding = session.io_binding()
        bind_tensors(binding, inputs, outputs)
        session.run_with_iobinding(binding)
        return all(outputs[name].to_numpy().tobytes() == wanted[name].tobytes() for name in names)

    def _one_node_model(self, node: ir.Node, feed: dict[str, Array]) -> bytes:
        proto = ir.serde.serialize_node(node)
        proto.input[:] = [f"in{i}" if name else "" for i, name in enumerate(proto.input)]
        proto.output[:] = [f"out{i}" if name else "" for i, name in enumerate(proto.output)]
        inputs = [
            helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        return helper.make_model(
            helper.make_graph([proto], "probe", inputs, outputs),
            ir_version=max(self._model.ir_version, 4),
            opset_imports=[
                helper.make_opsetid(*item) for item in self._model.opset_imports.items()
            ],
        ).SerializeToString()


def _sample_inputs(node: ir.Node, pair: Pair, shapes: Shapes) -> dict[str, Array]:
    resized = _probe_lengths(shapes.concrete(node.inputs[pair.input]) or ())
    generator = np.random.default_rng(0)
    feed = {}
    for index, value in enumerate(node.inputs):
        if value is None or (dtype := shapes.dtype(value)) is None:
            continue
        shape = tuple(resized.get(length, length) for length in shapes.concrete(value) or ())
        constant = shapes.constant(value)
        if constant is not None and constant.shape == shape and not dtype.is_floating_point():
            numbers = constant  # Axes or indices, perhaps.
        elif dtype == ir.DataType.BOOL:
            numbers = generator.random(shape) < 0.5
        else:
            low, high = (0.1, 2.0) if dtype.is_floating_point() else (1.0, 9.0)
            numbers = generator.uniform(low, high, shape)
        feed[f"in{index}"] = np.array(numbers, dtype.numpy())
    return feed


def _probe_lengths(shape: Shape) -> dict[int, int]:
    """New lengths for old ones. Equal lengths stay equal, so that the operands still agree."""
    resized = {length: length or 2 for length in shape}

    def elements() -> int:
        return math.prod(resized[length] for length in shape)

    for length in shape:
        while elements() > 2 * SMALL_ELEMENTS and resized[length] > 3:
            resized[length] = resized[length] // 2 | 1
    # A probe of few elements would vouch for larger sizes too.
    first = next((length for length in shape if length != 1), None)
    while first is not None and elements() < SMALL_ELEMENTS // 2:
        resized[first] = resized[first] * 2 + 1
    return resized
