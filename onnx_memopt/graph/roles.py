"""What a node that a pass added is for. It is kept in `metadata_props`, so a saved file tells."""

from __future__ import annotations

import enum

import onnx_ir as ir

_ROLE, _KEPT_PERCENT = "onnx_memopt.role", "onnx_memopt.kept_percent"


class NodeRole(enum.Enum):
    CONTROL = "control"
    """An If, Loop or Scan with none of the roles below."""
    TILES = "tiles"
    """A Scan whose last input counts the tiles."""
    SMALL_PATH = "small path"
    """An If whose second branch holds the original graph, for small inputs."""
    BUSY_TRIPS = "busy trips"
    """Its output counts the trips of a flat loop whose tiles are not empty."""
    SHRUNK = "shrunk"
    """Its subgraphs hold recurrences that skip finished rows already, or their fallback."""
    FALLBACK = "fallback"
    """The original of a restated node, for the sizes at which the restatement does not hold."""
    RESERVED_NAMES = "reserved names"
    """Its outputs only keep the runtime from using their names."""


def set_role(node: ir.Node | None, role: NodeRole) -> None:
    assert node is not None
    node.metadata_props[_ROLE] = role.value


def has_role(node: ir.Node, role: NodeRole) -> bool:
    return node.metadata_props.get(_ROLE) == role.value


def is_added(node: ir.Node) -> bool:
    """Whether the node has a role, as each If, Loop and Scan that a pass made does."""
    return _ROLE in node.metadata_props


def copy_roles(original: ir.Node, copy: ir.Node) -> None:
    props = original.metadata_props
    copy.metadata_props.update({key: props[key] for key in (_ROLE, _KEPT_PERCENT) if key in props})


def expect_percent(node: ir.Node | None, percent: int) -> None:
    """State how much of its first input the node keeps on average, along axes that data decide."""
    assert node is not None
    node.metadata_props[_KEPT_PERCENT] = str(percent)


def expected_percent(node: ir.Node | None) -> int | None:
    text = node.metadata_props.get(_KEPT_PERCENT, "") if node else ""
    return int(text) if text.isdecimal() and len(text) <= len("100") else None
