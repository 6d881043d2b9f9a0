"""The meter of a child's memory on a CUDA device."""

from __future__ import annotations

import ctypes
import importlib
import sys

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.runtime.cuda import unavailable
from onnx_memopt.validate.meters import Meter, device_meter


def open_context(device_id: int) -> str:
    """Make the context that the runtime will share, and return the device's PCI address."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise unavailable("there is no NVIDIA driver") from error

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise unavailable(f"device {device_id} does not open ({name} gave error {status})")

    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(32)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), device_id)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    # NVML numbers devices in another order, and ignores CUDA_VISIBLE_DEVICES.
    call("cuDeviceGetPCIBusId", address, len(address), device)
    return address.value.decode()


def cuda_meter(device_id: int) -> Meter:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError as error:
        raise InputError(
            "measuring device memory needs `pip install nvidia-ml-py`; or give --no-measure"
        ) from error
    try:
        return device_meter(nvml, lambda: open_context(device_id))
    except nvml.NVMLError as error:
        open_context(device_id)  # Names the cause if there is no driver or no such device.
        raise InputError(
            f"device memory cannot be read ({first_line(error)}); give --no-measure"
        ) from error
