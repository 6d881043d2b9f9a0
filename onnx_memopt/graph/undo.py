"""Trying an edit on a model whose nodes and values must stay the same objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnx_memopt.graph.builder import restart_serials


@contextlib.contextmanager
def undone_afterwards(model: ir.Model) -> Iterator[None]:
    """Put back every graph's nodes, outputs and weights, and what its values were called."""
    graphs = {g: (list(g), list(g.outputs), dict(g.initializers)) for g in model.graphs()}
    inputs = {node: node.inputs for nodes, _, _ in graphs.values() for node in nodes}
    declared = {v: (v.name, v.type, v.shape) for node in inputs for v in node.outputs}
    restart_serials(model)
    try:
        yield
    finally:
        for node in list(model.graph.all_nodes()):
            if node not in inputs:
                node.resize_inputs(0)
        for value, (name, kind, shape) in declared.items():
            value.name, value.type, value.shape = name, kind, shape
        for node, sources in inputs.items():
            if node.inputs != sources:
                node.resize_inputs(len(sources))
                for index, source in enumerate(sources):
                    node.replace_input_with(index, source)
        for graph, (nodes, outputs, weights) in graphs.items():
            graph.remove([node for node in graph if node not in inputs])
            graph.extend(nodes)
            graph.outputs[:] = outputs
            graph.initializers.clear()
            graph.initializers.update(weights)
