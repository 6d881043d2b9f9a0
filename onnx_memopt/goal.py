"""What a run optimises for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

DEFAULT_MAX_SLOWDOWN = 1.5
DEFAULT_TIME_EXPONENT = 3
"""Without a limit from the user, 10% more time must save a quarter of the memory."""
SMALL_TIME_EXPONENT = DEFAULT_TIME_EXPONENT / 2
"""A small call is a guess, and counts half as much as the size that the user gave."""


@dataclass(frozen=True)
class Sizes:
    """The sizes that steer the passes. No rewrite is only valid for them."""

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each graph input."""
    values: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The flattened contents of small integer inputs, such as lengths and step counts."""
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Shapes seen in a sample run, by value name, for lengths that depend on the data."""


@dataclass(frozen=True)
class Goal:
    """The sizes, the device and the limits that every pass works to."""

    sizes: Sizes = field(default_factory=Sizes)
    provider: str = "cpu"
    """`cpu`, `cuda` or `cuda:N`."""
    budget_bytes: int | None = None
    """The whole peak, weights included."""
    max_slowdown: float = DEFAULT_MAX_SLOWDOWN
    is_limit_given: bool = False
    """Whether the user gave `max_slowdown`, and so has said that time within it is cheap."""
    external_data: bool = False
    """Whether the result will be saved with its weights beside it."""
    also_at: tuple[Sizes, ...] = ()
    """Further sizes at which `max_slowdown` holds, such as a decoder's step."""
    small: Sizes | None = None
    """The size of a small call. Its time counts in the trade, but no limit holds there."""
    concurrency: int = 1
    """The runs at once on one inference session that every peak, and the budget, are for."""
    runtime_ops: bool = False
    """Whether the result may use ONNX Runtime's own operators."""
    map_weights: bool = False
    """Whether weights are to stay in the mapped file. Peaks and the budget then leave them out."""
    flat: bool = False
    """Whether no pass may add control flow or a sequence."""

    @property
    def time_exponent(self) -> int:
        """Without a budget, the best result has the least peak times this power of its time."""
        return 1 if self.is_limit_given else DEFAULT_TIME_EXPONENT

    @property
    def device(self) -> str:
        """The provider without its device number."""
        return self.provider.partition(":")[0]
