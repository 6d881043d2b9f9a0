"""What a memory budget leaves for tensors, and the error when that is too little."""

from __future__ import annotations

from onnx_memopt.errors import MemoptError
from onnx_memopt.units import MIB, format_bytes

# Held back for what no plan shows: the runtime's own records, its threads, and gaps in its pool.
_RESERVE_PARTS = 16
_MAX_RESERVE_BYTES = 64 * MIB


class BudgetError(MemoptError, MemoryError):
    """These inputs cannot be run within the budget."""

    def __init__(self, budget_bytes: int, least_bytes: int, advice: str = "") -> None:
        super().__init__(budget_bytes, least_bytes, advice)
        self.least_bytes = least_bytes
        """The least budget that would do."""

    def __str__(self) -> str:
        budget_bytes, least_bytes, advice = self.args
        return (
            f"a budget of {format_bytes(budget_bytes)} cannot be met at these input sizes: the "
            f"least that would do is {least_bytes} bytes ({format_bytes(least_bytes)}){advice}"
        )


def usable_bytes(budget_bytes: int) -> int:
    return budget_bytes - min(budget_bytes // _RESERVE_PARTS, _MAX_RESERVE_BYTES)


def budget_for(needed_bytes: int) -> int:
    """The least budget of which `needed_bytes` are usable."""
    reserve = max(needed_bytes - 1, 0) // (_RESERVE_PARTS - 1)
    return needed_bytes + min(reserve, _MAX_RESERVE_BYTES)
