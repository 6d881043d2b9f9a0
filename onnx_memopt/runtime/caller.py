"""The caller's NumPy, DLPack and OrtValue memory, checked against the model's interface."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.errors import InputError, first_line
from onnx_memopt.runtime.executor import CallerMemory
from onnx_memopt.runtime.interface import Argument, Interface
from onnx_memopt.runtime.memory import HOST, PLAIN_TYPES, Device, TensorRef

_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in PLAIN_TYPES}
_DLPACK_HOST, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3
_LEGACY_DEFAULT_STREAM = 1


def is_plain(argument: Argument) -> bool:
    return argument.type in _TYPES


def call_for_feed(interface: Interface, feed: Mapping[str, Any], device: Device) -> CallerMemory:
    """The memory of a plain run. What cannot be used as it is, is copied."""
    inputs = {}
    for argument in _fed_arguments(interface, feed):
        content = feed[argument.name]
        if not hasattr(content, "__dlpack__"):
            content = _converted(argument, content)
        elif _device_of(argument, content).is_host and not isinstance(content, ort.OrtValue):
            content = np.require(_host_array(argument, content), requirements=["C", "A"])
        inputs[argument.name] = _adopt(argument, content, {HOST, device})
        _check_declared_shape(argument, inputs[argument.name])
    return CallerMemory(inputs)


def call_for_binding(
    interface: Interface,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    donate: Collection[str],
    device: Device,
    host_inputs: Collection[str],
) -> CallerMemory:
    """The memory of a zero-copy run. Whatever would take a copy is an error."""
    donated = frozenset([donate] if isinstance(donate, str) else donate)
    if stray := donated - inputs.keys():
        raise InputError(f"cannot donate {min(stray)!r}: it is not among the bound inputs")
    bound = {}
    for argument in _fed_arguments(interface, inputs):
        name = argument.name
        devices = {device, HOST} if name in host_inputs else {device}
        bound[name] = _adopt(argument, inputs[name], devices, is_written=name in donated)
        _check_declared_shape(argument, bound[name])
    results = {
        position: _adopt(interface.outputs[position], content, {device}, is_written=True)
        for position, content in zip(
            positions(interface, list(outputs)), outputs.values(), strict=True
        )
    }
    written = [(interface.outputs[position].name, tensor) for position, tensor in results.items()]
    written += [(name, bound[name]) for name in sorted(donated)]
    only_read = [(name, tensor) for name, tensor in bound.items() if name not in donated]
    pairs = itertools.chain(
        itertools.combinations(written, 2), itertools.product(written, only_read)
    )
    for (name, one), (other_name, other) in pairs:
        end = min(one.address + one.nbytes, other.address + other.nbytes)
        if one.device == other.device and max(one.address, other.address) < end:
            raise InputError(f"{name!r} is written to, and its memory overlaps {other_name!r}")
    return CallerMemory(bound, results, donated)


def positions(interface: Interface, names: Sequence[str]) -> list[int]:
    """Where outputs stand in the model's list of them."""
    known = [argument.name for argument in interface.outputs]
    for name in names:
        if name not in known:
            raise InputError(f"the model has no output {name!r}; it has {', '.join(known)}")
    return [known.index(name) for name in names]


def _fed_arguments(interface: Interface, feed: Mapping[str, Any]) -> list[Argument]:
    known = {argument.name: argument for argument in (*interface.inputs, *interface.defaults)}
    for name in feed:
        if name not in known:
            raise InputError(f"the model has no input {name!r}; it has {', '.join(known)}")
    if missing := [argument.name for argument in interface.inputs if argument.name not in feed]:
        raise InputError(f"required inputs are missing: {', '.join(missing)}")
    return [known[name] for name in feed]


def _converted(argument: Argument, content: Any) -> Any:
    """A list or scalar as an array of the input's type, as the runtime converts it."""
    try:
        return np.array(content, _TYPES[argument.type].numpy(), order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{argument.name!r} is no {argument.type}: {first_line(error)}") from error


def _device_of(argument: Argument, content: Any) -> Device:
    if isinstance(content, np.ndarray):
        return HOST
    if isinstance(content, ort.OrtValue) and not content.is_tensor():
        raise InputError(f"{argument.name!r} needs an OrtValue that holds a tensor")
    if not hasattr(content, "__dlpack_device__"):
        raise InputError(
            f"{argument.name!r} needs a NumPy array, an OrtValue or a DLPack tensor, "
            f"not {type(content).__name__}"
        )
    kind, index = content.__dlpack_device__()
    if kind in (_DLPACK_HOST, _DLPACK_PINNED):
        return HOST
    return Device("cuda" if kind == _DLPACK_CUDA else f"DLPack device {int(kind)}", int(index))


def _host_array(argument: Argument, content: Any) -> Any:
    try:
        return content if isinstance(content, np.ndarray) else np.from_dlpack(content)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{argument.name!r} cannot be shared: {first_line(error)}") from error


def _adopt(
    argument: Argument, content: Any, devices: Collection[Device], *, is_written: bool = False
) -> TensorRef:
    name, device = argument.name, _device_of(argument, content)
    if not is_plain(argument):
        raise InputError(f"{name!r} is a {argument.type}, which cannot be bound by address")
    if device not in devices:
        raise InputError(f"{name!r} is on {device}, and must be on {max(map(str, devices))}")
    wanted = _TYPES[argument.type]
    if isinstance(content, ort.OrtValue):
        tensor = TensorRef.of_ort_value(content, device)
    elif device.is_host:
        array = _host_array(argument, content)
        if array.dtype != wanted.numpy():
            raise InputError(f"{name!r} must hold {wanted.numpy()}, not {array.dtype}")
        if not array.flags.c_contiguous:
            raise InputError(f"{name!r} is not contiguous in row-major order")
        if is_written and not array.flags.writeable:
            raise InputError(f"{name!r} is read-only, and would be written to")
        tensor = TensorRef.of_array(array)
    else:
        tensor = TensorRef.of_ort_value(import_from_device(name, content), device)
    if tensor.dtype != wanted:
        raise InputError(f"{name!r} must hold {wanted.numpy()}, not {tensor.dtype.name.lower()}")
    if tensor.nbytes and tensor.address % (wanted.bitwidth // 8):
        raise InputError(
            f"{name!r} is not aligned to the {wanted.bitwidth // 8} bytes of an element"
        )
    return tensor


def import_from_device(name: str, content: Any) -> ort.OrtValue:
    """A DLPack tensor as an OrtValue, whose pending work is ordered before the default stream."""
    try:
        return ort.OrtValue.from_dlpack(content.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
    except Exception as error:  # The runtime refuses strides, and its errors share no base class.
        raise InputError(f"{name!r} cannot be shared: {first_line(error)}") from error


def _check_declared_shape(argument: Argument, tensor: TensorRef) -> None:
    declared = argument.shape  # Empty for a scalar and for an unknown rank: any shape passes.
    sizes = zip(declared, tensor.shape, strict=False)
    is_wrong = any(isinstance(fixed, int) and 0 <= fixed != size for fixed, size in sizes)
    if declared and (is_wrong or len(declared) != len(tensor.shape)):
        raise InputError(
            f"input {argument.name!r} takes {format_shape(declared)}, "
            f"not {format_shape(tensor.shape)}"
        )
