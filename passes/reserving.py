"""Making the runtime's arena take one large region as a run begins, without writing to it.

In regions that double, large tensors leave each partly used. In one that is nearly full, a small
tensor goes to the unused end, which is then the smallest gap. One with room to spare has neither
fault, and the system provides only the pages that are written.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.ops.dims import dim, minimum, product

_LEAST_SHARE_OF_INPUT = 0.75
_HIDDEN_SIZE = 32
_GATES = 4 * _HIDDEN_SIZE
_BYTES_PER_STEP = 4 * _GATES


def after_reserving(
    outer: Builder, shapes: Shapes, inputs: Iterable[ir.Value], nbytes: int, true: ir.Value
) -> ir.Value:
    """`true`, once a branch has asked for `nbytes` and freed them. Small inputs skip that.

    An LSTM asks for the gates of all its steps, and writes those of as many as it is told to run.
    """
    steps, branch, unused = dim(-(-nbytes // _BYTES_PER_STEP)), outer.nested(), outer.nested()
    largest = max(inputs, key=lambda value: shapes.nbytes(value) or 0, default=None)
    if (dims := shapes.dims(largest)) is not None and (elements := product(dims).hint):
        share = minimum(product(dims) // max(int(_LEAST_SHARE_OF_INPUT * elements), 1), 1)
        steps = 1 + (steps - 1) * share
    # A sum with this zero is no constant, which the runtime would make into a weight.
    shape = branch.op("Add", branch.vector([steps, 1, 1]), branch.without_memory_pattern())
    lengths = shape, *(branch.vector([1, _GATES, width]) for width in (1, _HIDDEN_SIZE))
    zeros = [branch.op("ConstantOfShape", each) for each in lengths]
    operands = [*zeros, None, branch.constant([1], np.int32)]
    steps_out, state = branch.ops("LSTM", operands, 2, hidden_size=_HIDDEN_SIZE)
    steps_out.name = ""
    is_done = branch.op("Greater", branch.op("Size", state), branch.constant(-1))
    results = is_done, unused.op("Identity", true)
    for value in results:
        value.dtype = ir.DataType.BOOL
    then, otherwise = branch.graph([], results[:1]), unused.graph([], results[1:])
    return outer.op("If", true, then_branch=then, else_branch=otherwise)
