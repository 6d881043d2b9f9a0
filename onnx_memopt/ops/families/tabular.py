"""The operators of `ai.onnx.ml`: forests, linear models, kernel machines and their encoders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, product
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute
from onnx_memopt.ops.record import (
    KernelCall,
    Scratch,
    Table,
    Trait,
    WorkKind,
    on_inputs,
    one_scratch,
)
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
    if (tensor := attribute(node, f"{prefix}_tensor")) is None:
        raise NotKnownError(prefix)
    return tensor.dtype, ()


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


_NODES = (
    "nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[3,0,0], "
    'nodes_values=[0.1,0.,0.], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], '
    "nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]"
)
_LEAVES = "#_treeids=[0,0], #_nodeids=[1,2], #_weights=[0.3,0.9], #_ids="
_SUPPORT = 'kernel_type="RBF", kernel_params=[0.1,0.,3.], support_vectors=' + str([0.5, -1.0] * 6)
_EIGHT = "[1.,-2.,3.,0.5,-1.,2.,0.25,4.]"

TABLE = Table()
TABLE.add(_ml("Binarizer"), **signature("...->..."), examples={"<threshold=0.2> [B,H,W]": 3})
# A list of settings goes with the second axis, which is the last of a table.
TABLE.add(
    _ml("Scaler"),
    **signature("n*->n*", _FLOAT),
    examples={"<offset=[0.,1.,2.,3.], scale=[2.,1.,3.,4.]> {|int64}[H,4]": 1},
)
TABLE.add(
    _ml("Imputer"),
    **signature("n*->n*"),
    examples={"<imputed_value_int64s=[5,6,7,8], replaced_value_int64=1> int64[H,4]": 1},
)
TABLE.add(
    _ml("Normalizer"),
    Trait.WRONG_IF_OVERWRITING,
    **signature("nF->nF", _FLOAT),
    examples={'<norm="{L1|L2|MAX}"> [H,W]': 1},
)
TABLE.add(
    _ml("LabelEncoder"),
    **signature("...->...", lambda node, _: _listed(node, "values")[0]),
    examples={"<keys_int64s=[0,2], {values_floats=[1.,5.]|values_int64s=[7,3]}> int64[H,W]": 2},
)
TABLE.add(
    _ml("OneHotEncoder"),
    **signature("...->...{kinds}", _FLOAT, kinds=lambda node, _: len(_listed(node, "cats")[1])),
    examples={"<cats_int64s=[0,1,3]> int64[H,W]": 2},
)
TABLE.add(
    _ml("ArrayFeatureExtractor"),
    **signature(_extraction, picked=_picked),
    work=WorkKind.SHUFFLE,
    examples={"[B,H,8] ={[5,0]|[[1],[7],[2]]}": 2, "[4] int64[H,W]": 0},
)
TABLE.add(
    _ml("FeatureVectorizer"),
    **signature(
        lambda node, _: ",".join(["n_"] * len(node.inputs)) + "->n{total}",
        _FLOAT,
        total=lambda node, _: sum(attribute(node, "inputdimensions")),
    ),
    examples={"<inputdimensions=[4,2]> [H,4] [H,3]": 1},
)

TABLE.add(
    _ml("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"),
    work=WorkKind.SELECTION,
    flops=_tree_steps,
)
TABLE.add(
    _ml("TreeEnsemble"),
    **signature("nF->n{n_targets}"),
    examples={
        "<n_targets={2|4}, tree_roots=[0], nodes_featureids=[3], nodes_splits=float[1] {0.1}, "
        "nodes_modes=uint8[1] {0}, nodes_truenodeids=[0], nodes_trueleafs=[1], "
        "nodes_falsenodeids=[1], nodes_falseleafs=[1], leaf_targetids=[0,1], "
        "leaf_weights=float[2] {0.3,0.9}> [H,4]": 1
    },
)
TABLE.add(
    _ml("TreeEnsembleRegressor"),
    **signature("nF->n{n_targets}", _FLOAT),
    examples={f"<n_targets={{2|4}}, {_NODES}, {_LEAVES.replace('#', 'target')}[0,1]> [H,4]": 1},
)
TABLE.add(
    _ml("TreeEnsembleClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_classes),
    examples={
        f"<{_NODES}, {_LEAVES.replace('#', 'class')}"
        "{[0,0], classlabels_int64s=[0,1]|[2,0], classlabels_int64s=[4,5,6,7]}> [H,4] ->xx": 1
    },
)
TABLE.add(
    _ml("LinearRegressor"),
    **signature("nF->n{count}", _FLOAT, count=lambda node, _: attribute(node, "targets", 1)),
    examples={
        f"<coefficients={_EIGHT}{{, targets=2> [H,4]|> [H,8]}}": 1,
        "<coefficients=[1.,2.,3.,4.], targets=2> [H,2]": 1,
    },
)
TABLE.add(
    _ml("LinearClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_linear_scores),
    examples={
        f"<coefficients={_EIGHT}, classlabels_ints=[3,5], intercepts="
        '{[0.,1.], post_transform="SOFTMAX"> [H,4]|[1.]> [H,8]} ->xx': 1
    },
)
TABLE.add(
    _ml("SVMClassifier SVMRegressor"),
    work=WorkKind.PRODUCT,
    flops=_machine_flops,
)
TABLE.add(
    _ml("SVMRegressor"),
    **signature("nF->n1", _FLOAT),
    scratch=one_scratch(_kernel_values),
    examples={f"<{_SUPPORT}, n_supports=3, coefficients=[1.,-2.,3.], rho=[0.1]> [H,4]": 1},
)
TABLE.add(
    _ml("SVMClassifier"),
    **signature("nF->n,n{scores}", _label_type, _FLOAT, scores=_machine_scores),
    scratch={"scratch": Scratch(_kernel_values, is_in_arena=False)},
    examples={
        f"<{_SUPPORT}, classlabels_ints=[0,1], vectors_per_class=[1,2], coefficients=[1.,-2.,3.], "
        "rho=[0.1]{|, prob_a=[-1.], prob_b=[0.1]}> [H,4] ->xx": 1,
        f"<{_SUPPORT}, classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], "
        f"coefficients={[1.0, -2.0, 0.5] * 4}, rho={[0.1] * 6}> [H,3] ->xx": 1,
    },
)
TABLE.add(_ml("ArrayFeatureExtractor"), may_fail=on_inputs(1))
TABLE.add(_ml("OneHotEncoder"), may_fail=lambda node, *_: not attribute(node, "zeros", 1))
TABLE.add(_ml("Binarizer"), may_fail=on_inputs(0))  # on a NaN
