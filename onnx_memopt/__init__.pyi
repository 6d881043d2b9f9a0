# The public names. They are read from here at run time too.
from .errors import InputError as InputError
from .errors import MemoptError as MemoptError
from .errors import ValidationError as ValidationError
from .ops.aliasing import register_inplace as register_inplace
from .ops.custom import register_tiling as register_tiling
from .ops.record import KernelCall as KernelCall
from .ops.scratch import register_scratch as register_scratch
from .pipeline.folder import optimize_folder as optimize_folder
from .pipeline.optimize import optimize as optimize
from .pipeline.result import Result as Result
from .plan.records import Plan as Plan
from .plan.records import read_plan as read_plan
from .report.folder import FolderReport as FolderReport
from .report.folder import ModelOutcome as ModelOutcome
from .report.summary import Report as Report
from .runtime.evicting.policy import EvictionCandidate as EvictionCandidate
from .runtime.executor import BudgetError as BudgetError
from .runtime.executor import Stats as Stats
from .runtime.operators import OperatorCall as OperatorCall
from .runtime.operators import register_operator as register_operator
from .runtime.session import Binding as Binding
from .runtime.session import Session as Session

__version__: str
