"""What `optimize` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.modelio import save_model, to_proto
from onnx_memopt.plan.records import Plan
from onnx_memopt.report.summary import Report


@dataclass(frozen=True)
class Result:
    """The optimised model, its plan, and what was measured."""

    model: ir.Model = field(repr=False)
    plan: Plan | None = field(repr=False)
    """None if buffer-share did not run."""
    report: Report
    _original: ir.Model = field(repr=False)
    _goal: Goal = field(repr=False)

    def save(
        self, path: str | os.PathLike[str], *, external_data: bool | None = None
    ) -> list[Path]:
        """Write the model atomically, and return the files written.

        Weights are stored as they were when it was measured, unless `external_data` says otherwise.
        """
        beside = self._goal.external_data if external_data is None else external_data
        return save_model(self.model, path, beside)

    def to_proto(self) -> onnx.ModelProto:
        """The model with all its weights embedded."""
        return to_proto(self.model)
