"""The records that pass between this process and a child that runs a model.

They are pickled into a pipe or a private temporary folder; no file of the user's is ever unpickled.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

REPLY_MARK = "onnx-memopt says "
"""Sets a child's messages apart from whatever its libraries print."""


@dataclass(frozen=True)
class Settings:
    """How the runtime is set up. The defaults are the runtime's own."""

    provider: str = "cpu"
    custom_ops: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Attributes of `SessionOptions`."""
    config: Mapping[str, str] = field(default_factory=dict)
    """Entries for `add_session_config_entry`."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    times_warm_runs: bool = False
    """Whether a measurement ends with a warm run for its time, because no race will follow."""
    counts_mapped_apart: bool = False
    """Whether peaks are of private memory alone."""
    concurrency: int = 1
    """How many runs at once a peak is measured with. Times are those of one alone."""
    in_pieces: bool = False
    """Whether to run kernel by kernel, with the tensors in a file. That is for outputs alone."""


@dataclass(frozen=True)
class RawTensor:
    """A tensor of a type that NumPy lacks, such as bfloat16 or int4."""

    element_type: int
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Trial:
    """One feed on disk. Its group says which faults it is there to find."""

    feed_file: Path
    sizes: str
    group: str = "target"


@dataclass(frozen=True)
class Measurement:
    """Peak memory over loading and two runs, and the best time of a run.

    That time is of a warm run only with `Settings.times_warm_runs`; a race compares two models.
    """

    peak_bytes: int
    seconds: float
    load_peak_bytes: int
    is_own_peak: bool = True
    """False if the device could only tell the memory of all its processes together."""
    mapped_bytes: int | None = None
    """The resident pages of mapped files, if the peaks leave those out."""


@dataclass(frozen=True)
class Timing:
    """The time of one run."""

    seconds: float
    waited_share: float = 0.0
    """How long its threads together waited for a core, as a share of that; 0 if unknown."""
    repeats: int = 1
    """A short run is the best of this many."""

    @property
    def unhindered_seconds(self) -> float:
        """The least that it can take on an idle machine."""
        return self.seconds * max(0, 1 - self.waited_share)

    @property
    def spent_seconds(self) -> float:
        return self.seconds * self.repeats


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "memory", "crash", "timeout", "setup"]
    message: str
    at_load: bool = False


@dataclass(frozen=True)
class Request:
    """Asks a child for one run."""

    model_file: Path
    settings: Settings
    trial: Trial
    outputs_file: Path | None = None
    only_shapes: bool = False
    measure: bool = False
    """Whether to run twice, for the peak."""
    is_apart: bool = False
    """Whether to run in a new session, and leave the loaded one as it is."""
    repeats: bool = False
    """Whether to repeat a run that is too short to be timed alone."""


@dataclass(frozen=True)
class Reply:
    timings: list[Timing]
    measurement: Measurement | None = None


def store(path: Path, content: object) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        pickle.dump(content, file, protocol=5)  # The first to write arrays without a copy.
    partial.replace(path)


def fetch(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
