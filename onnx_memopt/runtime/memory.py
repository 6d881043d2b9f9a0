"""Devices, their memory, and tensors that are no more than an address in it."""

from __future__ import annotations

import contextlib
import math
import mmap
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.solvers.placement import ALIGNMENT_BYTES, align
from onnx_memopt.units import KIB

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
PLAIN_TYPES = frozenset(ir.DataType.from_numpy(np.dtype(name)) for name in _NUMBERS.split())
"""The element types that NumPy and the runtime lay out alike, so that an address is enough."""

# From this size on, glibc's default too, memory is mapped and goes back to the system when dropped.
_LEAST_MAPPED_BYTES = 128 * KIB


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.is_host else f"{self.kind}:{self.index}"

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    def allocate(self, nbytes: int) -> TensorRef:
        """A block of aligned bytes. An empty one has an address too: the runtime refuses null."""
        if not self.is_host:
            return self.empty((max(nbytes, 1),), ir.DataType.UINT8)._replace(shape=(nbytes,))
        if nbytes < _LEAST_MAPPED_BYTES:
            padded = TensorRef.of_array(np.empty(nbytes + ALIGNMENT_BYTES, np.uint8))
            return padded._replace(address=align(padded.address), shape=(nbytes,))
        try:
            pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error.strerror}") from error
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and may refuse.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return TensorRef.of_array(np.frombuffer(pages, np.uint8))

    def empty(self, shape: Shape, dtype: ir.DataType) -> TensorRef:
        """A tensor with memory of its own, which `to_numpy` can hand to a caller."""
        if self.is_host:
            return TensorRef.of_array(np.empty(shape, dtype.numpy()))
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, int(dtype), self.kind, self.index)
        return TensorRef.of_ort_value(value, self)

    def upload(self, tensor: TensorRef) -> TensorRef:
        """The tensor on this device: a copy if it is on the host and this is not."""
        if self.is_host or not tensor.device.is_host:
            return tensor
        value = ort.OrtValue.ortvalue_from_numpy(tensor.view(), self.kind, self.index)
        return TensorRef.of_ort_value(value, self)


HOST = Device()


class TensorRef(NamedTuple):
    """Contiguous elements at an address."""

    address: int
    shape: Shape
    dtype: ir.DataType
    device: Device
    owner: Any

    @classmethod
    def of_array(cls, array: Array) -> TensorRef:
        return cls(array.ctypes.data, array.shape, ir.DataType.from_numpy(array.dtype), HOST, array)

    @classmethod
    def of_ort_value(cls, value: ort.OrtValue, device: Device) -> TensorRef:
        shape = tuple(value.shape())
        address = value.data_ptr() or _NOWHERE.address
        return cls(address, shape, ir.DataType(value.element_type()), device, value)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bitwidth // 8

    def view(self, *, writable: bool = True) -> Any:
        """The same bytes as a NumPy array, or on a GPU as what CuPy and PyTorch can wrap."""
        interface = {
            "data": (self.address, not writable and self.device.is_host),
            "shape": self.shape,
            "typestr": self.dtype.numpy().str,
            "version": 3,
        }
        if self.device.is_host:
            return np.asarray(_View(self.owner, "__array_interface__", interface))
        return _View(self.owner, "__cuda_array_interface__", interface)

    def to_numpy(self) -> Array:
        """The result for a caller, of a tensor that `Device.empty` or the runtime allocated."""
        if isinstance(self.owner, np.ndarray):
            return self.owner
        # Copied out of the runtime's pool, which a result that is kept would pin.
        return np.array(self.view() if self.device.is_host else self.owner.numpy())


class _View:
    def __init__(self, owner: object, protocol: str, interface: dict[str, object]) -> None:
        self._owner = owner
        setattr(self, protocol, interface)


_NOWHERE = HOST.allocate(0)
