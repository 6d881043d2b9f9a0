"""Meters of a process: its peak memory above what it held at first, and its wait for a core."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.limits import POLL_SECONDS
from onnx_memopt.runtime.cuda import unavailable


class KernelMeter:
    """Linux's exact high-water mark of the resident size."""

    is_own = True

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self._start = self._read("VmRSS")
        self._read("VmHWM")

    @staticmethod
    def _read(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def peak_bytes(self) -> int:
        return max(0, self._read("VmHWM") - self._start)

    def stop(self) -> None:
        pass


class SampledMeter:
    """The highest of a thread's samples. The runtime's arenas only grow, so it misses little."""

    def __init__(self, read: Callable[[], int], *, is_own: bool = True) -> None:
        self.is_own = is_own
        self._read = read
        self._start = self._most = read()
        self._stopped = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self._most = max(self._most, self._read())

    def peak_bytes(self) -> int:
        return max(self._most, self._read()) - self._start

    def stop(self) -> None:
        self._stopped.set()


class PortableMeter(SampledMeter):
    """Samples, and the system's own high-water mark where that has risen since the start.

    The mark catches the peak of loading, during which the runtime lets no Python thread run.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start_mark = self._high_water_mark()
        super().__init__(lambda: self._process.memory_info().rss)

    def _high_water_mark(self) -> int:
        if sys.platform == "win32":
            return int(self._process.memory_info().peak_wset)
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes

    def peak_bytes(self) -> int:
        mark = self._high_water_mark()
        return max(super().peak_bytes(), mark - self._start if mark > self._start_mark else 0)


class PrivateMeter(SampledMeter):
    """Leaves out the pages of mapped files, which the system can drop and read again."""

    def __init__(self) -> None:
        self._process, self._whole = psutil.Process(), host_meter()
        self._start_mapped = self._mapped_now()
        super().__init__(lambda: private_bytes(self._process))

    def _mapped_now(self) -> int:
        return int(self._process.memory_info().rss) - private_bytes(self._process)

    def mapped_bytes(self) -> int:
        return max(0, self._mapped_now() - self._start_mapped)

    def peak_bytes(self) -> int:
        # No sample is taken while the runtime loads, but the whole's high-water mark sees that.
        unsampled = self._whole.peak_bytes() - self.mapped_bytes()
        self._most = max(self._most, self._start + unsampled)
        return super().peak_bytes()

    def stop(self) -> None:
        self._whole.stop()
        super().stop()


Meter = KernelMeter | SampledMeter


def private_bytes(process: psutil.Process) -> int:
    """The resident memory that the system cannot simply drop, as it can mapped weights."""
    memory = process.memory_info()
    if hasattr(memory, "shared"):  # Linux
        return int(memory.rss - memory.shared)
    if committed := getattr(memory, "private", 0):
        # Windows, whose unique set holds a file's pages if no other process maps them.
        return int(min(memory.rss, committed))
    try:
        return int(process.memory_full_info().uss)
    except (psutil.AccessDenied, AttributeError):  # macOS tells a process only its own.
        return int(memory.rss)


def waited_seconds() -> float:
    """How long this process's threads have been ready to run without a core. Only Linux tells."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


def host_meter() -> Meter:
    try:
        return KernelMeter()
    except (OSError, IndexError):
        return PortableMeter()


def device_meter(nvml: Any, open_context: Callable[[], str]) -> Meter:
    """A meter of this process's memory on a CUDA device, above its bare context.

    `open_context` makes the context and returns the device's PCI address.
    """
    nvml.nvmlInit()

    def usage(handle: Any) -> dict[int, int]:
        try:
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except nvml.NVMLError:
            return {}
        return {p.pid: p.usedGpuMemory for p in processes if p.usedGpuMemory is not None}

    earlier: set[int] = set()
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            earlier.update(usage(nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError:  # A device that this user may not open.
            continue
    handle = nvml.nvmlDeviceGetHandleByPciBusId(open_context())
    # In a container the driver knows this process by another number: that of the newcomer.
    newcomers = usage(handle).keys() - earlier
    own = {os.getpid()} & newcomers or newcomers
    if len(own) == 1:
        (pid,) = own
        return SampledMeter(lambda: usage(handle).get(pid, 0))
    return SampledMeter(lambda: int(nvml.nvmlDeviceGetMemoryInfo(handle).used), is_own=False)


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
