"""What an estimate says of one model, by the model's own names, ready for text, JSON and HTML."""

from __future__ import annotations

import re
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import own_name
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.target.program import Tensor

_MOST_TENSORS = 8
_LEAST_SHARE = 0.001
_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"

PARTS = {
    "weight_bytes": ("Weights", "as the kernels hold them"),
    "activation_bytes": ("Activations", "alive at the fullest step"),
    "scratch_bytes": ("Scratch", "inside that step's kernel"),
    "slack_bytes": ("Arena slack", "gaps, and dead buffers that the runtime keeps"),
    "pattern_bytes": ("Second run", "the memory pattern, allocated beside the first run's memory"),
    "others_bytes": ("Other callers", "as much again for each further run at once"),
    "runtime_bytes": ("Runtime", "its code, the graph, and what loading leaves behind"),
    "loading_bytes": ("Loading", "how far the peak while loading lies above that of a run"),
}
"""The parts of a peak, which add up to it: a title and an explanation for each."""


@dataclass(frozen=True)
class NodeName:
    name: str
    op_type: str
    layer: str

    def __str__(self) -> str:
        return self.op_type if self.layer in ("", self.op_type) else f"{self.op_type} {self.layer}"


@dataclass(frozen=True)
class AliveTensor:
    name: str
    made_by: NodeName | None
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True)
class PeakBreakdown:
    peak_bytes: int
    load_peak_bytes: int
    parts: dict[str, int]
    peak_node: NodeName | None
    alive: list[AliveTensor]
    """The largest tensors at the peak node."""
    alive_count: int
    unsized: list[str]


@dataclass(frozen=True)
class EstimatedModel:
    """A model with its estimated peak at the sizes of a goal."""

    model: ir.Model
    goal: Goal
    estimate: Estimate
    findings: PeakBreakdown


def estimate_model(model: ir.Model, goal: Goal) -> EstimatedModel:
    estimate = estimate_peak(model, goal)
    return EstimatedModel(model, goal, estimate, _summarise(estimate))


def _summarise(estimate: Estimate) -> PeakBreakdown:
    parts = {part: getattr(estimate, part, 0) for part in PARTS}
    parts["loading_bytes"] = estimate.peak_bytes - sum(parts.values())
    profile = estimate.profile
    step = profile.peak_step
    alive = [] if step is None else profile.alive_at(step)
    return PeakBreakdown(
        estimate.peak_bytes,
        estimate.load_peak_bytes,
        parts,
        None if step is None else name_node(profile.steps[step].node),
        [
            _name_tensor(tensor, profile.shapes)
            for tensor in alive[:_MOST_TENSORS]
            if tensor.nbytes >= alive[0].nbytes * _LEAST_SHARE
        ],
        len(alive),
        [value.name or "" for value in estimate.unsized],
    )


def name_node(node: ir.Node) -> NodeName:
    """The node's names. Its layer is the module that PyTorch noted, or else its own name."""
    name = node.name or next((value.name for value in node.outputs if value.name), "")
    modules = re.findall(r"'([^']*)'", node.metadata_props.get(_TORCH_SCOPES, ""))[:-1]
    return NodeName(name, node.op_type, "".join(modules[-1:]) or own_name(name))


def _name_tensor(tensor: Tensor, shapes: Shapes) -> AliveTensor:
    value = tensor.value
    producer, dtype = value.producer(), shapes.dtype(value)
    return AliveTensor(
        value.name or "",
        None if producer is None else name_node(producer),
        "" if dtype is None else dtype.name.lower(),
        shapes.concrete(value) or (),
        tensor.nbytes,
    )
