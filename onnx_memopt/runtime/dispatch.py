"""All segments in one inference session, as the leaves of a tree of If nodes.

So they share one thread pool, one pool of scratch, one copy of the weights and, on a GPU, one set
of library handles. Boolean inputs spell the number of the leaf to run. Tensors come and go through
*slots*, which are inputs and outputs that have a type and no shape, and an If hands the memory
that is bound to its output straight to its branch.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from onnx_memopt.graph.dependencies import reads
from onnx_memopt.modelio.serialize import serialize_with
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.runtime.launcher import Launcher
from onnx_memopt.runtime.lowering import RESERVED
from onnx_memopt.runtime.memory import Device, TensorRef
from onnx_memopt.runtime.segments import LEAST_LARGE_BYTES, GraphSegment, is_weight
from onnx_memopt.runtime.weights import LentWeights, is_packed

Slot = tuple[ir.DataType, int]
_TRUE = TensorRef.of_array(np.array(True))
_FIRST_IR_WITH_DEFAULTS = 4
_FIRST_OPSET_WITH_FREE_BRANCHES = 11


def _slots(values: Iterable[ir.Value], dtypes: Mapping[ir.Value, ir.DataType]) -> list[Slot]:
    taken: dict[ir.DataType, itertools.count[int]] = defaultdict(itertools.count)
    return [(dtypes[value], next(taken[dtypes[value]])) for value in values]


def _name(role: str, slot: Slot) -> str:
    return f"{RESERVED}{role}/{slot[0]:d}/{slot[1]}"


def _bit(level: int) -> str:
    return _name("bit", (ir.DataType.BOOL, level))


def _typed(name: str, dtype: ir.DataType, rank: int | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, None if rank is None else [None] * rank)


class Dispatcher:
    def __init__(
        self,
        model: ir.Model,
        segments: Sequence[GraphSegment],
        dtypes: Mapping[ir.Value, ir.DataType],
        shapes: Shapes,
        launcher: Launcher,
        folder: Path,
    ) -> None:
        """`folder` holds the data file of the model's weights."""
        native = [segment for segment in segments if not segment.is_python]
        tree = _Tree(
            model, [GraphSegment((), (), (), False), *native], dtypes, shapes, launcher.device
        )
        (folder / "dispatch.onnx").write_bytes(tree.build().SerializeToString())
        self.extra_weight_bytes = tree.repeated_bytes
        """Of the weights that are packed for more than one segment."""
        self._lent = LentWeights(model.graph if launcher.device.is_host else None)
        with self._lent.letting_pages_go():
            self.session = launcher.open_as_is(folder / "dispatch.onnx", lent=self._lent.values)
        self._idle_output = _name("out", tree.output_slots[0])
        self._names = {
            segment: (
                [_bit(level) for level in range(leaf.bit_length()) if leaf >> level & 1],
                [_name("in", slot) for slot in _slots(segment.inputs, dtypes)],
                [_name("out", slot) for slot in _slots(segment.outputs, dtypes)],
            )
            for leaf, segment in enumerate(native, 1)
        }
        self._pools = ["cpu:0"] * launcher.has_host_pool
        if not launcher.device.is_host:
            self._pools = [f"gpu:{launcher.device.index}"]

    def bind(
        self,
        segment: GraphSegment,
        inputs: Sequence[TensorRef],
        outputs: Sequence[TensorRef | Device],
    ) -> ort.IOBinding:
        """The binding that runs one segment. The runtime allocates outputs given as a device."""
        bits, input_names, output_names = self._names[segment]
        binding = self.session.io_binding()
        fed = dict.fromkeys(bits, _TRUE) | dict(zip(input_names, inputs, strict=True))
        bind_tensors(binding, fed, dict(zip(output_names, outputs, strict=True)))
        return binding

    def shrink_pool(self) -> None:
        """Give back the scratch of earlier sizes, by running the leaf that does nothing."""
        if self._pools:
            options = ort.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", *self._pools)
            self.session.run([self._idle_output], {}, options)


def bind_tensors(
    binding: ort.IOBinding,
    inputs: Mapping[str, TensorRef],
    outputs: Mapping[str, TensorRef | Device],
) -> None:
    """Bind by address: the caller keeps the memory alive."""
    for name, (address, shape, dtype, device, _) in inputs.items():
        binding.bind_input(name, device.kind, device.index, int(dtype), shape, address)
    for name, output in outputs.items():
        if isinstance(output, Device):
            binding.bind_output(name, output.kind, output.index)
        else:
            address, shape, dtype, device, _ = output
            binding.bind_output(name, device.kind, device.index, int(dtype), shape, address)


def _weights_of(leaf: GraphSegment) -> set[ir.Value]:
    return {value for node in leaf.nodes for value in reads(node) if is_weight(value)}


