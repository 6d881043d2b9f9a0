"""The nodes that read a weight, and the places where it could be widened for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.emit.gates import has_size
from onnx_memopt.graph.dependencies import origin, reads, subgraphs
from onnx_memopt.graph.editing import is_no_op, weight_of
from onnx_memopt.ops.families import record_of
from onnx_memopt.ops.kinds import is_if, is_matrix_product, is_reshape, is_shape, picks_elements
from onnx_memopt.ops.nodes import attribute, is_dequantiser
from onnx_memopt.ops.record import UNKNOWN
from onnx_memopt.passes.weights.tying import is_flag
from onnx_memopt.target.estimate import Estimate

_MOST_QUANTISED_BITS = 8


@dataclass(frozen=True)
class Reader:
    """One operand of a node, which is a weight or a view of it."""

    node: ir.Node
    index: int
    is_transposed: bool
    """Whether a product reads it through a Transpose, which the runtime makes a flag."""
    loops: tuple[ir.Node, ...]
    """Those around the node before which the weight could be widened, the outermost first."""

    @property
    def is_lookup(self) -> bool:
        return picks_elements(self.node) and self.index == 0

    @property
    def contracted_axis(self) -> int | None:
        """Of the stored weight, if the node is a product that has it on the right."""
        if not (is_matrix_product(self.node) and self.index == 1):
            return None
        return -1 if bool(attribute(self.node, "transB")) != self.is_transposed else -2


class Readers:
    """Finds them in one estimated model."""

    def __init__(self, estimate: Estimate) -> None:
        self._shapes, self._folded = estimate.shapes, set(estimate.lowered.folded)
        nodes = estimate.model.graph.all_nodes()
        self._holders = {body: node for node in nodes for body in subgraphs(node)}

    def of(self, weight: ir.Value) -> list[Reader]:
        """All the readers of a weight, or none if one of them needs it to be a constant."""
        found = list(self._through_views(weight, weight, is_transposed=False))
        return found if all(map(self._accepts_widened, found)) else []

    def triggers(self, node: ir.Node) -> list[ir.Value]:
        """What the node waits for in any case, in the file's order. No widening may run sooner."""
        shapes, graph = self._shapes, node.graph
        varying = [v for v in dict.fromkeys(reads(node)) if self._varies(v) and has_size(v, shapes)]
        data = [value for value in varying if shapes.elements(value) is None] or varying
        made = [value for value in data if value.producer() and value.graph is graph]
        if len(made) > 1 and graph is not None:
            made = [value for maker in graph for value in maker.outputs if value in made]
        return made or data[:1]

    def _varies(self, value: ir.Value) -> bool:
        source = origin(value, lambda node: self._is_view(node) or is_flag(node))
        is_constant = source in self._shapes.fixed or source.producer() in self._folded
        return not is_constant and weight_of(source) is None

    def _is_view(self, node: ir.Node) -> bool:
        """Whether it hands its first input on as it is, as another pass's gate does."""
        if is_reshape(node):
            before, after = (self._shapes.dims(v) for v in (node.inputs[0], node.outputs[0]))
            return before is not None and before == after
        return is_no_op(node, self._shapes)

    def _through_views(
        self, weight: ir.Value, value: ir.Value, *, is_transposed: bool
    ) -> Iterator[Reader]:
        for node, index in value.uses():
            is_inner = index == 0 and node.outputs and not node.outputs[0].is_graph_output()
            turns = is_flag(node) and len(self._shapes.dims(value) or ()) == 2
            if is_inner and (turns or self._is_view(node)):
                turned = is_transposed or turns
                yield from self._through_views(weight, node.outputs[0], is_transposed=turned)
            else:
                loops = (each for each in self._around(node, weight) if not is_if(each))
                yield Reader(node, index, is_transposed, tuple(filter(self.triggers, loops))[::-1])

    def _around(self, node: ir.Node, weight: ir.Value) -> Iterable[ir.Node]:
        while isinstance(node.graph, ir.Graph) and node.graph is not weight.graph:
            yield (node := self._holders[node.graph])

    def _accepts_widened(self, reader: Reader) -> bool:
        node = reader.node
        if is_shape(node):
            return True
        # Quantised kernels are chosen, and round, by whether their operands are constants.
        types = (self._shapes.dtype(value) for value in (*node.inputs, *node.outputs) if value)
        is_quantised = any(
            t and t.is_integer() and t.bitwidth <= _MOST_QUANTISED_BITS for t in types
        )
        is_quantised |= any(map(is_dequantiser, node.predecessors()))
        is_known = record_of(node) is not UNKNOWN or any(subgraphs(node))
        return is_known and not is_quantised and bool(self.triggers(node))
