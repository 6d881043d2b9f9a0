"""A Loop that appends each step to a list, which is then stacked, as a Scan.

TorchScript exports a recurrence so. No cut can be followed through a list, and the runtime copies
the list on every step. A Scan writes its steps into one tensor, and fails where there are none, as
stacking an empty list does.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.editing import remove_unused, replace_node, replace_value
from onnx_memopt.graph.lists import runs_to_its_limit, stacked_lists
from onnx_memopt.ops.kinds import is_loop
from onnx_memopt.ops.nodes import attribute, operand


def stack_lists(model: ir.Model, sizes: Sizes) -> int:
    """Restate each such Loop, and return how many there were."""
    loops = [node for node in model.graph if is_loop(node) and stacked_lists(node)]
    if not loops:
        return 0
    shapes = infer_shapes(model, sizes)
    loops = [loop for loop in loops if _can_scan(loop, shapes)]
    for loop in loops:
        _scan(model, shapes, loop)
    model.graph.sort()
    return len(loops)


def _can_scan(loop: ir.Node, shapes: Shapes) -> bool:
    """Whether it never ends early, and all else that it carries is a tensor of one shape."""
    body, lists = attribute(loop, "body"), stacked_lists(loop)
    tensors = [
        (first, last)
        for number, (first, last) in enumerate(zip(loop.inputs[2:], loop.outputs, strict=False))
        if number not in lists
    ]
    results = [each.step for each in lists.values()]
    results += [value for number, value in enumerate(body.outputs[1:]) if number not in lists]
    return (
        len(loop.outputs) == len(body.outputs) - 1
        and shapes.dims(operand(loop, 0)) == ()
        and not body.inputs[0].shape
        and runs_to_its_limit(loop, shapes)
        and all(n.outputs[0] is body.outputs[0] for n in body.inputs[1].consumers())
        and not (body.inputs[1].uses() and body.outputs[0].uses())
        and all(shapes.dims(first) == shapes.dims(last) for first, last in tensors)
        and all(shapes.dims(v) is not None and shapes.dtype(v) in PLAIN_TYPES for v in results)
    )


def _scan(model: ir.Model, shapes: Shapes, loop: ir.Node) -> None:
    body, lists, graph = attribute(loop, "body"), stacked_lists(loop), loop.graph
    assert graph is not None
    (index, _, *states), (condition, *results) = body.inputs, body.outputs
    kept = [number for number in range(len(results)) if number not in lists]
    carried = [number for number in kept if number < len(states)]

    inner, steps = Builder(model), [each.step for each in lists.values()]
    body.outputs.clear()
    for value in (*(results[number] for number in kept), *steps):
        maker = value.producer()
        is_fresh = maker is not None and maker.graph is body and not value.is_graph_output()
        copy = value if is_fresh else inner.op("Identity", value)
        copy.dtype = shapes.dtype(value) or ir.DataType.UNDEFINED
        copy.shape = ir.Shape(size.value for size in shapes.dims(value) or ())
        body.outputs.append(copy)
    body.extend(inner.nodes)
    remove_unused(
        [each.append for each in lists.values()] + [*filter(None, [condition.producer()])]
    )
    body.inputs.clear()
    body.inputs.extend([*(states[number] for number in carried), index])

    outer = Builder(model)
    trips = outer.op("Range", outer.constant(0), loop.inputs[0], outer.constant(1))
    inputs = [*(loop.inputs[2 + number] for number in carried), trips]
    outputs = [ir.Value(name=outer.name("scanned")) for _ in body.outputs]
    del loop.attributes["body"]  # or removing the Loop would empty it
    attributes = {"body": body, "num_scan_inputs": 1}
    outer.add(ir.node("Scan", inputs, attributes, outputs=outputs, name=loop.name))
    graph.insert_before(loop, outer.nodes)
    for number, new in zip(kept, outputs, strict=False):
        replace_value(loop.outputs[number], new)
    for each, step, stacked in zip(lists.values(), steps, outputs[len(kept) :], strict=True):
        mover, rank = Builder(model), len(shapes.dims(step) or ()) + 1
        if axis := attribute(each.stack, "axis") % rank:
            order = [*range(1, axis + 1), 0, *range(axis + 1, rank)]
            stacked = mover.op("Transpose", stacked, perm=order)
        replace_node(each.stack, mover, stacked)
    remove_unused([loop])