class _Tree:
    def __init__(
        self,
        model: ir.Model,
        leaves: Sequence[GraphSegment],
        dtypes: Mapping[ir.Value, ir.DataType],
        shapes: Shapes,
        device: Device,
    ) -> None:
        self._leaves, self._dtypes, self._shapes = leaves, dtypes, shapes
        self._proto = serialize_with(model, lambda tensor: tensor)
        self._nodes = dict(zip(model.graph, self._proto.graph.node, strict=True))
        self._weights = {tensor.name: tensor for tensor in self._proto.graph.initializer}
        self._input_slots = sorted({s for leaf in leaves for s in _slots(leaf.inputs, dtypes)})
        self.output_slots = sorted(
            {s for leaf in leaves for s in _slots(leaf.outputs, dtypes)} or {(ir.DataType.BOOL, 0)}
        )
        readers = Counter(value for leaf in leaves for value in _weights_of(leaf))
        # Each If passes on all that its branches capture, so a weight is in the main graph only
        # if it is large, has several readers, and gains nothing by being packed for each.
        repeated = {
            value: (count - 1) * value.const_value.nbytes
            for value, count in readers.items()
            if value.const_value is not None
        }
        self._shared = {
            value.name
            for value, nbytes in repeated.items()
            if value.name not in self._weights
            or (nbytes > LEAST_LARGE_BYTES and not (device.is_host and is_packed(value)))
        }
        # An old If needs one shape from both branches, so there the runtime must infer none: it
        # gets no ranks, and shape constants pose as inputs with defaults.
        self._hides_shapes = shapes.opset < _FIRST_OPSET_WITH_FREE_BRANCHES
        self._posing = {
            value.name or ""
            for value in readers
            if self._hides_shapes and shapes.dtype(value) == ir.DataType.INT64
        }
        self._shared |= self._posing
        self.repeated_bytes = sum(n for v, n in repeated.items() if v.name not in self._shared)

    def build(self) -> onnx.ModelProto:
        levels = max((len(self._leaves) - 1).bit_length(), 1)
        graph = self._choice(0, levels - 1)
        for info, slot in zip(graph.output, self.output_slots, strict=True):
            info.name = _name("out", slot)
        graph.node[-1].output[:] = [info.name for info in graph.output]

        # Every input has a default, so that a run binds only what its leaf needs.
        slots = [("in", slot) for slot in self._input_slots]
        slots += [("none", slot) for slot in self.output_slots if slot[1] == 0]
        defaults = [helper.make_tensor(_name(r, slot), slot[0], [0], []) for r, slot in slots]
        defaults += [helper.make_tensor(_bit(i), ir.DataType.BOOL, [], [0]) for i in range(levels)]
        graph.input.extend(_typed(t.name, ir.DataType(t.data_type)) for t in defaults)
        graph.initializer.extend(defaults)

        source = self._proto.graph
        graph.initializer.extend(t for t in source.initializer if t.name in self._shared)
        graph.input.extend(_typed(name, ir.DataType.INT64) for name in sorted(self._posing))
        graph.sparse_initializer.extend(source.sparse_initializer)
        return helper.make_model(
            graph,
            ir_version=max(self._proto.ir_version, _FIRST_IR_WITH_DEFAULTS),
            opset_imports=self._proto.opset_import,
            functions=self._proto.functions,
        )

    def _branch(self, first: int, level: int) -> onnx.GraphProto:
        """The graph that runs one of the 2 ** (level + 1) leaves from `first` on."""
        while level >= 0 and first + 2**level >= len(self._leaves):
            level -= 1
        return self._choice(first, level) if level >= 0 else self._leaf(first)

    def _choice(self, first: int, level: int) -> onnx.GraphProto:
        outputs = [_typed(_name(f"{first}.{level}", slot), slot[0]) for slot in self.output_slots]
        choice = helper.make_node(
            "If",
            [_bit(level)],
            [info.name for info in outputs],
            then_branch=self._branch(min(first + 2**level, len(self._leaves) - 1), level - 1),
            else_branch=self._branch(first, level - 1),
        )
        return helper.make_graph([choice], "choice", [], outputs)

    def _leaf(self, index: int) -> onnx.GraphProto:
        leaf, graph = self._leaves[index], onnx.GraphProto(name=f"segment {index}")
        for value, slot in zip(leaf.inputs, _slots(leaf.inputs, self._dtypes), strict=True):
            graph.node.add(op_type="Identity", input=[_name("in", slot)], output=[value.name or ""])
            # Without a rank, the runtime's inference takes some results for scalars.
            if (dims := self._shapes.dims(value)) and not self._hides_shapes:
                graph.value_info.append(_typed(value.name or "", slot[0], len(dims)))
        graph.node.extend(self._nodes[node] for node in leaf.nodes)
        names = {value.name or "" for value in _weights_of(leaf)} - self._shared
        graph.initializer.extend(self._weights[name] for name in sorted(names))
        results = dict(zip(_slots(leaf.outputs, self._dtypes), leaf.outputs, strict=True))
        for slot in self.output_slots:
            name = results[slot].name or "" if slot in results else _name("unused", slot)
            if slot not in results:
                graph.node.add(
                    op_type="Identity", input=[_name("none", (slot[0], 0))], output=[name]
                )
            graph.output.append(_typed(name, slot[0]))
        return graph
