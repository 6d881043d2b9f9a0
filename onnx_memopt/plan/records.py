"""The memory plan that a model carries in its metadata. docs/plan-format.md describes it.

A *value* is a tensor of the graph. A *buffer* holds the values that share memory. The *arena* is
the one allocation in which every buffer has an offset. A *step* is a position in a scope's order.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from onnx_memopt.errors import InputError, first_line
from onnx_memopt.goal import Sizes
from onnx_memopt.plan.fingerprint import fingerprint
from onnx_memopt.plan.stored import decode, encode

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

PLAN_KEY = "onnx_memopt.plan"
FORMAT_VERSION = 1
BODIES = "bodies"
"""The name of the scratch in which the subgraphs of a node have their arena."""


@dataclass(frozen=True, slots=True)
class Pair:
    """An output that takes the memory of an input of the same node."""

    node: int
    """The node's index in its graph."""
    input: int
    output: int
    kind: Literal["view", "overwrite"]
    guarded: bool = False
    """The two are not proven equal in size for all inputs: elsewhere, compare them first."""


@dataclass(frozen=True, slots=True)
class ArenaBuffer:
    values: tuple[str, ...]
    offset: int
    size_bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True, slots=True)
class ArenaScratch:
    node: int
    name: str
    offset: int
    size_bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True, slots=True)
class Owner:
    """The node that holds a subgraph, and which of its subgraphs it is."""

    scope: int
    node: int
    attribute: str
    index: int = 0


@dataclass(frozen=True, slots=True)
class ScopePlan:
    """The plan of one graph."""

    owner: Owner | None
    order: tuple[int, ...]
    pairs: tuple[Pair, ...]
    buffers: tuple[ArenaBuffer, ...] = ()
    scratch: tuple[ArenaScratch, ...] = ()
    unsized: tuple[str, ...] = ()
    """Values that have no place in the arena, because their size is unknown."""
    unsized_scratch: tuple[int, ...] = ()
    """Nodes that need memory of an unknown size."""
    arena_bytes: int = 0
    lower_bound_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    """Order, in-place pairs, buffers and offsets, for each scope; the main graph's is first."""

    fingerprint: str
    provider: str
    sizes: Sizes
    alignment_bytes: int
    scopes: tuple[ScopePlan, ...]

    @property
    def arena_bytes(self) -> int:
        return self.scopes[0].arena_bytes

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes alive at one step: no placement of these buffers can be lower."""
        return self.scopes[0].lower_bound_bytes

    def matches(self, model: ir.Model) -> bool:
        """Whether the graph is still the one that was planned."""
        return self.fingerprint == fingerprint(model)

    def to_json(self) -> str:
        stored = {"version": FORMAT_VERSION, **encode(self)}
        return json.dumps(stored, separators=(",", ":"), default=encode)

    @classmethod
    def from_json(cls, text: str) -> Plan:
        """Parse a stored plan, or raise `InputError`. Unknown fields are ignored."""
        try:
            stored = json.loads(text)
            version = stored.get("version") if isinstance(stored, dict) else None
            if type(version) is not int or version != FORMAT_VERSION:
                raise ValueError(f"its version is {version!r}, and {FORMAT_VERSION} is supported")
            plan = decode(cls, stored)
            _check_structure(plan)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the stored plan cannot be read: {first_line(error, 200)}") from None
        return plan


def _check_structure(plan: Plan) -> None:
    """What holds whatever the graph is, so that a reader can follow indices without a care."""
    if not plan.scopes or plan.scopes[0].owner is not None or plan.alignment_bytes < 1:
        raise ValueError("it needs a main scope and an alignment")
    numbers = [
        size for sizes in (plan.sizes.shapes, plan.sizes.observed) for size in sizes.values()
    ]
    if any(min(shape, default=0) < 0 for shape in numbers):
        raise ValueError("a shape is negative")
    for index, scope in enumerate(plan.scopes):
        steps, owner = len(scope.order), scope.owner
        if index and not (owner and 0 <= owner.scope < index and owner.index >= 0):
            raise ValueError(f"scope {index} does not follow the scope that owns it")
        if owner and not 0 <= owner.node < len(plan.scopes[owner.scope].order):
            raise ValueError(f"scope {index} is owned by a node that does not exist")
        if sorted(scope.order) != list(range(steps)):
            raise ValueError(f"the order of scope {index} does not hold each node once")
        nodes = [*(p.node for p in scope.pairs), *(s.node for s in scope.scratch)]
        if not all(0 <= node < steps for node in [*nodes, *scope.unsized_scratch]):
            raise ValueError(f"scope {index} names a node that does not exist")
        if any(min(pair.input, pair.output) < 0 for pair in scope.pairs):
            raise ValueError(f"a pair of scope {index} has a negative index")
        if not 0 <= scope.lower_bound_bytes <= scope.arena_bytes:
            raise ValueError(f"the arena of scope {index} is below its lower bound")
        blocks: list[ArenaBuffer | ArenaScratch] = [*scope.buffers, *scope.scratch]
        for block in blocks:
            if not 0 <= block.offset <= block.offset + block.size_bytes <= scope.arena_bytes:
                raise ValueError(f"a block of scope {index} lies outside its arena")
            if not 0 <= block.first_step <= block.last_step < steps:
                raise ValueError(f"a block of scope {index} lives outside its steps")


def read_plan(model: ir.Model | onnx.ModelProto) -> Plan | None:
    """The plan stored in a model, or None. `Plan.matches` tells whether it still holds."""
    entries = model.metadata_props
    if not isinstance(entries, dict):
        entries = {entry.key: entry.value for entry in entries}
    return Plan.from_json(entries[PLAN_KEY]) if PLAN_KEY in entries else None
