"""What a run found and did, as records. docs/cli.md describes their JSON form."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx_memopt import __version__
from onnx_memopt.analysis.configs import StatedSize
from onnx_memopt.goal import Sizes
from onnx_memopt.validate.bench import describe_shapes
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.numerics import Comparison
from onnx_memopt.validate.race import Race

AN_OUTPUT = "an output"
"""The reason why a graph's output remains."""
UNCHECKED = "the result is unchecked: its outputs were not compared with the original's"
"""The note for a result whose outputs were to be compared, and could not be."""


@dataclass(frozen=True)
class Figures:
    """One model's memory and time. All but the estimate are measured, or else None."""

    peak_bytes: int | None = None
    load_peak_bytes: int | None = None
    seconds: float | None = None
    estimated_peak_bytes: int | None = None
    mapped_bytes: int | None = None
    """The resident pages of mapped files, if the peaks leave those out."""

    @classmethod
    def of(cls, measured: Measurement | None, estimated_peak_bytes: int | None = None) -> Figures:
        if measured is None:
            return cls(estimated_peak_bytes=estimated_peak_bytes)
        return cls(
            measured.peak_bytes,
            measured.load_peak_bytes,
            measured.seconds,
            estimated_peak_bytes,
            measured.mapped_bytes,
        )


@dataclass(frozen=True)
class FurtherSize:
    """A size beside the target at which the time counts."""

    description: str
    shapes: Mapping[str, tuple[int, ...]]
    before_seconds: float | None = None
    after_seconds: float | None = None
    """Both measured, or else None."""
    estimated_time_ratio: float | None = None

    @classmethod
    def of(
        cls, label: str | None, sizes: Sizes, race: Race | None, estimated: float | None = None
    ) -> FurtherSize:
        was = race.original_seconds if race else None
        now = race.original_seconds * race.ratio if race else None
        label = label or f"a small size, {describe_shapes(sizes.shapes, most=1)}"
        return cls(label, dict(sizes.shapes), was, now, estimated)

    @property
    def time_ratio(self) -> float | None:
        """As it was measured, or else as it is estimated."""
        was, now = self.before_seconds, self.after_seconds
        return now / was if was and now else self.estimated_time_ratio


@dataclass(frozen=True)
class PassReport:
    name: str
    changed: bool = False
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    failed: bool = False


@dataclass(frozen=True)
class PlanFigures:
    arena_bytes: int
    lower_bound_bytes: int


@dataclass(frozen=True)
class FrontierRow:
    peak_bytes: int
    time_ratio: float
    flags: tuple[str, ...]
    """The command-line words that give this row, in place of the run's own goal."""
    is_measured: bool = False
    """Whether both figures are measured, and not estimates."""
    small_time_ratio: float | None = None
    """The estimated time of a small call, for a row that is leaner than the one written."""


@dataclass(frozen=True)
class Remaining:
    """A tensor that is alive at the result's peak, or a kernel's scratch."""

    name: str
    shape: tuple[int, ...]
    size_bytes: int
    reason: str


@dataclass(frozen=True)
class PeakParts:
    """They add up to the result's peak."""

    weight_bytes: int
    output_bytes: int
    live_bytes: int
    slack_bytes: int
    """The runtime's own: its code, its arena's gaps, and what loading takes."""

    def largest_first(self) -> list[tuple[str, int]]:
        """Each part in words, with its bytes."""
        names = ("weights", "outputs", "live tensors", "the runtime's slack")
        return sorted(zip(names, dataclasses.astuple(self), strict=True), key=lambda part: -part[1])


@dataclass(frozen=True)
class Report:
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each input at which the figures hold."""
    assumed: Mapping[str, int]
    """The dimensions whose size nobody gave, and no file states."""
    provider: str
    before: Figures
    after: Figures
    comparisons: tuple[Comparison, ...] = ()
    """Empty if outputs were not compared."""
    notes: tuple[str, ...] = ()
    rewritten: bool = False
    """False if the graph is as it was."""
    passes: tuple[PassReport, ...] = ()
    plan: PlanFigures | None = None
    budget_bytes: int | None = None
    budget_met: bool | None = None
    obstacles: tuple[str, ...] = ()
    """The tensors that stand in the way of a lower peak."""
    version: str = field(default=__version__)
    frontier: tuple[FrontierRow, ...] = ()
    """From the highest peak to the lowest."""
    chosen_row: int | None = None
    remaining: tuple[Remaining, ...] = ()
    peak_parts: PeakParts | None = None
    estimated_time_ratio: float | None = None
    also_at: tuple[FurtherSize, ...] = ()
    peaks_are_private: bool = False
    """Whether every peak, and the budget, leave out the pages of mapped files."""
    small: FurtherSize | None = None
    concurrency: int = 1
    """The runs at once that every peak, and the budget, are for."""
    stated: Mapping[str, StatedSize] = field(default_factory=dict)
    """The dimensions whose size came from a config or a weight."""

    @property
    def largest_error(self) -> float | None:
        """As a share of the scale of the values; None if outputs were not compared."""
        return max((comparison.error for comparison in self.comparisons), default=None)

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types; an infinite error is None."""
        plain: dict[str, Any] = _plain(
            {**dataclasses.asdict(self), "largest_error": self.largest_error}
        )
        return plain


def _plain(content: object) -> Any:
    if isinstance(content, Mapping):
        return {key: _plain(value) for key, value in content.items()}
    if isinstance(content, tuple):
        return [_plain(item) for item in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
