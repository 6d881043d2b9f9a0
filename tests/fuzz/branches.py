"""Chains of example calls, some of which lie in both branches of an If."""

import random

import onnx_ir as ir

from tests.fuzz.graphs import Chain


class Branched(Chain):
    """Which branch runs depends on the size of an input."""

    def __init__(self, seed):
        super().__init__(seed)
        self._seed = seed

    def model(self, change=dict):
        model, rng = super().model(change), random.Random(self._seed)
        graph, nodes = model.graph, list(model.graph)
        start = rng.randrange(len(nodes))
        moved = nodes[start : rng.randint(start + 1, len(nodes))]
        results = [
            value
            for node in moved
            for value in node.outputs
            if value.is_graph_output() or not {*value.consumers()} <= {*moved}
        ]
        size = ir.node("Size", [graph.inputs[0]])
        three = ir.node("Constant", [], {"value": ir.tensor(3)})
        rest = ir.node("Mod", [*size.outputs, *three.outputs])
        is_odd = ir.node("Cast", rest.outputs, {"to": int(ir.DataType.BOOL)})
        bodies = {name: _copied(moved, results, name) for name in ("then_branch", "else_branch")}
        choice = ir.node("If", is_odd.outputs, bodies, num_outputs=len(results))
        graph.insert_before(moved[0], [size, three, rest, is_odd, choice])
        for old, new in zip(results, choice.outputs, strict=True):
            new.name, new.type = old.name, old.type
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(moved, safe=True)
        return model


def _copied(nodes, results, name):
    copies, made = [], {}
    for node in nodes:
        outputs = [ir.Value(name=v.name and f"{v.name}_{name}", type=v.type) for v in node.outputs]
        inputs = [made.get(value, value) for value in node.inputs]
        attributes = node.attributes.values()
        copies.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs))
        made.update(zip(node.outputs, outputs, strict=True))
    # A kernel that skips an output cannot write a later one straight out of a subgraph.
    ends = [
        ir.node("Identity", [made[v]], outputs=[ir.Value(name=f"{v.name}_of_{name}")])
        for v in results
    ]
    return ir.Graph([], [end.outputs[0] for end in ends], nodes=copies + ends, name=name)
