"""What is left of a peak after optimising, and what the user can do about each part."""

from __future__ import annotations

import glob
import re
import shlex
from collections import Counter
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_memopt.analysis.interface import cache_outputs
from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.analysis.wanted import Wanted, matching_outputs
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.report.findings import EstimatedModel
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.units import MIB, format_bytes

_LEAST_SHARE = 0.1
_LEAST_BYTES = MIB
_DOMINANT_SHARE = 0.25


@dataclass(frozen=True)
class Remedy:
    size_bytes: int
    cause: str
    action: str


@dataclass(frozen=True)
class SideOutputs:
    """Large outputs beside a model's main one, such as its attention maps."""

    names: frozenset[str]
    patterns: tuple[str, ...]
    size_bytes: int

    def describe(self, peak_bytes_without: int) -> str:
        flags = " ".join(f"--drop-output {shlex.quote(pattern)}" for pattern in self.patterns)
        takes = f"{len(self.names)} outputs take" if len(self.names) > 1 else "an output takes"
        return (
            f"{takes} {format_bytes(self.size_bytes)}; if you can do without, {flags} gives a "
            f"peak of about {format_bytes(peak_bytes_without)} (estimated)"
        )


def find_side_outputs(model: ir.Model, estimate: Estimate, peak_bytes: int) -> SideOutputs | None:
    """The outputs to suggest dropping, if all together are much of the peak.

    Names that differ only in numbers make a family. The main output is the first without one.
    """
    nbytes = {each.value.name or "": each.nbytes for each in estimate.program.outputs}
    if sum(nbytes.values()) < _DOMINANT_SHARE * peak_bytes or len(nbytes) < 2:
        return None
    family = {name: re.sub("[0-9]+", "*", glob.escape(name)) for name in nbytes}
    members = Counter(family.values())
    main = next((name for name in nbytes if members[family[name]] == 1), next(iter(nbytes)))
    others = nbytes.keys() - {main} - cache_outputs(model)
    names: list[str] = []
    patterns: list[str] = []
    for pattern in members:
        kin = [name for name in nbytes if family[name] == pattern and name in others]
        if sum(nbytes[name] for name in kin) >= RESOLUTION * peak_bytes:
            is_exact = len(kin) > 1 and {*matching_outputs(model, pattern)} == {*kin}
            patterns += [pattern] if is_exact else kin
            names += kin
    size_bytes = sum(nbytes[name] for name in names)
    if size_bytes < max(_LEAST_BYTES, _LEAST_SHARE * peak_bytes):
        return None
    return SideOutputs(frozenset(names), tuple(patterns), size_bytes)


def describe_large_output(estimate: Estimate, peak_bytes: int, wanted: Wanted) -> str | None:
    """Names the flags that would shrink an output which dominates the peak."""
    outputs = [each for each in estimate.program.outputs if each.value.name not in wanted.picks]
    largest = max(outputs, key=lambda each: each.nbytes, default=None)
    if largest is None or largest.nbytes < _DOMINANT_SHARE * peak_bytes:
        return None
    name, shape = largest.value.name, estimate.profile.shapes.concrete(largest.value) or ()
    example = f" {shlex.quote(f'{name}[:, -1:]')}" if len(shape) == 3 and shape[1] > 1 else ""
    return (
        f"output {name!r} ({format_shape(shape)}) takes {format_bytes(largest.nbytes)}; "
        f"if a part is enough, --slice-output{example} returns only that"
        + ", and --drop-output leaves it out"
        * (len(estimate.program.outputs) > 1)
    )


def remedies(optimised: EstimatedModel) -> list[Remedy]:
    """A remedy for each part that is an estimated tenth of the peak or more, largest first."""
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
            "Keep only what you need with --slice-output or --drop-output, or run smaller batches.",
        ),
        Remedy(
            estimate.activation_bytes + estimate.scratch_bytes - estimate.output_bytes,
            f"Tensors and scratch alive{place}",
            "Take a leaner row of the frontier, or give a --budget below "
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
