"""The runtime's allocation plan: which tensors share a buffer, and when each buffer is freed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from onnx_memopt.target.program import Program, Tensor


@dataclass(eq=False)
class Lifetime:
    """A tensor with its views and whatever overwrites it, from one step to another, inclusive."""

    tensor: Tensor
    first_step: int
    last_step: int
    is_output: bool = False
    sharers: list[Tensor] = field(default_factory=list)


def lifetimes(program: Program) -> list[Lifetime]:
    """In the order of their first steps. An output, or what nothing reads, lasts to the end."""
    end = len(program.kernels) - 1
    last_read = {tensor: step for step, k in enumerate(program.kernels) for tensor in k.inputs}
    outputs = set(program.outputs)
    found: list[Lifetime] = []
    owner: dict[Tensor, Lifetime | None] = {}
    for step, kernel in enumerate(program.kernels):
        for tensor in kernel.outputs:
            is_output = tensor in outputs
            last = end if is_output else last_read.get(tensor, end)
            source = kernel.source if tensor is kernel.outputs[0] else None
            shared = None if source is None else owner[source]
            is_view = kernel.is_view and tensor is kernel.outputs[0]
            overwrites = (
                source is not None
                and shared is not None
                and (shared.last_step, shared.is_output) == (step, False)
                and tensor.signature is not None
                and tensor.signature == source.signature
            )
            if is_output or not (is_view or overwrites):
                found.append(shared := Lifetime(tensor, step, last, is_output))
            elif shared is not None:
                shared.last_step = max(shared.last_step, last)
                shared.sharers.append(tensor)
            owner[tensor] = shared
    return found


def buffers(program: Program) -> list[Lifetime]:
    """Lifetimes joined as the runtime joins them: a dead buffer waits for an identical shape."""
    joined: list[Lifetime] = []
    ending: dict[int, list[Lifetime]] = defaultdict(list)
    idle: dict[Hashable, list[Lifetime]] = defaultdict(list)
    step = 0
    for lifetime in lifetimes(program):
        while step < lifetime.first_step:
            for dead in ending.pop(step, ()):
                idle[dead.tensor.signature].append(dead)
            step += 1
        signature = None if lifetime.is_output else lifetime.tensor.signature
        if signature is not None and idle[signature]:
            buffer = idle[signature].pop()
            buffer.last_step = lifetime.last_step
        else:
            joined.append(buffer := lifetime)
        ending[buffer.last_step].append(buffer)
        if buffer.tensor in program.early_outputs:
            buffer.first_step = 0
    return joined


def waiting_bytes(program: Program) -> list[int]:
    """For each kernel: the buffers that are held for later tensors."""
    changes = [0] * (len(program.kernels) + 1)
    for sign, spans in ((1, buffers(program)), (-1, lifetimes(program))):
        for span in spans:
            changes[span.first_step] += sign * span.tensor.nbytes
            changes[span.last_step + 1] -= sign * span.tensor.nbytes
    return list(itertools.accumulate(changes[:-1]))
