"""Make an ONNX model need far less memory, with the same outputs."""

from pathlib import Path
from typing import TYPE_CHECKING

from onnx_memopt.lazy import lazy_exports

if TYPE_CHECKING:
    from onnx_memopt.errors import InputError, MemoptError, ValidationError
    from onnx_memopt.ops.aliasing import register_inplace
    from onnx_memopt.ops.custom import register_tiling
    from onnx_memopt.ops.record import KernelCall
    from onnx_memopt.ops.scratch import register_scratch
    from onnx_memopt.pipeline.optimize import optimize
    from onnx_memopt.pipeline.result import Result
    from onnx_memopt.plan.records import Plan, read_plan
    from onnx_memopt.report.summary import Report
    from onnx_memopt.runtime.budget import BudgetError
    from onnx_memopt.runtime.evicting.policy import EvictionCandidate
    from onnx_memopt.runtime.executor import Stats
    from onnx_memopt.runtime.operators import OperatorCall, register_operator
    from onnx_memopt.runtime.session import Binding, Session
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "errors": ["InputError", "MemoptError", "ValidationError"],
            "ops.aliasing": ["register_inplace"],
            "ops.custom": ["register_tiling"],
            "ops.record": ["KernelCall"],
            "ops.scratch": ["register_scratch"],
            "pipeline.optimize": ["optimize"],
            "pipeline.result": ["Result"],
            "plan.records": ["Plan", "read_plan"],
            "report.summary": ["Report"],
            "runtime.budget": ["BudgetError"],
            "runtime.evicting.policy": ["EvictionCandidate"],
            "runtime.executor": ["Stats"],
            "runtime.operators": ["OperatorCall", "register_operator"],
            "runtime.session": ["Binding", "Session"],
        },
    )

__version__ = "0.1.0"

# In a checkout, passes/ lies beside this folder, and Git may not have made the link to it.
if not Path(__path__[0], "passes").is_dir():
    __path__.append(str(Path(__path__[0]).parent))

__all__ = [
    "Binding",
    "BudgetError",
    "EvictionCandidate",
    "InputError",
    "KernelCall",
    "MemoptError",
    "OperatorCall",
    "Plan",
    "Report",
    "Result",
    "Session",
    "Stats",
    "ValidationError",
    "optimize",
    "read_plan",
    "register_inplace",
    "register_operator",
    "register_scratch",
    "register_tiling",
]
