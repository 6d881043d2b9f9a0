"""A temporary folder in which models and feeds are laid out for child processes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.errors import InputError
from onnx_memopt.modelio import save_model
from onnx_memopt.modelio.workspace import workspace
from onnx_memopt.validate.child import execute, run_model
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.job import Measurement, RaceJob, Settings, Trial, fetch, store
from onnx_memopt.validate.numerics import to_raw
from onnx_memopt.validate.race import Race
from onnx_memopt.validate.seeding import seeded


def describe_shapes(shapes: Mapping[str, tuple[int, ...]], most: int = 4) -> str:
    """Input shapes on one line; one shape stands for all if they are the same."""
    if len(set(shapes.values())) <= 1:
        return format_shape(next(iter(shapes.values()))) if shapes else "no tensor inputs"
    named = [f"{name} {format_shape(shape)}" for name, shape in shapes.items()]
    return ", ".join(named[:most]) + (", ..." if len(named) > most else "")


class Bench:
    """Where and how models are run."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self._numbers = itertools.count()

    def stage_model(self, model: ir.Model, external_data: bool | None = None) -> Path:
        """Write `model` as it would be saved, but with seeded random operators."""
        path = self.folder / f"model{next(self._numbers)}.onnx"
        save_model(seeded(model), path, external_data, durable=False)
        return path

    def discard_model(self, path: Path) -> None:
        for file in self.folder.glob(f"{path.name}*"):
            file.unlink()

    def stage_feed(self, feed: Feed, group: str = "target") -> Trial:
        path = self.folder / f"feed{next(self._numbers)}"
        store(path, {name: to_raw(content) for name, content in feed.items()})
        shapes = {name: array.shape for name, array in feed.items() if hasattr(array, "shape")}
        return Trial(path, describe_shapes(shapes), group)

    def measure(
        self, model_file: Path, trial: Trial, settings: Settings | None = None
    ) -> Measurement | None:
        """Peak and warm time in a fresh process, or None if the model does not run."""
        settings = dataclasses.replace(settings or self.settings, times_warm_runs=True)
        runs = run_model(model_file, [trial], settings, self.folder, measure=True, keep="nothing")
        return runs.measurement

    def race(
        self, original_file: Path, other_file: Path, trial: Trial, limit: float
    ) -> Race | None:
        """Time both by turns in one process, for longer while the ratio is close to `limit`.

        None if they do not run together, as when they do not both fit in memory.
        """
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        job = RaceJob((original_file, other_file), self.settings, trial, folder, limit)
        return None if execute(job) else fetch(job.result_file)


def make_settings(provider: str, custom_ops: Iterable[str | os.PathLike[str]]) -> Settings:
    listed = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    # The loader would search the system's folders for a bare name.
    libraries = [Path(library).absolute() for library in listed]
    for library in libraries:
        if not library.is_file():
            raise InputError(f"there is no library of custom operators at {library}")
    return Settings(provider, tuple(map(str, libraries)))


@contextlib.contextmanager
def open_bench(settings: Settings) -> Iterator[Bench]:
    with workspace() as folder:
        yield Bench(folder, settings)
