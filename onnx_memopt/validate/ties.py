"""Finds the scores behind labels, and tells whether changed labels come from ties among them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.record import Trait
from onnx_memopt.validate.numerics import NOISE_FACTOR, Array, Band

_DRAWS = 64
"""Each label of a three-way tie comes up in some draw, but for once in 10^11."""


def scores_behind(model: ir.Model, shapes: Shapes, labels: Collection[str]) -> set[str | None]:
    """The names of the last computed floats from which the outputs `labels` are decided.

    Steps that only scale, move or round one tensor count as part of the decision.
    """
    scores = set()
    pending = [value for value in model.graph.outputs if value.name in labels]
    seen = set(pending)
    for value in pending:
        node, dtype = value.producer(), shapes.dtype(value)
        if node is None or shapes.elements(value) is not None:
            continue
        varying = [each for each in node.inputs if each and each not in shapes.fixed]
        is_step = len(varying) == 1 and has_trait(node, Trait.ELEMENTWISE | Trait.CHEAP)
        if dtype and dtype.is_floating_point() and not (is_step and varying[0].producer()):
            scores.add(value.name)
        elif not [*subgraphs(node)]:
            pending += [each for each in varying if each not in seen]
            seen.update(varying)
    return scores


def shaken(
    scores: Mapping[str, Array], noise: Mapping[str, Sequence[Band]]
) -> Iterator[dict[str, Array]]:
    """Draws of the scores, each moved at random within its noise, or else by a few roundings."""
    rng, reach = np.random.default_rng(0), {}
    for name, array in scores.items():
        bands = noise.get(name) or [Band(0, 0, 0)]
        rounding = NOISE_FACTOR * float(np.finfo(array.dtype).eps)
        by_band = np.array([band.excused_by(bands) for band in bands], array.dtype)
        index = np.searchsorted([band.scale for band in bands[:-1]], np.abs(array))
        most = np.maximum(by_band[index], rounding * np.abs(array))
        reach[name] = np.where(np.isfinite(array), most, 0)
    for _ in range(_DRAWS):
        moves = {name: rng.uniform(-1, 1, most.shape) * most for name, most in reach.items()}
        yield {name: np.asarray(each + moves[name], each.dtype) for name, each in scores.items()}


def are_tied(wanted: Mapping[str, Any], got: Mapping[str, Any], draws: Iterator[Any]) -> bool:
    """Whether each label of `got` is the wanted one, or the one in its place in some draw."""
    if not all(isinstance(labels, np.ndarray) for labels in got.values()):
        return False
    unexplained = {name: labels != wanted[name] for name, labels in got.items()}
    for draw in draws:
        for name, labels in got.items():
            if draw[name].shape == labels.shape:
                unexplained[name] &= labels != draw[name]
        if not any(places.any() for places in unexplained.values()):
            return True
    return False
