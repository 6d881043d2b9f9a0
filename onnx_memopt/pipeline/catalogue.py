"""The passes of the pipeline, in their order. Importing this imports none of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from onnx_memopt.errors import InputError


@dataclass(frozen=True)
class Entry:
    name: str
    class_name: str
    kind: Literal["rewrite", "search", "annotate"]
    """Passes of the kind `search` trade time for memory, and run as one."""
    summary: str


PASSES = (
    Entry("weights", "WeightsPass", "rewrite", "hold each weight once, also while loading"),
    Entry("shrink-memory", "ShrinkMemoryPass", "rewrite", "drop finished rows from a recurrence"),
    Entry("tile", "TilePass", "search", "compute large tensors a piece at a time"),
    Entry("rematerialize", "RematerializePass", "search", "compute idle tensors again later"),
    Entry("schedule", "SchedulePass", "rewrite", "make the runtime follow the leanest order"),
    Entry("no-pattern", "NoPatternPass", "rewrite", "keep the second run from doubling the peak"),
    Entry("inplace-inferer", "InplaceInfererPass", "annotate", "plan outputs over dead inputs"),
    Entry("buffer-share", "BufferSharePass", "annotate", "plan every buffer into one arena"),
)


def select_passes(passes: str | Iterable[str] | None, skip: str | Iterable[str]) -> list[Entry]:
    """The chosen passes in the pipeline's order. A string may list several, with commas."""
    wanted = {entry.name for entry in PASSES} if passes is None else _names(passes)
    wanted -= _names(skip)
    return [entry for entry in PASSES if entry.name in wanted]


def _names(listed: str | Iterable[str]) -> set[str]:
    text = listed if isinstance(listed, str) else ",".join(listed)
    names = set(text.lower().replace("_", "-").replace(",", " ").split())
    known = [entry.name for entry in PASSES]
    if unknown := sorted(names.difference(known)):
        raise InputError(f"there is no pass {unknown[0]!r}; the passes are: {', '.join(known)}")
    return names
