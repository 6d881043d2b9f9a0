"""What the runtime really ran, and held, as its profiler tells."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from tests.helpers import session

_BYTE_COUNTS = "mem_bytes_requested_in_use", "mem_arena_held", "output_size"


@dataclass(frozen=True)
class Kernel:
    name: str
    op_type: str
    bytes_in_use: int
    """In the arena once the kernel has run, weights included."""
    bytes_held: int
    """In the arena's regions, used or not."""
    output_bytes: int


def name_nodes(model):
    """Name each node after its first result."""
    for node in model.graph.all_nodes():
        node.name = node.outputs[0].name
    return model


def profile(model, feed, *, priority_based=False):
    """The kernels of a first run, in their order."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    if priority_based:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        running = session(model, options)
        running.run(None, feed)
        events = json.loads(Path(running.end_profiling()).read_text())
    return [
        Kernel(name, event["args"]["op_name"], *(int(event["args"][key]) for key in _BYTE_COUNTS))
        for event in events
        if (name := event["name"].removesuffix("_kernel_time")) != event["name"]
    ]


def most_in_use(model, feed, **options):
    return max(kernel.bytes_in_use for kernel in profile(model, feed, **options))
