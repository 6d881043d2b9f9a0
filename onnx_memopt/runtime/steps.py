"""Runs one segment on given memory. Both executors go through here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.errors import MemoptError, first_line
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import KernelCall
from onnx_memopt.ops.scratch import requests_at
from onnx_memopt.runtime.memory import Device, TensorRef
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.segments import GraphSegment

_WRONG_SHAPE = (
    "shape verification failed",
    "pre-allocated output",
    "invalid dimensions for output",
)


def is_wrong_shape(error: Exception) -> bool:
    return any(sign in str(error) for sign in _WRONG_SHAPE)


class WrongShapeError(MemoptError):
    """A kernel made another shape than that of the memory it was given, and wrote nothing there."""

    def __init__(self, segment: int, cause: Exception) -> None:
        super().__init__(first_line(cause))
        self.segment = segment


class Stepper:
    def __init__(self, program: CutModel) -> None:
        self._program = program
        self._bindings: dict[int, tuple[object, ort.IOBinding]] = {}
        self.kept_scratch: dict[str, dict[str, TensorRef]] = {}
        """Scratch that Python operators keep for later nodes, by the names of those."""

    def run(
        self,
        index: int,
        inputs: Sequence[TensorRef],
        outputs: Sequence[TensorRef | Device],
        scratch: Mapping[str, TensorRef],
        run_options: ort.RunOptions | None,
    ) -> list[TensorRef]:
        """The outputs. One that is given as a device is allocated there, at the size it needs."""
        segment = self._program.segments[index]
        if segment.is_python:
            return self._run_python(index, segment, inputs, outputs, scratch)
        placed = [output for output in outputs if isinstance(output, TensorRef)]
        # Binding can copy to a GPU, and a binding holds on to what the runtime allocated for it.
        is_reusable = self._program.device.is_host and len(placed) == len(outputs)
        key = [tensor[:2] for tensor in (*inputs, *placed)] if is_reusable else None
        known_key, binding = self._bindings.get(index, (None, None))
        if key is None or key != known_key:
            binding = self._program.dispatcher.bind(segment, inputs, outputs)
            if is_reusable:
                self._bindings[index] = key, binding
        assert binding is not None
        if not self._program.device.is_host:
            binding.synchronize_inputs()  # The caller, or a Python operator, may use other streams.
        try:
            self._program.dispatcher.session.run_with_iobinding(binding, run_options)
        except Exception as error:  # The runtime's errors share no base class.
            if is_wrong_shape(error):
                raise WrongShapeError(index, error) from error
            raise
        if len(placed) == len(outputs):
            return placed
        return [
            TensorRef.of_ort_value(value, output) if isinstance(output, Device) else output
            for output, value in zip(outputs, binding.get_outputs(), strict=True)
        ]

    def _run_python(
        self,
        index: int,
        segment: GraphSegment,
        inputs: Sequence[TensorRef],
        outputs: Sequence[TensorRef | Device],
        scratch: Mapping[str, TensorRef],
    ) -> list[TensorRef]:
        (node,) = segment.nodes
        operator = self._program.operators[operator_name(node)]
        given = dict(zip(segment.inputs, inputs, strict=True))
        operands = [given[value] if value else None for value in node.inputs]
        itemsize = operands[0].dtype.bitwidth // 8 if operands and operands[0] else 4
        input_shapes = tuple(tensor.shape if tensor else None for tensor in operands)
        opset = self._program.model.opset_imports.get("", 1)
        unknown = (None,) * len(node.outputs)
        shapes = operator.shapes_of(KernelCall(node, input_shapes, unknown, itemsize, opset))

        planned = dict(zip(segment.outputs, outputs, strict=True))
        types = operator.types_of(node, operands[0].dtype if operands and operands[0] else None)
        results = []
        for value, shape, dtype in zip(node.outputs, shapes, types, strict=True):
            output = planned.get(value, self._program.device)
            if isinstance(output, TensorRef) and output.shape != shape:
                raise WrongShapeError(index, ValueError(f"{value.name!r} has shape {shape}"))
            if isinstance(output, Device):
                output = output.empty(shape, dtype or ir.DataType.FLOAT)
            results.append(output)

        handed = self.kept_scratch.pop(node.name or "", {})
        for request in requests_at(KernelCall(node, input_shapes, tuple(shapes), itemsize, opset)):
            nbytes = request.nbytes or 0
            block = scratch.get(request.name)
            if block is None or block.nbytes < nbytes:
                block = self._program.device.allocate(nbytes)
            handed[request.name] = block._replace(shape=(nbytes,))
            if request.until is not None:
                self.kept_scratch.setdefault(request.until, {})[request.name] = handed[request.name]
        operator.run(node, operands, results, handed)
        return [result for value, result in zip(node.outputs, results, strict=True) if value.name]
