"""Drops and slices outputs, and with them the work that only the unwanted parts need."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.analysis.wanted import WHOLE, Pick, Wanted, as_slice
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import FIRST_OPSET, PLAIN_TYPES, Builder
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import remove_unused, working_copy
from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.factors.cuts import Cut, Placement, factors_of, place
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import is_if
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.canonicalise.quantisers import settled

_TO_THE_END = 2**63 - 1


def narrowed(original: ir.Model, wanted: Wanted, sizes: Sizes, *, pushes: bool = True) -> ir.Model:
    """A copy with only the wanted outputs. Unless it `pushes`, each slice is a last step."""
    if wanted.picks and original.opset_imports.get("", 0) < FIRST_OPSET:
        raise InputError(f"slicing an output needs opset {FIRST_OPSET}; convert the model first")
    model = working_copy(original, inlined=pushes)
    model.graph.sort()
    model = settled(model, sizes)
    graph = model.graph
    for value in [value for value in graph.outputs if value.name in wanted.dropped]:
        graph.outputs.remove(value)
    _remove_idle_work(graph)
    for index, value in enumerate(graph.outputs):
        if (picks := wanted.picks.get(value.name or "")) is None:
            continue
        if value.producer() is None or graph.outputs.count(value) > 1:
            raise InputError(f"output {value.name!r} is an input, a weight or listed twice")
        for axis, pick in enumerate(picks):
            if pick != WHOLE:
                shapes = infer_shapes(model, sizes) if pushes else Shapes(0)
                _Slicer(model, shapes, as_slice(pick)).slice_output(graph, index, axis)
        part, builder = graph.outputs[index], Builder(model)
        if axes := [axis for axis, pick in enumerate(picks) if isinstance(pick, int)]:
            graph.outputs[index] = part = builder.squeeze(part, axes)
            graph.extend(builder.nodes)
        declared = next(each for each in original.graph.outputs if each.name == value.name)
        part.name, value.name = value.name, part.name
        part.type, part.doc_string = declared.type, declared.doc_string
        part.metadata_props.update(declared.metadata_props)
        part.shape = declared.shape and _declared_part(declared.shape, picks)
    return model


def _remove_idle_work(graph: ir.Graph) -> None:
    """Remove what nothing reads, also in the branches of an If."""
    remove_unused(graph)
    for node in [node for node in reversed(graph) if is_if(node) and node.graph]:
        kept = [index for index, value in enumerate(node.outputs) if is_used(value)]
        if len(kept) == len(node.outputs):
            continue
        attributes = list(node.attributes.values())
        node.attributes.clear()
        fewer = ir.Node("", "If", node.inputs, attributes, num_outputs=len(kept), name=node.name)
        graph.insert_after(node, fewer)
        for old, new in zip((node.outputs[i] for i in kept), fewer.outputs, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node, safe=True)
        for branch in subgraphs(fewer):
            branch.outputs[:] = [branch.outputs[index] for index in kept]
            _remove_idle_work(branch)
        remove_unused(graph)


def _declared_part(shape: ir.Shape, picks: tuple[Pick, ...]) -> ir.Shape:
    """The declared shape of a part. Text generators tell last-token logits by a length of 1."""

    def length(whole: int | ir.SymbolicDim, pick: slice) -> int | ir.SymbolicDim | None:
        if isinstance(whole, int) and whole >= 0:
            return len(range(whole)[pick])
        return whole if pick == WHOLE else 1 if _kept_of_an_end(pick) == 1 else None

    return ir.Shape(
        length(n, p) for n, p in zip(shape, picks, strict=False) if isinstance(p, slice)
    )


def _kept_of_an_end(pick: slice) -> int:
    """The length of a plain prefix or suffix, or zero. Only those suit an axis of any length."""
    start, stop = pick.start or 0, pick.stop
    if (pick.step or 1) > 1 or (start and stop is not None):
        return 0
    return max(-start if stop is None else stop, 0)


class _Slicer:
    """Moves one slice back through each node whose results are wanted only in that part."""

    def __init__(self, model: ir.Model, shapes: Shapes, pick: slice) -> None:
        self._model, self._shapes, self._pick = model, shapes, pick

    def slice_output(self, graph: ir.Graph, index: int, axis: int) -> None:
        # The axis that each reader takes a part of. An Identity stands in for the caller.
        builder, whole = Builder(self._model), graph.outputs[index]
        graph.outputs[index] = result = builder.op("Identity", whole)
        result.type = whole.type
        graph.extend(builder.nodes)
        taken = {(builder.nodes[0], 0): axis}
        for node in [*reversed(graph)][1:]:
            axes = [self._sole_axis(value, taken) for value in node.outputs]
            for value in self._take_parts(node, axes, taken):
                value.shape = None
                for use in value.uses():
                    del taken[use.node, use.idx]

        for (node, position), axis in taken.items():
            builder = Builder(self._model)
            part = self._part(builder, node.inputs[position], axis)
            graph.insert_before(node, builder.nodes)
            node.replace_input_with(position, part)

    def _sole_axis(self, value: ir.Value, taken: dict[tuple[ir.Node, int], int]) -> int | None:
        axes = {taken.get((use.node, use.idx)) for use in value.uses()}
        return axes.pop() if len(axes) == 1 and not value.is_graph_output() else None

    def _take_parts(
        self, node: ir.Node, axes: list[int | None], taken: dict[tuple[ir.Node, int], int]
    ) -> list[ir.Value]:
        """Have the node make only parts, if it can. Returns the results that are parts now."""
        parts = {i: axis for i, axis in enumerate(axes) if axis is not None}
        if not parts or self._shapes.dtype(node.outputs[min(parts)]) is None:
            return []
        if is_if(node):
            for index, axis in parts.items():
                for branch in subgraphs(node):
                    self.slice_output(branch, index, axis)
        elif placement := self._placement(node, parts):
            taken |= {(node, i): cut.axis for i, cut in enumerate(placement.inputs) if cut}
            if placement.factor.length_entry:
                self._restate_length(node, placement)
        else:
            return []
        return [node.outputs[index] for index in parts]

    def _placement(self, node: ir.Node, parts: dict[int, int]) -> Placement | None:
        shapes, (first, axis) = self._shapes, min(parts.items())
        dims = shapes.dims(node.outputs[first])
        # A part that is empty where the whole is not could fail a kernel or a Reshape.
        is_an_end = _kept_of_an_end(self._pick) > 0
        if dims is None or not (is_an_end or dims[axis].value) or node.outputs[0] in shapes.fixed:
            return None
        found = place(node, shapes, factors_of(node, shapes), first, Cut(axis, ONE), is_input=False)
        if found is None or not found.factor.is_parallel or found.factor.states_positions:
            return None
        made = {
            index: cut and cut.axis
            for index, (value, cut) in enumerate(zip(node.outputs, found.outputs, strict=True))
            if is_used(value)
        }
        sources = [(v, cut) for v, cut in zip(node.inputs, found.inputs, strict=True) if cut]
        # An end of an axis that broadcasts is that axis, so such lengths need not be proven equal.
        may_broadcast = is_an_end and has_trait(node, Trait.ELEMENTWISE)
        is_exact = (
            made == parts
            and all(c.step == c.runs == 1 and shapes.dtype(v) in PLAIN_TYPES for v, c in sources)
            and all(a == b or (may_broadcast and b != 1) for a, b in found.factor.guards)
        )
        return found if is_exact else None

    def _restate_length(self, node: ir.Node, placement: Placement) -> None:
        """An input that states the length of the whole must state that of the part."""
        assert placement.factor.length_entry is not None and node.graph is not None
        index, position = placement.factor.length_entry
        builder, stated = Builder(self._model), node.inputs[index]
        entry = builder.constant([position])
        places = builder.range(0, builder.op("Gather", stated, entry))
        length = builder.op("Shape", self._part(builder, places, 0))
        node.replace_input_with(index, builder.op("ScatterElements", stated, entry, length))
        node.graph.insert_before(node, builder.nodes)

    def _part(self, builder: Builder, whole: ir.Value | None, axis: int) -> ir.Value:
        pick = self._pick
        stop = _TO_THE_END if pick.stop is None else pick.stop
        numbers = (pick.start or 0, stop, axis, pick.step or 1)
        return builder.op("Slice", whole, *(builder.constant([number]) for number in numbers))
