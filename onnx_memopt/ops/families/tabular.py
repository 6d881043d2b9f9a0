"""The operators of `ai.onnx.ml`: forests, linear models, kernel machines and their encoders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, product
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, required
from onnx_memopt.ops.record import KernelCall, Scratch, Table, Trait, WorkKind, on_inputs
from onnx_memopt.ops.shaping import dims_of, element_count
from onnx_memopt.ops.signature import signature

_FLOAT, _INT64, _STRING = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.STRING


def _ml(names: str) -> str:
    return "".join(f" ai.onnx.ml.{name}" for name in names.split())


def _listed(node: ir.Node, prefix: str) -> tuple[ir.DataType, Sequence[Any]]:
    """The one attribute `prefix_ints`, `prefix_strings` and so on that holds something."""
    kinds = {"ints": _INT64, "int64s": _INT64, "floats": _FLOAT, "strings": _STRING}
    for suffix, dtype in kinds.items():
        if items := attribute(node, f"{prefix}_{suffix}"):
            return dtype, items
    return required(attribute(node, f"{prefix}_tensor"), prefix).dtype, ()


def _label_type(node: ir.Node, _: Shapes) -> ir.DataType:
    return _listed(node, "classlabels")[0]


def _classes(node: ir.Node, _: Shapes) -> int:
    return len(_listed(node, "classlabels")[1])


def _linear_scores(node: ir.Node, shapes: Shapes) -> int:
    """One plane between two classes gives a score for each."""
    planes = len(attribute(node, "intercepts"))
    return 2 if planes == 1 and _classes(node, shapes) == 2 else planes


def _machine_scores(node: ir.Node, shapes: Shapes) -> int:
    """Without probabilities, support vectors give a score for each pair of classes."""
    classes = _classes(node, shapes)
    is_by_pair = classes > 2 and _vectors(node) and not attribute(node, "prob_a")
    return math.comb(classes, 2) if is_by_pair else classes


def _vectors(node: ir.Node) -> int:
    return sum(attribute(node, "vectors_per_class", [attribute(node, "n_supports", 0)]))


def _kernel_values(call: KernelCall) -> int:
    """One for each row and support vector."""
    return math.prod(call.shape()[:-1]) * _vectors(call.node) * _FLOAT.bitwidth // 8


def _tree_steps(node: ir.Node, shapes: Shapes) -> float:
    """Each row walks down each tree."""
    trees = len(attribute(node, "tree_roots") or {*attribute(node, "nodes_treeids", ())}) or 1
    depth = math.log2(len(attribute(node, "nodes_featureids", ())) / trees + 1)
    return math.prod((shapes.concrete(node.inputs[0]) or ())[:1]) * trees * depth


def _machine_flops(node: ir.Node, shapes: Shapes) -> float:
    return 2.0 * element_count(shapes, node.inputs[0]) * max(_vectors(node), 1)


def _extraction(node: ir.Node, shapes: Shapes) -> str:
    return "F,*->1{picked}" if len(dims_of(node, shapes)) == 1 else "...F,*->...{picked}"


def _picked(node: ir.Node, shapes: Shapes) -> Dim:
    return product(dims_of(node, shapes, 1))


TABLE = Table()
TABLE.add(_ml("Binarizer"), **signature("...->..."), may_fail=on_inputs(0))  # on a NaN
# A list of settings goes with the second axis, which is the last of a table.
TABLE.add(_ml("Scaler"), **signature("n*->n*", _FLOAT))
TABLE.add(_ml("Imputer"), **signature("n*->n*"))
TABLE.add(_ml("Normalizer"), Trait.WRONG_IF_OVERWRITING, **signature("nF->nF", _FLOAT))
TABLE.add(_ml("LabelEncoder"), **signature("...->...", lambda node, _: _listed(node, "values")[0]))
TABLE.add(
    _ml("OneHotEncoder"),
    **signature("...->...{kinds}", _FLOAT, kinds=lambda node, _: len(_listed(node, "cats")[1])),
)
TABLE.add(
    _ml("ArrayFeatureExtractor"), **signature(_extraction, picked=_picked), work=WorkKind.SHUFFLE
)
TABLE.add(
    _ml("FeatureVectorizer"),
    **signature(
        lambda node, _: ",".join(["n_"] * len(node.inputs)) + "->n{total}",
        _FLOAT,
        total=lambda node, _: sum(attribute(node, "inputdimensions")),
    ),
)

TABLE.add(
    _ml("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"),
    work=WorkKind.SELECTION,
    flops=_tree_steps,
)
TABLE.add(_ml("TreeEnsemble"), **signature("nF->n{n_targets}"))
TABLE.add(_ml("TreeEnsembleRegressor"), **signature("nF->n{n_targets}", _FLOAT))
TABLE.add(
    _ml("TreeEnsembleClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_classes),
)
TABLE.add(
    _ml("LinearRegressor"),
    **signature("nF->n{count}", _FLOAT, count=lambda node, _: attribute(node, "targets", 1)),
)
TABLE.add(
    _ml("LinearClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_linear_scores),
)
TABLE.add(_ml("SVMClassifier SVMRegressor"), work=WorkKind.PRODUCT, flops=_machine_flops)
TABLE.add(_ml("SVMRegressor"), **signature("nF->n1", _FLOAT), scratch=_kernel_values)
TABLE.add(
    _ml("SVMClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_machine_scores),
    scratch={"scratch": Scratch(_kernel_values, is_in_arena=False)},
)
TABLE.add(_ml("ArrayFeatureExtractor"), may_fail=on_inputs(1))
TABLE.add(_ml("OneHotEncoder"), may_fail=lambda node, *_: not attribute(node, "zeros", 1))
