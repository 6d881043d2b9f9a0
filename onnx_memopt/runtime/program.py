"""A model, cut into segments and loaded. It holds the weights, and several Sessions share it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.liveness import analyse_liveness
from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.runtime.dispatch import Dispatcher
from onnx_memopt.runtime.launcher import Launcher
from onnx_memopt.runtime.memory import HOST, PLAIN_TYPES, Device, TensorRef
from onnx_memopt.runtime.operators import PythonOperator, runtime_rules
from onnx_memopt.runtime.probe import Prober
from onnx_memopt.runtime.segments import (
    LEAST_LARGE_BYTES,
    GraphSegment,
    cut,
    fixed_bytes_of,
    largeness_on_gpu,
    largeness_on_host,
)

# Each leaf of the dispatch tree gives every output slot a value, so loading grows with the product.
_MAX_LEAF_OUTPUTS = 200_000


class CutModel:
    """A model that is cut into segments. Raises `InputError` for a graph that cannot be."""

    def __init__(
        self,
        model: ir.Model,
        launcher: Launcher,
        operators: Mapping[str, PythonOperator],
        folder: Path,
    ) -> None:
        self.model, self.device, self.operators = model, launcher.device, operators
        self._rules = runtime_rules(operators)
        shapes = self.shapes_at(Sizes())
        largeness = largeness_on_host(shapes)
        if not self.device.is_host:
            largeness = largeness_on_gpu(model.graph, self.shapes_at(resolve_sizes(model)))
        segments = cut(list(model.graph), shapes, largeness, operators)
        self.segments = [segment for segment in segments if segment.outputs]
        self.segment_of = {
            node: index for index, segment in enumerate(self.segments) for node in segment.nodes
        }
        self.liveness = analyse_liveness(model.graph)
        self.dtypes = _crossing_types(self.segments, shapes)
        self.last_use = {
            value: index
            for index, segment in enumerate(self.segments)
            for value in (*segment.outputs, *segment.inputs)
        }
        """The last segment to be handed each value, if only for its shape."""
        self._on_host = {
            value
            for value, dtype in self.dtypes.items()
            if dtype.is_integer()
            and (fixed_bytes_of(value, shapes) or math.inf) < LEAST_LARGE_BYTES
        }
        self.constants = {
            value: self.device_of(value).upload(TensorRef.of_array(value.const_value.numpy()))
            for value in self.dtypes
            if value.const_value is not None and value.producer() is None
        }
        """Defaults of inputs, and the weights of Python operators."""
        self.prober = Prober(model, launcher)
        self.dispatcher = Dispatcher(model, self.segments, self.dtypes, shapes, launcher, folder)
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors(model))
        self.weight_bytes += self.dispatcher.extra_weight_bytes

    def shapes_at(self, sizes: Sizes) -> Shapes:
        return planning_shapes(self.model, sizes, self._rules)

    def device_of(self, value: ir.Value) -> Device:
        """The device that holds a value. Small integers are shapes, which stay on the host."""
        return HOST if value in self._on_host else self.device


def _crossing_types(
    segments: Sequence[GraphSegment], shapes: Shapes
) -> dict[ir.Value, ir.DataType]:
    if any(segment.is_python and len(segment.nodes) > 1 for segment in segments):
        raise InputError("a value that is no plain tensor is alive across a Python operator")
    widest = max((len(segment.outputs) for segment in segments), default=0)
    if len(segments) * max(widest, 10) > _MAX_LEAF_OUTPUTS:
        raise InputError(f"{len(segments):,} segments are too many")
    dtypes = {}
    for segment in segments:
        for value in (*segment.inputs, *segment.outputs):
            dtype = shapes.dtype(value)
            if dtype is None or dtype not in PLAIN_TYPES:
                raise InputError(f"{value.name!r} is no tensor of booleans, integers or floats")
            dtypes[value] = dtype
    return dtypes
