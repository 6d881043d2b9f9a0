"""Shares one set of options among a folder's models, which have different inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_memopt.analysis.interface import dynamic_axes, required_inputs
from onnx_memopt.analysis.sizes import listed
from onnx_memopt.analysis.wanted import matching_outputs, read_wanted, sliced_name
from onnx_memopt.errors import InputError
from onnx_memopt.modelio import load_model
from onnx_memopt.pipeline.baseline import Original
from onnx_memopt.validate.feed_files import read_feed

Options = dict[str, Any]

_LISTS = ("also_at", "slice_outputs", "drop_outputs", "custom_ops", "passes", "skip")
_NAMING = ("shapes", "dims", "inputs", "also_at", "slice_outputs", "drop_outputs")


def as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike | Mapping) else [*(given or ())]


def share_options(root: Path, models: list[Path], options: Options) -> dict[Path, Options]:
    """Each model's options, without the names that it lacks.

    An option that suits none is refused, or a slip would put originals in place of results.
    """
    options = {k: as_list(v) if k in _LISTS and v is not None else v for k, v in options.items()}
    shared = dict.fromkeys(models, options)
    suited: set[str] = set()
    refusals: dict[str, str] = {}
    for path in models if any(map(options.get, _NAMING)) else ():
        try:
            model = load_model(root / path)
        except InputError:  # It fails again in its turn, and is reported then.
            continue
        own, taken = _own_options(model, options, refusals)
        shared[path] = options | own
        try:
            _check(model, root / path, own)
            suited |= taken
        except InputError as error:
            refusals |= dict.fromkeys(taken, f"{path}: {error}")
    for what in sorted(refusals.keys() - suited):
        raise InputError(f"{what} suits no model in {root}; {refusals[what]}")
    return shared


def _own_options(
    model: ir.Model, options: Options, refusals: dict[str, str]
) -> tuple[Options, set[str]]:
    """The options with only this model's names, and what they hold. The rest joins `refusals`."""
    names = [value.name or "" for value in required_inputs(model)]
    names = [*dict.fromkeys([*(axis.label for axis in dynamic_axes(model)), *names])]
    known = {*names, *(value.name for value in model.graph.inputs)}
    known |= {""} if len(required_inputs(model)) == 1 else set()
    output_names = [value.name or "" for value in model.graph.outputs]
    taken: set[str] = set()

    def takes(what: str, has: bool, others: list[str]) -> bool:
        if has:
            taken.add(what)
        else:
            refusals.setdefault(what, f"the first has {listed([*map(repr, others)])}")
        return has

    def sizes(given: Mapping[str, Any] | None) -> Options:
        return {
            name: size
            for name, size in (given or {}).items()
            if takes(f"the size of {name!r}" if name else "the shape", name in known, names)
        }

    def outputs(key: str, name_of: Callable[[str], str]) -> list[str]:
        return [
            text
            for text in options.get(key) or ()
            if takes(f"output {text!r}", any(matching_outputs(model, name_of(text))), output_names)
        ]

    inputs = options.get("inputs") or None
    try:
        if inputs:
            read_feed(model, inputs)
            taken.add("the feed")
    except InputError as error:
        inputs = None
        refusals.setdefault("the feed", str(error))
    own = {
        "shapes": sizes(options.get("shapes")),
        "dims": sizes(options.get("dims")),
        "inputs": inputs,
        "also_at": [*filter(None, map(sizes, options.get("also_at") or ()))],
        "slice_outputs": outputs("slice_outputs", sliced_name),
        "drop_outputs": outputs("drop_outputs", str),
    }
    return own, taken


def _check(model: ir.Model, path: Path, own: Options) -> None:
    feed = read_feed(model, own["inputs"]) if own["inputs"] else {}
    original = Original(model, path, own["shapes"], own["dims"], feed, also_at=own["also_at"])
    original.further_sizes()
    read_wanted(model, original.sizes, own["slice_outputs"], own["drop_outputs"])
