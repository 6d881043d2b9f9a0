"""The passes of the pipeline, in their order. Importing this imports none of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal


@dataclass(frozen=True)
class Entry:
    name: str
    class_name: str
    kind: Literal["rewrite", "search", "annotate"]
    """Passes of the kind `search` make offers, among which one search chooses."""
    summary: str
    option: Literal["runtime_ops", "map_weights"] | None = None
    """The field of the goal without which it does not run."""
    follows_data: bool = False
    """What it saves depends on the data, so it is not priced, and reads the limit itself."""

    @property
    def flag(self) -> str | None:
        return self.option and f"--{self.option.replace('_', '-')}"

    def runs_for(self, goal: Goal) -> bool:
        return self.option is None or getattr(goal, self.option)


PASSES = (
    Entry("weights", "WeightsPass", "search", "hold each weight once, also while loading"),
    Entry(
        "shrink-memory",
        "ShrinkMemoryPass",
        "rewrite",
        "drop finished rows from a recurrence",
        follows_data=True,
    ),
    Entry(
        "flash-attention",
        "FlashAttentionPass",
        "rewrite",
        "with --runtime-ops: attention that holds no scores",
        "runtime_ops",
    ),
    Entry(
        "map-weights",
        "MapWeightsPass",
        "search",
        "with --map-weights: leave weights in their file",
        "map_weights",
    ),
    Entry("tile", "TilePass", "search", "compute large tensors a piece at a time"),
    Entry("rematerialize", "RematerializePass", "search", "compute idle tensors again later"),
    Entry("release-buffers", "ReleaseBuffersPass", "search", "keep no dead buffer across the peak"),
    Entry("schedule", "SchedulePass", "search", "make the runtime follow the leanest order"),
    Entry("stored-filters", "StoredFiltersPass", "search", "keep loading from copying filters"),
    Entry("half-weights", "HalfWeightsPass", "search", "store weights in 16 bits where exact"),
    Entry("no-pattern", "NoPatternPass", "search", "keep the second run from doubling the peak"),
    Entry("inplace-inferer", "InplaceInfererPass", "annotate", "plan outputs over dead inputs"),
    Entry("buffer-share", "BufferSharePass", "annotate", "plan every buffer into one arena"),
)


def select_passes(
    passes: str | Iterable[str] | None, skip: str | Iterable[str], goal: Goal
) -> list[Entry]:
    """The chosen passes in the pipeline's order. A string may list several, with commas."""
    wanted = {entry.name for entry in PASSES} if passes is None else _names(passes)
    wanted -= _names(skip)
    chosen = [entry for entry in PASSES if entry.name in wanted]
    if passes is not None and (barred := [e for e in chosen if not e.runs_for(goal)]):
        raise InputError(f"the pass {barred[0].name!r} needs {barred[0].flag}")
    return [entry for entry in chosen if entry.runs_for(goal)]


def _names(listed: str | Iterable[str]) -> set[str]:
    text = listed if isinstance(listed, str) else ",".join(listed)
    names = set(text.lower().replace("_", "-").replace(",", " ").split())
    known = [entry.name for entry in PASSES]
    if unknown := sorted(names.difference(known)):
        raise InputError(f"there is no pass {unknown[0]!r}; the passes are: {', '.join(known)}")
    return names
