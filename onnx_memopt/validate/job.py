"""The records that pass between this process and a child that runs a model.

They are pickled into a private temporary folder; no file of the user's is ever unpickled.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

LOAD = -1
"""The index under which a failure to load the model is reported."""
PID_FILE = "pid"
"""Where a child names its own process: on Windows the one that was started is only a launcher."""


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
    """Whether a measurement goes on after the two runs that the peak needs."""
    counts_mapped_apart: bool = False
    """Whether peaks are of private memory alone."""


@dataclass(frozen=True)
class RawTensor:
    """A tensor of a type that NumPy lacks, such as bfloat16 or int4."""

    element_type: int
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Trial:
    """One feed. Of the trials of one group, only the first that succeeds is wanted."""

    feed_file: Path
    sizes: str
    group: str = "target"


@dataclass(frozen=True)
class Measurement:
    """Peak memory over loading and all runs, and the best time of a run.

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
class Failure:
    kind: Literal["error", "memory", "crash", "setup"]
    message: str


@dataclass(frozen=True)
class Job:
    model_file: Path
    settings: Settings
    trials: Mapping[int, Trial]
    folder: Path
    measure: bool
    """Whether to measure the first trial."""
    keep: Literal["values", "shapes", "nothing"]
    reload: bool
    """Whether each trial gets a new session, so that seeded operators start afresh."""

    def outputs_file(self, index: int) -> Path:
        return self.folder / f"outputs{index}"

    def verdict_file(self, index: int) -> Path:
        """Holds a Failure, a Measurement or None once the trial has ended."""
        return self.folder / f"verdict{index}"


@dataclass(frozen=True)
class RaceJob:
    model_files: tuple[Path, Path]
    settings: Settings
    trial: Trial
    folder: Path
    limit: float

    @property
    def result_file(self) -> Path:
        return self.folder / "race"


def store(path: Path, content: object) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        pickle.dump(content, file, protocol=5)  # The first to write arrays without a copy.
    partial.replace(path)


def fetch(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
