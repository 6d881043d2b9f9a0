import os
import time
import types

import numpy as np
import pytest

from onnx_memopt.units import MIB
from onnx_memopt.validate.meters import PortableMeter, device_meter, host_meter, private_bytes


@pytest.mark.parametrize("make", [host_meter, PortableMeter])
def test_a_host_meter_remembers_memory_that_was_given_back(make):
    meter = make()
    block = np.ones(64 * MIB, np.uint8)
    time.sleep(0.05)  # For the sampling thread.
    del block
    meter.stop()
    assert meter.peak_bytes() >= 60 * MIB


class Driver:
    """The calls of NVML that the meter makes, over a table of memory by process."""

    NVMLError = LookupError

    def __init__(self, used):
        self.used = used
        self.nvmlInit = lambda: None
        self.nvmlDeviceGetCount = lambda: 1
        self.nvmlDeviceGetHandleByIndex = lambda index: "card"
        self.nvmlDeviceGetHandleByPciBusId = {"0000:17:00.0": "card"}.__getitem__

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [types.SimpleNamespace(pid=p, usedGpuMemory=n) for p, n in list(self.used.items())]

    def nvmlDeviceGetMemoryInfo(self, handle):
        return types.SimpleNamespace(used=sum(self.used.values()))


@pytest.mark.parametrize(
    ("newcomers", "peak", "is_own"),
    [([os.getpid(), -2], 300, True), ([-1], 300, True), ([-1, -2], 1300, False)],
    ids=["own number", "in a container", "in doubt"],
)
def test_the_device_meter_counts_this_process_above_its_context(newcomers, peak, is_own):
    neighbour = -9
    driver = Driver({neighbour: 7000})

    def open_context():
        driver.used |= dict.fromkeys(newcomers, 500)
        return "0000:17:00.0"

    meter = device_meter(driver, open_context)
    driver.used[newcomers[0]] += 300
    driver.used[neighbour] += 1000
    meter.stop()
    assert (meter.peak_bytes(), meter.is_own) == (peak, is_own)


@pytest.mark.parametrize(
    "fields", [{"shared": 70}, {"private": 30}, {}], ids=["Linux", "Windows", "macOS"]
)
def test_mapped_pages_are_not_private_on_any_system(fields):
    process = types.SimpleNamespace(
        memory_info=lambda: types.SimpleNamespace(rss=100, **fields),
        memory_full_info=lambda: types.SimpleNamespace(uss=100 if fields else 30),
    )
    assert private_bytes(process) == 30
