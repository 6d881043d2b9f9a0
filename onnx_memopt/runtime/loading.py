"""Loads a model once for all the Sessions that want it, in segments or, failing that, whole."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Hashable, Mapping

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.analysis.planning_shapes import planning_shapes
from onnx_memopt.errors import InputError, first_line
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.modelio.walk import all_nodes
from onnx_memopt.modelio.workspace import workspace_of
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.plan.records import PLAN_KEY, read_plan
from onnx_memopt.runtime.interface import Interface
from onnx_memopt.runtime.launcher import Launcher
from onnx_memopt.runtime.lowering import lower, return_freed_memory
from onnx_memopt.runtime.memory import PLAIN_TYPES, Shape
from onnx_memopt.runtime.operators import PythonOperator, registered_operators
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.source import Source

_MAX_PLANNED_NODES = 20_000


class Loaded:
    """A loaded model: a `program` of segments, or a `session` and the `reason` to run whole."""

    def __init__(
        self,
        source: Source,
        launcher: Launcher,
        operators: Mapping[str, PythonOperator],
        needs_segments: bool,
        reason: str = "",
    ) -> None:
        self.source, self.launcher, self._operators = source, launcher, operators
        self.program: CutModel | None = None
        self.session: ort.InferenceSession | None = None
        self.reason = reason or launcher.obstacle or _obstacle(source) or ""
        if not self.reason and not needs_segments:
            self.reason = _reason_not_to_cut(source) or ""
        if not self.reason:
            try:
                self.interface = self._load_in_segments(operators)
            except Exception as error:  # The runtime's errors share no base class.
                self.reason = first_line(error)
        if self.reason and needs_segments:
            raise InputError(f"eviction and Python operators need a plan, but {self.reason}")
        if self.reason:
            self.interface = self._load_whole()
        return_freed_memory()

    def as_whole(self, reason: str) -> Loaded:
        return Loaded(self.source, self.launcher, self._operators, bool(self._operators), reason)

    def _load_in_segments(self, operators: Mapping[str, PythonOperator]) -> Interface:
        folder = workspace_of(self)
        model, interface = lower(self.source, self.launcher, operators, folder)
        self.program = CutModel(model, self.launcher, operators, folder)
        return interface

    def _load_whole(self) -> Interface:
        try:
            self.session = self.launcher.open(self.source.path, {"enable_mem_pattern": False})
        except InputError:
            raise
        except Exception as error:  # The runtime's errors share no base class.
            refusal = InputError(f"ONNX Runtime cannot load the model: {first_line(error)}")
            raise self.source.refusal or refusal from error
        return Interface.of(self.session)

    def output_shapes(self, sizes: Sizes) -> list[Shape | None]:
        """The outputs' shapes where they can be inferred; an empty list if there is no graph."""
        model = self.program.model if self.program else self.source.model
        if model is None:
            return []
        shapes = self.program.shapes_at(sizes) if self.program else planning_shapes(model, sizes)
        return [shapes.concrete(value) for value in model.graph.outputs]


_LOADED: weakref.WeakValueDictionary[Hashable, Loaded] = weakref.WeakValueDictionary()
_LOADING = threading.Lock()


def load(source: Source, launcher: Launcher, *, evict: bool) -> Loaded:
    operators = {}
    if source.model is not None:
        _warn_of_stale_plan(source.model)
        operators = _python_operators(source.model)
    needs_segments = evict or bool(operators)
    is_cut = needs_segments or not _reason_not_to_cut(source)
    key = source.identity(), launcher.identity(), tuple(map(id, operators.values())), is_cut
    with _LOADING:
        loaded = _LOADED.get(key)
        if loaded is None or (needs_segments and loaded.program is None):
            loaded = _LOADED[key] = Loaded(source, launcher, operators, needs_segments)
    return loaded


def _warn_of_stale_plan(model: ir.Model) -> None:
    try:
        plan = read_plan(model)
        fault = plan and not plan.matches(model) and "the stored plan no longer matches the graph"
    except InputError as error:
        fault = str(error)
    if fault:
        warnings.warn(f"{fault}; Session plans afresh", stacklevel=4)


def _python_operators(model: ir.Model) -> dict[str, PythonOperator]:
    registered, used = registered_operators(), {}
    for node in all_nodes(model) if registered else ():
        if (name := operator_name(node)) in registered:
            if node.graph is not model.graph:
                raise InputError(f"Python operator {name} is inside a subgraph or a function")
            used[name] = registered[name]
    return used


def _obstacle(source: Source) -> str | None:
    """What in the model rules out running it in segments."""
    if source.model is None:
        return str(source.refusal)
    for value in (*source.model.graph.inputs, *source.model.graph.outputs):
        is_plain = isinstance(value.type, ir.TensorType) and value.dtype in PLAIN_TYPES
        if value.type is not None and not is_plain and not value.is_initializer():
            return f"{value.name!r} is no tensor of booleans, integers or floats"
    return None


def _reason_not_to_cut(source: Source) -> str | None:
    """Why segments would not pay. A subgraph allocates from the runtime's pool, not the arena."""
    if source.model is None:
        return None
    graph = source.model.graph
    if len(graph) > _MAX_PLANNED_NODES:
        return f"it has over {_MAX_PLANNED_NODES:,} nodes"
    inner = sum(1 for node in graph for body in subgraphs(node) for _ in body.all_nodes())
    if inner > len(graph) or (inner and PLAN_KEY in source.model.metadata_props):
        return "its work is inside If, Loop or Scan nodes"
    return None
