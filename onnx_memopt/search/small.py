"""Which inputs count as small, and go around a loop."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.ops.dims import Dim, product
from onnx_memopt.ops.shaping import element_count
from onnx_memopt.search.analysed import Further
from onnx_memopt.search.offers import Site
from onnx_memopt.target.prices import PRICES


@dataclass(frozen=True)
class Small:
    """The inputs that take the original nodes."""

    measured: ir.Value
    most_elements: int

    def elements(self, shapes: Shapes) -> Dim:
        return product(shapes.dims(self.measured) or ())

    def includes(self, further: Further) -> bool:
        return element_count(further.shapes, self.measured) <= self.most_elements


def small_inputs(site: Site, trips: int) -> Small | None:
    """Up to one tile of the input that shrinks most, if a further size is that small."""
    if site.goal.flat or PRICES[site.goal.device].bytes_per_subgraph:  # a GPU pays for each If
        return None
    target = site.shapes
    shares = {
        (value, each): element_count(each.shapes, value) / element_count(target, value)
        for each in site.further
        if site.timeline.graph in each.running
        for value in site.model.graph.inputs
        if target.dims(value) and target.nbytes(value)
    }
    if not shares:
        return None
    measured, further = min(shares, key=shares.__getitem__)
    small = Small(measured, element_count(target, measured) // trips)
    return small if small.includes(further) else None
