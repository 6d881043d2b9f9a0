"""Making the runtime's arena take one large region as a run begins.

In regions that double, large tensors leave each partly used. In one that is nearly full, a small
tensor goes to the unused end, which is then the smallest gap. One with room to spare has neither
fault, and the system provides only the pages that are written.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.ops.dims import Dim, dim, minimum, product
from onnx_memopt.target.arena import MOST_RESERVED_BYTES

_LEAST_SHARE_OF_INPUT = 0.75
_BYTES_PER_FLOAT = 4
_MOST_STEPS = 65_535  # that cuDNN takes
_HIDDEN_SIZE = 80  # the largest batch is then one whose lengths the shape analysis still follows
_GATES = 4 * _HIDDEN_SIZE
_BYTES_PER_STEP = _BYTES_PER_FLOAT * _GATES


def _unless_small(shapes: Shapes, inputs: Iterable[ir.Value], count: int) -> Dim:
    """The count, or one for an input that is clearly below the target size."""
    largest = max(inputs, key=lambda value: shapes.nbytes(value) or 0, default=None)
    if (dims := shapes.dims(largest)) is None or not (elements := product(dims).hint):
        return dim(count)
    share = minimum(product(dims) // max(int(_LEAST_SHARE_OF_INPUT * elements), 1), 1)
    return 1 + (count - 1) * share


def reserve_first(model: ir.Model, shapes: Shapes, nbytes: int) -> None:
    """Reserve `nbytes` on a GPU, where a branch costs memory and a fill next to no time.

    The inputs are read through views whose shapes wait for a tensor so large.
    """
    graph, builder = model.graph, Builder(model)
    inputs = [v for v in graph.inputs if shapes.dims(v) and shapes.dtype(v) in PLAIN_TYPES]
    readers = {v: list(v.uses()) for v in inputs if v.uses() and not v.is_initializer()}
    if not readers:
        return
    count = builder.dim(_unless_small(shapes, readers, -(-nbytes // _BYTES_PER_FLOAT)))
    held = builder.op("ConstantOfShape", builder.unfoldable(count))
    zero = builder.op("Mul", builder.op("Shape", held), builder.dim(0))
    for value, uses in readers.items():
        # A length of zero keeps the input's own.
        zeros = builder.op("Concat", *[zero] * len(shapes.dims(value) or ()), axis=0)
        view = builder.op("Reshape", value, zeros)
        view.type, view.shape = value.type, value.shape
        for node, index in uses:
            node.replace_input_with(index, view)
    graph.insert_before(graph[0], builder.nodes)


def after_reserving(
    outer: Builder, shapes: Shapes, inputs: Iterable[ir.Value], nbytes: int, true: ir.Value
) -> ir.Value:
    """`true`, once a branch has asked for `nbytes` and freed them. Small inputs skip that.

    An LSTM asks for the gates of all its steps, and writes those of as many as it is told to run.
    With a `clip`, the CUDA provider leaves it to the CPU, where unwritten pages cost nothing.
    """
    rows = -(-min(nbytes, MOST_RESERVED_BYTES) // _BYTES_PER_STEP)
    batch = -(-rows // _MOST_STEPS)
    steps = _unless_small(shapes, inputs, -(-rows // batch))
    branch, unused = outer.nested(), outer.nested()
    # A sum with this zero is no constant, which the runtime would make into a weight.
    shape = branch.op("Add", branch.vector([steps, batch, 1]), branch.without_memory_pattern())
    lengths = shape, *(branch.vector([1, _GATES, width]) for width in (1, _HIDDEN_SIZE))
    zeros = [branch.op("ConstantOfShape", each) for each in lengths]
    operands = [*zeros, None, branch.constant([1] * batch, np.int32)]
    steps_out, state = branch.ops("LSTM", operands, 2, hidden_size=_HIDDEN_SIZE, clip=1.0)
    steps_out.name = ""
    is_done = branch.op("Greater", branch.op("Size", state), branch.constant(-1))
    results = is_done, unused.op("Identity", true)
    for value in results:
        value.dtype = ir.DataType.BOOL
    then, otherwise = branch.graph([], results[:1]), unused.graph([], results[1:])
    return outer.op("If", true, then_branch=then, else_branch=otherwise)
