"""A temporary folder in which models and feeds are laid out for child processes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.sizes import format_shape
from onnx_memopt.errors import InputError
from onnx_memopt.modelio import save_model
from onnx_memopt.modelio.workspace import workspace
from onnx_memopt.validate.child import Child
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.job import Measurement, Settings, Trial, store
from onnx_memopt.validate.numerics import to_raw
from onnx_memopt.validate.variants import seeded


def describe_shapes(shapes: Mapping[str, tuple[int, ...]], most: int = 4) -> str:
    """Input shapes on one line; one shape stands for all if they are the same."""
    if len(set(shapes.values())) <= 1:
        return format_shape(next(iter(shapes.values()))) if shapes else "no tensor inputs"
    named = [f"{name} {format_shape(shape)}" for name, shape in shapes.items()]
    return ", ".join(named[:most]) + (", ..." if len(named) > most else "")


class Bench:
    """Stages models and feeds in a folder, and starts the children that run them."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self._numbers = itertools.count()
        self._children: list[Child] = []

    def new_file(self, stem: str) -> Path:
        return self.folder / f"{stem}{next(self._numbers)}"

    def child(
        self, model_file: Path, settings: Settings | None = None, *, is_random: bool = False
    ) -> Child:
        """A child that ends with this bench at the latest."""
        self._children.append(Child(model_file, settings or self.settings, is_random=is_random))
        return self._children[-1]

    def close(self) -> None:
        for child in self._children:
            child.close()

    def stage_model(self, model: ir.Model, external_data: bool | None = None) -> Path:
        """Write `model` as it would be saved, but with seeded random operators."""
        path = self.new_file("model").with_suffix(".onnx")
        save_model(seeded(model), path, external_data, durable=False)
        return path

    def discard_model(self, path: Path) -> None:
        for file in self.folder.glob(f"{path.name}*"):
            file.unlink()

    def stage_feed(self, feed: Feed, group: str = "target") -> Trial:
        path = self.new_file("feed")
        store(path, {name: to_raw(content) for name, content in feed.items()})
        shapes = {name: array.shape for name, array in feed.items() if hasattr(array, "shape")}
        return Trial(path, describe_shapes(shapes), group)

    def measure(
        self, model_file: Path, trial: Trial, settings: Settings | None = None
    ) -> Measurement | None:
        """Peak and warm time in a fresh process, or None if the model does not run."""
        settings = dataclasses.replace(settings or self.settings, times_warm_runs=True)
        with contextlib.closing(self.child(model_file, settings)) as child:
            child.run(trial, measure=True)
        return child.measurement


def make_settings(
    provider: str, custom_ops: Iterable[str | os.PathLike[str]], concurrency: int = 1
) -> Settings:
    listed = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    # The loader would search the system's folders for a bare name.
    libraries = [Path(library).absolute() for library in listed]
    for library in libraries:
        if not library.is_file():
            raise InputError(f"there is no library of custom operators at {library}")
    return Settings(provider, tuple(map(str, libraries)), concurrency=concurrency)


@contextlib.contextmanager
def open_bench(settings: Settings) -> Iterator[Bench]:
    with workspace() as folder, contextlib.closing(Bench(folder, settings)) as bench:
        yield bench
