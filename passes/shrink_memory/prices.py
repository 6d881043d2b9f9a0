"""When skipping finished rows is worth its overhead, even if no row finishes early."""

from __future__ import annotations

import math

from onnx_memopt.goal import Goal
from onnx_memopt.passes.shrink_memory.masked import Shrinking
from onnx_memopt.passes.shrink_memory.site import DeclinedError
from onnx_memopt.target.prices import PRICES, Prices, node_seconds

_MOST_OVERHEAD = 0.15
"""The share of time that a batch of equal lengths may lose, unless the goal allows more."""
_NODES_ADDED_TO_A_STEP = 6
"""Running the masks ahead and picking the live rows, in the time of that many nodes."""


def fewest_rows(device: str) -> int:
    """The largest batch that gains nothing from being sorted, as a power of two.

    Up to here a product spends longer on reading its float32 matrix than on its rows.
    """
    rate = PRICES[device].rates["packed product"]
    return 1 << math.ceil(math.log2(4 * rate.matrix_byte / (2 * rate.flop)))


def fewest_rows_of_loop(plan: Shrinking, goal: Goal) -> int:
    """The batch above which a step is long enough to bear what the rewrite adds to it."""
    shapes, prices = plan.site.shapes, PRICES[goal.device]
    seconds = [node_seconds(node, shapes, goal.device) for node in plan.loop.body]
    fixed_seconds = prices.seconds_per_node * sum(each > 0 for each in seconds)
    row_seconds = (sum(seconds) - fixed_seconds) / (plan.rows.hint or 1)
    share = max(_MOST_OVERHEAD, goal.max_slowdown - 1 if goal.is_limit_given else 0)
    if plan.needs_all_rows:
        _check_copying(plan, share * sum(seconds), prices)
    missing_seconds = _NODES_ADDED_TO_A_STEP * prices.seconds_per_node / share - fixed_seconds
    return max(fewest_rows(goal.device), math.ceil(missing_seconds / max(row_seconds, 1e-12)))


def _check_copying(plan: Shrinking, most_seconds: float, prices: Prices) -> None:
    """Decline if copying the live rows of unchanging tensors at each step takes too long."""
    copied = {
        value: plan.site.shapes.nbytes(value) or 0
        for value, selection in plan.trace.leaves
        if value.graph is not plan.loop.body and not any(pick.is_step for pick in selection)
    }
    if sum(map(prices.copy_seconds, copied.values())) > most_seconds:
        name = max(copied, key=copied.__getitem__).name
        raise DeclinedError(f"copying the live rows of {name!r} at each step would be slower")
