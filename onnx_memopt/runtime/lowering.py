"""The graph that the runtime would really run, fusions included, with its weights on disk."""

from __future__ import annotations

import ctypes
import dataclasses
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.modelio import load_model, save_model
from onnx_memopt.ops.kinds import is_device_copy
from onnx_memopt.ops.nodes import is_used, operator_name
from onnx_memopt.runtime.interface import Interface
from onnx_memopt.runtime.launcher import ERRORS_ONLY, Launcher
from onnx_memopt.runtime.memory import PLAIN_TYPES
from onnx_memopt.runtime.operators import PythonOperator, runtime_rules
from onnx_memopt.runtime.source import Source

RESERVED = "\x01"
"""Starts the name of each value that Session adds. Short, as each level of Ifs copies them all."""

_SAVING = {
    "session.optimized_model_external_initializers_file_name": "weights.data",
    "session.disable_prepacking": "1",
}
_Lifted = dict[ir.Node, list[str | None]]
"""Nodes that were taken out of a graph, with the names of their inputs."""


def lower(
    source: Source, launcher: Launcher, operators: Mapping[str, PythonOperator], folder: Path
) -> tuple[ir.Model, Interface]:
    """Have the runtime optimise the model into `folder`, and read the result back."""
    assert source.model is not None
    model = source.model.clone() if operators else source.model
    input_names = {value.name for value in model.graph.inputs}
    output_count = len(model.graph.outputs)
    lifted = _lift_out(model, operators) if operators else {}

    # The runtime holds embedded weights twice while it loads them; from a data file, once.
    staged = source.path if source.has_data_files and not lifted else folder / "staged" / "in.onnx"
    if staged != source.path:
        save_model(model, staged, external_data=True)
    settings = {
        "optimized_model_filepath": str(folder / "lowered.onnx"),
        "enable_profiling": False,
        "log_severity_level": ERRORS_ONLY,  # It warns that the file suits only this machine.
    }
    interface = Interface.of(launcher.open(staged, settings, _SAVING))
    shutil.rmtree(folder / "staged", ignore_errors=True)
    return_freed_memory()

    lowered = load_model(folder / "lowered.onnx")
    _put_back(lowered, lifted, output_count)
    inputs = [argument for argument in interface.inputs if argument.name in input_names]
    interface = dataclasses.replace(
        interface, inputs=inputs, outputs=interface.outputs[:output_count]
    )
    _tidy(lowered.graph, {argument.name for argument in [*inputs, *interface.defaults]})
    return lowered, interface


def return_freed_memory() -> None:
    """Return freed heap to the system. glibc keeps it, and the mapped arena cannot reuse it."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def _lift_out(model: ir.Model, operators: Mapping[str, PythonOperator]) -> _Lifted:
    """Replace Python operators, which the runtime cannot load, by graph outputs and inputs."""
    graph, shapes = model.graph, planning_shapes(model, Sizes(), runtime_rules(operators))
    lifted = {}
    for node in [node for node in graph if operator_name(node) in operators]:
        used = [
            value for value in (*node.inputs, *node.outputs) if value is not None and value.name
        ]
        for value in used:
            dtype = shapes.dtype(value)
            if dtype is None or dtype not in PLAIN_TYPES:
                raise InputError(
                    f"Python operator {node.op_type} needs {value.name!r} to be a tensor of "
                    "booleans, integers or floats, of a known type"
                )
            value.dtype = dtype
        lifted[node] = [value.name if value else None for value in node.inputs]
        graph.outputs.extend(dict.fromkeys(v for v in node.inputs if v and not v.is_graph_output()))
        for value in node.outputs:
            if value.name:
                dims = shapes.dims(value)
                shape = value.shape if dims is None else ir.Shape(size.value for size in dims)
                entering = ir.Value(name=value.name, type=value.type, shape=shape)
                value.replace_all_uses_with(entering, replace_graph_outputs=True)
                graph.inputs.append(entering)
        graph.remove(node, safe=True)
    return lifted


def _put_back(model: ir.Model, lifted: _Lifted, output_count: int) -> None:
    graph = model.graph
    named = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    while len(graph.outputs) > output_count:
        graph.outputs.pop()
    for node, input_names in lifted.items():
        outputs = [named[value.name] if value.name else ir.Value(name="") for value in node.outputs]
        for value in outputs:
            if value.name:
                graph.inputs.remove(value)
        inputs = [named[name] if name else None for name in input_names]
        attributes = node.attributes.values()
        graph.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
    if lifted:
        graph.sort()


def _tidy(graph: ir.Graph, fed: set[str]) -> None:
    for value in [value for value in graph.inputs if value.name not in fed]:
        graph.inputs.remove(value)  # Old files list every weight as an input.
    for node in list(graph):
        if is_device_copy(node):
            node.op_type = "Identity"  # The runtime puts copies back where a segment needs them.
        elif not reads_bytes(node) and not is_used(node.outputs[0]):
            graph.remove(node, safe=True)  # It only served to force the order.
    _compute_every_output(graph)


def _compute_every_output(graph: ir.Graph) -> None:
    """An output that is an input, a weight or another output becomes a copy of it."""
    seen = set()
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in seen:
            copy = ir.Value(name=f"{RESERVED}output{index}", type=value.type)
            graph.append(ir.Node("", "Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy
        seen.add(value)
