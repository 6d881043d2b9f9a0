"""Halos: how many units at each end of a tile are wrong because its edge is not the tensor's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops.factors import Window
from onnx_memopt.ops.factors.cuts import Placement
from onnx_memopt.passes.tile.bodies import operands

Margin = tuple[Fraction, Fraction]
"""Units at the start and at the end of a tile."""
_NONE = Fraction(0), Fraction(0)


class Halos:
    def __init__(self) -> None:
        self.spoiled: dict[ir.Value | None, Margin] = {}
        """At the start and at the end of each value that was added."""
        self.most = _NONE
        """The widest of them all."""
        self.least = Fraction(0)
        """The shortest tile that every operator treats like a long one."""

    def widest(self, values: Iterable[ir.Value | None]) -> Margin:
        margins = [self.spoiled.get(value, _NONE) for value in values] or [_NONE]
        if all(margin is margins[0] for margin in margins):
            return margins[0]
        return max(start for start, _ in margins), max(end for _, end in margins)

    def of_inputs(self, node: ir.Node, placement: Placement) -> Margin:
        pairs = zip(operands(node, placement), placement.inputs, strict=True)
        return self.widest(value for value, cut in pairs if cut)

    def add(self, node: ir.Node, placement: Placement, window: Window | None) -> None:
        start, end = margin = self.of_inputs(node, placement)
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            if cut is None:
                continue
            if window is None and (margin is _NONE or cut in placement.inputs):
                self.spoiled[value] = margin
                continue
            # Part of an element cannot be spoiled alone, so round up to whole ones.
            grain = math.gcd(*cut.step.terms.values())
            if window is None:
                elements = math.ceil(start * grain), math.ceil(end * grain)
            else:
                step_in = grain / window.ratio
                elements = window.spoiled(math.ceil(start * step_in), math.ceil(end * step_in))
                self.least = max(self.least, window.min_length / step_in)
            self.spoiled[value] = Fraction(elements[0], grain), Fraction(elements[1], grain)
            self.most = (
                max(self.most[0], self.spoiled[value][0]),
                max(self.most[1], self.spoiled[value][1]),
            )
