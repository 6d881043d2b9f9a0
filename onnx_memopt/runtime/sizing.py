"""A program at one set of input sizes: shapes, the pairs that hold, and scratch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import reads, reads_bytes, subgraphs
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.passes.buffer_share import join_buffers, request_scratch
from onnx_memopt.passes.inplace_inferer import Grants
from onnx_memopt.plan.records import ArenaScratch, Pair
from onnx_memopt.runtime.memory import Shape
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.segments import is_weight
from onnx_memopt.solvers.placement import Block, lower_bound
from onnx_memopt.target.prices import node_seconds
from onnx_memopt.target.timeline import build_timeline


@dataclass(frozen=True)
class Sizing:
    shapes: Mapping[ir.Value, Shape]
    """Of the values between segments. One that is missing is sized when it is made."""
    nbytes: Mapping[ir.Value, int]
    pairs: list[Pair]
    viewed: Mapping[ir.Value, ir.Value]
    """For each view, the value whose bytes it shows."""
    scratch: list[ArenaScratch]
    """Of Python operators, with segments as steps."""
    pool_bytes: int
    """The most that a segment takes from the runtime's pool: scratch, and values inside it."""
    seconds: list[float]
    """The estimated time of each segment."""


def size_program(
    program: CutModel,
    input_shapes: Mapping[str, Shape],
    donated: Collection[ir.Value],
    distrusted: Collection[int],
) -> Sizing:
    """The program at these shapes. The `distrusted` segments' inferred shapes proved wrong."""
    shapes = program.shapes_at(Sizes(input_shapes))
    _forget_shapes(program, shapes, distrusted)
    pairs = _usable_pairs(program, shapes, donated)
    if donated:
        # An output needs memory that outlasts the next use of the donated input.
        buffers = join_buffers(program.liveness, pairs)
        kept = [v for v in donated if program.liveness.outputs.isdisjoint(buffers.get(v, ()))]
        pairs = _usable_pairs(program, shapes, kept)
    views = join_buffers(program.liveness, (pair for pair in pairs if pair.kind == "view"))
    viewed = {view: root for root, values in views.items() for view in values if view is not root}

    requests, _ = request_scratch(program.liveness.order, shapes)
    known = {v: shape for v in program.dtypes if (shape := shapes.concrete(v)) is not None}
    return Sizing(
        shapes=known,
        nbytes={value: shapes.nbytes(value) or 0 for value in known},
        pairs=pairs,
        viewed=viewed,
        scratch=list(_python_scratch(program, requests)),
        pool_bytes=lower_bound(list(_pool_blocks(program, shapes, viewed, requests))),
        seconds=[
            sum(node_seconds(node, shapes, program.device.kind) for node in segment.nodes)
            for segment in program.segments
        ],
    )


def _forget_shapes(program: CutModel, shapes: Shapes, distrusted: Collection[int]) -> None:
    forgotten: set[ir.Value] = set()
    for index, segment in enumerate(program.segments):
        if index in distrusted or not forgotten.isdisjoint(segment.inputs):
            for value in (value for node in segment.nodes for value in node.outputs):
                forgotten.add(value)
                shapes.record(value, Fact(shapes.dtype(value)))


def _usable_pairs(program: CutModel, shapes: Shapes, donated: Collection[ir.Value]) -> list[Pair]:
    """The granted pairs that can be carried out through bound addresses."""
    order = program.liveness.order
    granted = Grants(program.liveness, shapes, program.device.kind, donated=donated).pairs
    usable: list[Pair] = []
    root: dict[ir.Value, ir.Value] = {}
    for pair in granted:
        node = order[pair.node]
        source, target = node.inputs[pair.input], node.outputs[pair.output]
        assert source is not None
        # A weight is inside the runtime, and has no address to share.
        if node not in program.segment_of or is_weight(source):
            continue
        if program.device_of(source) != program.device_of(target):
            continue
        segment = program.segments[program.segment_of[node]]
        is_users_promise = segment.is_python
        if pair.kind == "view":
            if is_users_promise or not node.domain:
                root[target] = root.get(source, source)
                usable.append(pair)
        elif (
            target in segment.outputs
            and _is_sole_reader(node, segment.nodes, root.get(source, source), root)
            and (is_users_promise or program.prober.is_safe(node, pair, shapes))
        ):
            usable.append(pair)
    return usable


def _is_sole_reader(
    node: ir.Node,
    together: tuple[ir.Node, ...],
    contents: ir.Value,
    root: Mapping[ir.Value, ir.Value],
) -> bool:
    """Whether no other node of the segment, which runs in any order, touches `contents`."""
    if node is not together[-1] or contents.producer() in together:
        return False
    read = (value for other in together[:-1] for value in bytes_read(other, root))
    return all(root.get(value, value) is not contents for value in read)


def bytes_read(node: ir.Node, views: Collection[ir.Value]) -> list[ir.Value]:
    """The inputs whose bytes the kernel reads. A view in place does not read its source."""
    if not reads_bytes(node):
        return []
    return reads(node)[1:] if node.outputs and node.outputs[0] in views else reads(node)


def _python_scratch(program: CutModel, requests: list[ArenaScratch]) -> Iterator[ArenaScratch]:
    order, last = program.liveness.order, len(program.segments) - 1
    for request in requests:
        index = program.segment_of.get(order[request.node])
        if index is not None and program.segments[index].is_python:
            until = program.segment_of.get(order[request.last_step], last)
            yield ArenaScratch(request.node, request.name, 0, request.size_bytes, index, until)


def _pool_blocks(
    program: CutModel,
    shapes: Shapes,
    viewed: Mapping[ir.Value, ir.Value],
    requests: list[ArenaScratch],
) -> Iterator[Block]:
    liveness = program.liveness
    for value, step in liveness.born.items():
        if value not in program.dtypes and value not in viewed:
            yield Block(shapes.nbytes(value) or 0, step, liveness.end(value))
    for request in requests:
        index = program.segment_of.get(liveness.order[request.node])
        if index is not None and not program.segments[index].is_python:
            yield Block(request.size_bytes, request.first_step, request.last_step)
    for step, node in enumerate(liveness.order):
        if peaks := [build_timeline(body, shapes).peak_bytes for body in subgraphs(node)]:
            yield Block(max(peaks), step, step)
