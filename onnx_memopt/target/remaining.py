"""The largest tensors at a model's peak, under the names that the user knows."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.builder import own_name
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.roles import is_added
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.units import format_bytes

_MOST_TENSORS = 5
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Alive:
    name: str
    shape: tuple[int, ...]
    size_bytes: int
    is_output: bool = False
    is_tile: bool = False
    is_scratch: bool = False
    """Then it has the name of its node."""


def largest_alive(estimate: Estimate) -> list[Alive]:
    profile, step = estimate.profile, estimate.profile.peak_step
    if step is None:
        return []
    outputs = {value.name for value in estimate.program.graph.outputs}
    added = filter(is_added, estimate.program.graph.all_nodes())
    loop_bodies = {body for node in added for body in subgraphs(node) if body.inputs}
    found = []
    for tensor in profile.alive_at(step)[:_MOST_TENSORS]:
        value, shape = _known_as(tensor.value), profile.shapes.concrete(tensor.value) or ()
        name, is_tile = own_name(value.name), value.graph in loop_bodies
        found.append(Alive(name, shape, tensor.nbytes, name in outputs and not is_tile, is_tile))
    node, scratch_bytes = profile.steps[step].node, profile.steps[step].scratch_bytes
    found.append(Alive(own_name(node.name) or node.op_type, (), scratch_bytes, is_scratch=True))
    found.sort(key=lambda alive: -alive.size_bytes)
    least_bytes = _LEAST_SHARE * sum(alive.size_bytes for alive in found)
    return [alive for alive in found[:_MOST_TENSORS] if alive.size_bytes > least_bytes]


def describe_obstacles(estimate: Estimate) -> list[str]:
    if (step := estimate.profile.peak_step) is None:
        return []
    node = estimate.profile.steps[step].node
    where = f"at {node.op_type} {own_name(node.name)}".rstrip()
    return [
        f"{'scratch' if alive.is_scratch else alive.name} "
        f"({format_bytes(alive.size_bytes)}, alive {where})"
        for alive in largest_alive(estimate)
    ]


def _is_made_up(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and own_name(value.name) == producer.op_type


def _known_as(value: ir.Value) -> ir.Value:
    """Pieces go by the name of what they are joined into, and a slice by that of its source."""
    ahead = behind = value
    while _is_made_up(behind) and (node := behind.producer()) and node.op_type == "Slice":
        behind = node.inputs[0] or behind
    while _is_made_up(ahead) and (uses := [u for u in ahead.uses() if u.idx == 0]):
        ahead = uses[0].node.outputs[0]
    return ahead if _is_made_up(behind) else behind
