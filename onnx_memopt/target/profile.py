"""What is alive at each kernel of a run, with bodies spelled out once where they run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import onnx_ir as ir

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.buffers import Lifetime, lifetimes
from onnx_memopt.target.control import held_bytes, stacked_bytes
from onnx_memopt.target.program import Kernel, Program, Tensor


@dataclass(frozen=True)
class ProfileStep:
    node: ir.Node
    scratch_bytes: int
    repeated: bool
    """Whether it lies in the body of a loop."""


@dataclass
class Profile:
    shapes: Shapes
    steps: list[ProfileStep] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)

    @cached_property
    def activation_bytes(self) -> list[int]:
        """For each step."""
        changes = [0] * (len(self.steps) + 1)
        for lifetime in self.lifetimes:
            changes[lifetime.first_step] += lifetime.tensor.nbytes
            changes[lifetime.last_step + 1] -= lifetime.tensor.nbytes
        return list(accumulate(changes[:-1]))

    @cached_property
    def peak_step(self) -> int | None:
        """The first step at which most is alive; None for a graph in which nothing runs."""
        pairs = zip(self.activation_bytes, self.steps, strict=True)
        totals = [alive + step.scratch_bytes for alive, step in pairs]
        return totals.index(max(totals)) if totals else None

    def alive_at(self, step: int) -> list[Tensor]:
        """Largest first."""
        alive = [
            life.tensor for life in self.lifetimes if life.first_step <= step <= life.last_step
        ]
        return sorted(alive, key=lambda tensor: -tensor.nbytes)


def build_profile(program: Program, shapes: Shapes) -> Profile:
    profile = Profile(shapes)
    _add_program(profile, program, repeated=False, held=0)
    return profile


def _add_program(
    profile: Profile,
    program: Program,
    *,
    repeated: bool,
    held: int,
    lent: Collection[Tensor] = (),
) -> dict[Tensor, int]:
    """Append a graph's steps, and give the step at which each of its `lent` outputs is made."""
    starts, ends = [], []
    made_at: dict[Tensor, int] = {}
    for kernel in program.kernels:
        starts.append(len(profile.steps))
        scratch = held + sum(kernel.scratch_bytes)
        if body := kernel.body:
            made_at |= _add_body(profile, kernel, body, repeated, held)
            scratch += sum(stacked_bytes(kernel.node, profile.shapes))
        ends.append(len(profile.steps))
        profile.steps.append(ProfileStep(kernel.node, scratch, repeated))
    results = {}
    for life in lifetimes(program):
        first = made_at.get(life.tensor, starts[life.first_step])
        if life.tensor in lent:
            results[life.tensor] = first
        elif life.tensor.nbytes:
            profile.lifetimes.append(Lifetime(life.tensor, first, ends[life.last_step]))
    return results


def _add_body(
    profile: Profile, kernel: Kernel, body: Program, repeated: bool, held: int
) -> dict[Tensor, int]:
    """Append a body. A branch makes its node's outputs one by one; a loop has them throughout."""
    op_type = kernel.node.op_type
    made_at = _add_program(
        profile,
        body,
        repeated=repeated or op_type != "If",
        held=held + sum(held_bytes(kernel.node, profile.shapes)),
        lent=() if op_type == "Loop" else set(body.outputs),
    )
    pairs = zip(body.outputs, kernel.outputs, strict=False)
    return {outer: made_at[inner] for inner, outer in pairs if op_type == "If" and inner in made_at}
