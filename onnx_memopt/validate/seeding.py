"""Gives the random operators of two models the same draws, in copies made for validation."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.modelio.walk import all_nodes
from onnx_memopt.ops.families import has_trait, is_repeatable
from onnx_memopt.ops.record import Trait

_DRAW = "onnx_memopt.draw"


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in all_nodes(model)
        if has_trait(node, Trait.RANDOM) and not is_repeatable(node)
    ]


def number_draws(model: ir.Model, like: ir.Model | None = None) -> None:
    """Number the random nodes. Clones keep the numbers, wherever a pass moves the nodes.

    With `like`, a node takes the number of the node with the same output there, if all have one.
    """
    nodes = random_nodes(model)
    known = {node.outputs[0].name: node.meta[_DRAW] for node in random_nodes(like)} if like else {}
    matched = all(node.outputs[0].name in known for node in nodes)
    for number, node in enumerate(nodes, 1):
        node.meta[_DRAW] = known[node.outputs[0].name] if matched else number


def seeded(model: ir.Model) -> ir.Model:
    """A copy in which each random node has its number as its seed; `model` if it has none."""
    if not random_nodes(model):
        return model
    copy = model.clone()
    for position, node in enumerate(random_nodes(copy), 1):
        if "seed" not in node.attributes:
            # Far apart, because the runtime's generator starts alike from near seeds.
            seed = node.meta.get(_DRAW, position) * 1_000_003 % 2**24
            node.attributes["seed"] = (
                ir.AttrInt64("seed", seed)
                if node.op_type == "Dropout"
                else ir.AttrFloat32("seed", seed)
            )
    return copy
