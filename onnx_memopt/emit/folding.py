"""Moves the large weights of added subgraphs to the main graph, from where loading folds them in.

The runtime copies an embedded weight twice for each subgraph around it. Behind a Reshape that it
folds, the weight ends up in the same subgraph for one copy, and the file holds it once.
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.target.packing import foldable_weights, is_mapped


def fold_weights_in(model: ir.Model, *, external_data: bool) -> None:
    """A mapped weight stays where it is, unless several graphs have it."""
    main, found = model.graph, list(foldable_weights(model.graph))
    stored = {id(v.const_value): v for v in main.initializers.values() if not v.is_graph_input()}
    counts = Counter([*stored, *(id(value.const_value) for value in found)])
    for value in found:
        graph, tensor, builder = value.graph, value.const_value, Builder(model)
        assert graph is not None and tensor is not None and value.name is not None
        if is_mapped(tensor, external_data) and counts[id(tensor)] == 1:
            continue
        if id(tensor) not in stored:
            stored[id(tensor)] = builder.weight(tensor, value.name)
            main.register_initializer(stored[id(tensor)])
        view = builder.reshape(stored[id(tensor)], tensor.shape.numpy())
        view.type, view.shape = value.type, value.shape
        value.replace_all_uses_with(view, replace_graph_outputs=True)
        del graph.initializers[value.name]
        graph.insert_before(graph[0], builder.nodes)
