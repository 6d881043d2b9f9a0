"""`flash-attention`: attention by the runtime's own kernel, which holds no scores."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.graph.editing import adopt, remove_unused, working_copy
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.flash_attention.kernel import can_replace, replace_with_kernel, saved_bytes
from onnx_memopt.passes.flash_attention.matching import ANCHORS, Attention, attention_at
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.units import format_bytes

__all__ = ["FlashAttentionPass", "describe_flash_attention"]


class FlashAttentionPass(MemoryPass):
    """Calls `com.microsoft.MultiHeadAttention` wherever the graph computes unmasked attention."""

    name = "flash-attention"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        copy = working_copy(model, inlined=True) if model.functions else model
        shapes, found = _worthwhile(copy, goal)
        if not found:
            self.notes = ["found no float32 attention on the CPU that is long and has no mask"]
            return False
        # The last first, since its operands may be the result of an earlier one.
        idle = [node for each in found[::-1] for node in replace_with_kernel(copy, shapes, each)]
        remove_unused(idle)
        copy.graph.sort()
        if copy is not model:
            adopt(model, copy)
        most = format_bytes(max(map(saved_bytes, found)))
        self.notes = [f"attention that holds no scores: {len(found)} (up to {most} each)"]
        return True


def describe_flash_attention(analysed: AnalysedModel) -> str | None:
    """What the pass would do, for a user who has not allowed it."""
    _, found = _worthwhile(analysed.model, analysed.goal, analysed.shapes)
    if not found:
        return None
    return (
        f"--runtime-ops would use ONNX Runtime's flash attention in {len(found)} of the layers, "
        "which holds no scores and is usually faster; other runtimes could not load the result"
    )


def _worthwhile(
    model: ir.Model, goal: Goal, shapes: Shapes | None = None
) -> tuple[Shapes, list[Attention]]:
    opset = model.opset_imports.get("", 0)
    anchors = [node for node in model.graph.all_nodes() if node.op_type in ANCHORS]
    if not anchors or goal.device != "cpu" or opset < FIRST_OPSET:
        return Shapes(opset), []
    shapes = shapes or infer_shapes(model, goal.sizes)
    found: list[Attention] = []
    taken: set[ir.Node] = set()
    for each in filter(None, (attention_at(node, shapes) for node in anchors)):
        if saved_bytes(each) > 0 and can_replace(each, shapes) and taken.isdisjoint(each.nodes):
            found.append(each)
            taken.update(each.nodes)
    return shapes, found
