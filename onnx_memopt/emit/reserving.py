"""Making the runtime's arena take one large region as a run begins.

In regions that double, large tensors leave each partly used. In one that is nearly full, a small
tensor goes to the unused end, which is then the smallest gap. One with room to spare has neither
fault, and the system provides only the pages that are written.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.ops.dims import minimum
from onnx_memopt.target.arena import MOST_RESERVED_BYTES
from onnx_memopt.target.small_inputs import SmallInputs

_BYTES_PER_FLOAT = 4
_MOST_STEPS = 65_535  # that cuDNN takes
_HIDDEN_SIZE = 80  # the largest batch is then one whose lengths the shape analysis still follows
_GATES = 4 * _HIDDEN_SIZE
_BYTES_PER_STEP = _BYTES_PER_FLOAT * _GATES


def reserve_first(model: ir.Model, shapes: Shapes, nbytes: int, small: SmallInputs) -> None:
    """Reserve `nbytes` on a GPU, where a branch costs memory and a fill next to no time.

    The inputs are read through views whose shapes wait for a tensor so large.
    """
    graph, builder = model.graph, Builder(model)
    inputs = [v for v in graph.inputs if shapes.dims(v) and shapes.dtype(v) in PLAIN_TYPES]
    readers = {v: list(v.uses()) for v in inputs if v.uses() and not v.is_initializer()}
    if not readers:
        return
    is_large = minimum(small.live_bytes_in(graph) // (small.most_unreserved_bytes + 1), 1)
    count = builder.dim(1 + is_large * (nbytes // _BYTES_PER_FLOAT))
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


def reserved(outer: Builder, nbytes: int, condition: ir.Value) -> ir.Value:
    """A value that exists once a branch has asked for `nbytes` and freed them, or was not taken.

    An LSTM asks for the gates of all its steps, and writes those of as many as it is told to run.
    With a `clip`, the CUDA provider leaves it to the CPU, where unwritten pages cost nothing.
    """
    rows = -(-min(nbytes, MOST_RESERVED_BYTES) // _BYTES_PER_STEP)
    batch = -(-rows // _MOST_STEPS)
    steps = -(-rows // batch)
    branch, unused = outer.nested(), outer.nested()
    # A sum with this zero is no constant, which the runtime would make into a weight.
    shape = branch.op("Add", branch.vector([steps, batch, 1]), branch.without_memory_pattern())
    lengths = shape, *(branch.vector([1, _GATES, width]) for width in (1, _HIDDEN_SIZE))
    zeros = [branch.op("ConstantOfShape", each) for each in lengths]
    operands = [*zeros, None, branch.constant([1] * batch, np.int32)]
    steps_out, state = branch.ops("LSTM", operands, 2, hidden_size=_HIDDEN_SIZE, clip=1.0)
    steps_out.name = ""
    results = branch.op("Size", state), unused.op("Size", condition)
    for value in results:
        value.dtype = ir.DataType.INT64
    then, otherwise = branch.graph([], results[:1]), unused.graph([], results[1:])
    return outer.op("If", condition, then_branch=then, else_branch=otherwise)
