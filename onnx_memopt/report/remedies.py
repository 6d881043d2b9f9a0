"""What is left of a peak after optimising, and what the user can do about each part."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_memopt.report.findings import Study
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB, format_bytes

_LEAST_SHARE = 0.1
_LEAST_BYTES = MIB


@dataclass(frozen=True)
class Remedy:
    size_bytes: int
    cause: str
    action: str


def remedies(optimised: Study) -> list[Remedy]:
    """For each part that is at least a tenth of the peak, largest first. Sizes are estimates."""
    estimate, goal, findings = optimised.estimate, optimised.goal, optimised.findings
    mapped = estimate_peak(optimised.model, replace(goal, external_data=True))
    node = findings.peak_node
    place = "" if node is None else f" at {node}"
    found = [
        Remedy(
            estimate.weight_bytes,
            "The weights",
            "No pass changes their values. Quantise the model, or share one copy between "
            "sessions with onnx_memopt.Session.",
        ),
        Remedy(
            estimate.peak_bytes - mapped.peak_bytes,
            "Copies of the weights, because they are embedded in the file",
            "Add --external-data, so that the runtime maps them.",
        ),
        Remedy(
            estimate.output_bytes,
            "The outputs",
            "Remove outputs that you do not need, reduce them inside the model, or run smaller "
            "batches.",
        ),
        Remedy(
            estimate.activation_bytes + estimate.scratch_bytes - estimate.output_bytes,
            f"Tensors and scratch alive{place}",
            f"Allow more time than --max-slowdown {goal.max_slowdown:g}, or give a --budget below "
            f"{format_bytes(estimate.peak_bytes)}: a missed budget names its cause.",
        ),
        Remedy(
            estimate.pattern_bytes,
            "The memory pattern that the second run allocates",
            "Set enable_mem_pattern = False in the session's options; --advise measures it.",
        ),
        Remedy(
            estimate.slack_bytes,
            "Gaps in the runtime's arena",
            "Try onnx_memopt.Session, which places tensors at planned offsets, or --advise.",
        ),
    ]
    least = max(_LEAST_BYTES, estimate.peak_bytes * _LEAST_SHARE)
    return sorted((r for r in found if r.size_bytes >= least), key=lambda r: -r.size_bytes)
