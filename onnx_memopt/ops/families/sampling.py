"""Operators that read a map at computed places: grids, regions of interest and offsets."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from onnx_memopt.ops.factors.records import Factor, parallel, proven_dims, proven_elements
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.ops.record import KernelCall, Table, Trait, WorkKind, contrib, on_inputs
from onnx_memopt.ops.shaping import dims_of, element_count, stated_dims
from onnx_memopt.ops.signature import Length, signature

_OPERATIONS_PER_SAMPLE = 8  # four neighbours, each weighted and added
_MOST_IMAGES_AT_ONCE = 32


def _interpolations(node: ir.Node, shapes: Shapes) -> float:
    return float(_OPERATIONS_PER_SAMPLE * element_count(shapes, node.outputs[0]))


def _is_reflected(node: ir.Node, _: Shapes, index: int) -> bool:
    """The other modes check each place against the map's bounds, whatever the grid holds."""
    return index == 1 and attribute(node, "padding_mode") == "reflection"


def _stated(index: int, position: int) -> Length:
    return lambda node, shapes: stated_dims(node, shapes, index)[position]


def _listed(name: str, position: int) -> Length:
    return lambda node, _: attribute(node, name)[position]


def _affine_grid(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """Its second input states the batch again."""
    batch, rank = proven_elements(node, shapes, 1)[0], len(proven_elements(node, shapes, 1))
    guard = (batch, proven_dims(node, shapes)[0])
    return [
        dataclasses.replace(factor, guards=(*factor.guards, guard), length_entry=(1, 0))
        for factor in parallel(node, shapes, [("n", None, None)], [("n", *[None] * (rank - 1))])
    ]


def _grid_line(node: ir.Node, shapes: Shapes) -> str:
    is_volume = dims_of(node, shapes, 1)[0] == 5
    return "n__,_->n{d}{h}{w}3" if is_volume else "n__,_->n{h}{w}2"


def _deformed_flops(node: ir.Node, shapes: Shapes) -> float:
    taps = math.prod((shapes.concrete(node.inputs[1]) or ())[1:])
    return 2.0 * taps * element_count(shapes, node.outputs[0])


def _deformed_patches(call: KernelCall) -> int:
    batch, channels, *_ = call.shape()
    images = max(n for n in range(1, _MOST_IMAGES_AT_ONCE + 1) if batch % n == 0)
    taps, pixels = math.prod(call.shape(1)[2:]), math.prod(call.shape(2)[2:])
    return images * channels * taps * pixels * call.itemsize


TABLE = Table()
TABLE.add(
    "GridSample MaxRoiPool RoiAlign" + contrib("CropAndResize GridSample"),
    Trait.READS_IN_PART,
    work=WorkKind.TRANSCENDENTAL,
    flops=_interpolations,
)
TABLE.add("GridSample" + contrib("GridSample"), **signature("nc*,n..._->nc..."))
TABLE.add(
    "RoiAlign",
    **signature(
        "_c__,r_,r->rc{h}{w}",
        h=lambda node, _: attribute(node, "output_height", 1),
        w=lambda node, _: attribute(node, "output_width", 1),
    ),
)
TABLE.add(
    "MaxRoiPool",
    **signature("_c__,r_->rc{h}{w}", h=_listed("pooled_shape", 0), w=_listed("pooled_shape", 1)),
)
TABLE.add(
    contrib("CropAndResize"), **signature("_c__,r_,r,_->rc{h}{w}", h=_stated(3, 0), w=_stated(3, 1))
)
TABLE.add(
    "AffineGrid",
    shape=signature(_grid_line, d=_stated(1, -3), h=_stated(1, -2), w=_stated(1, -1))["shape"],
    factors=_affine_grid,
)
TABLE.add(
    "DeformConv",
    **signature("n___,M___,n_HW,_,n___->nMHW"),
    work=WorkKind.PRODUCT,
    flops=_deformed_flops,
    matrices=(1,),
    scratch=_deformed_patches,
)
TABLE.add(
    "Col2Im",
    **signature(
        "n__,2,2->n{channels}{h}{w}",
        channels=lambda node, shapes: (
            dims_of(node, shapes)[1] // math.prod(stated_dims(node, shapes, 2))
        ),
        h=_stated(1, -2),
        w=_stated(1, -1),
    ),
    work=WorkKind.SHUFFLE,
)
TABLE.add("MaxRoiPool RoiAlign" + contrib("CropAndResize"), may_fail=on_inputs(1, 2))
TABLE.add("DeformConv", may_fail=on_inputs(2))
TABLE.add("GridSample" + contrib("GridSample"), may_fail=_is_reflected)
