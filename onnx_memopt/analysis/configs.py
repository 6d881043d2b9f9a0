"""The sizes that the configs beside a model state: a tokenizer's, a preprocessor's, and so on."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_memopt.analysis.interface import Axis, Role, find_token_axes
from onnx_memopt.analysis.sizes import most_tokens
from onnx_memopt.errors import first_line

_TOKEN_LIMITS = (
    ("sentence_bert_config.json", "max_seq_length"),
    ("genai_config.json", "search.max_length"),
    ("genai_config.json", "model.context_length"),
    ("tokenizer_config.json", "model_max_length"),
)
"""The first that is there counts, as each overrules the later ones where the model is used."""
_MODEL, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_LONGEST_AXIS, _LONGEST_SIDE = 2**24, 2**14
"""A larger number is no size. A tokenizer writes 1e30 for "no limit"."""


@dataclass(frozen=True)
class StatedSize:
    """A size that a config or a weight states."""

    size: int
    source: str
    """Such as a key and its file, as seen from the model's folder."""


class Configs:
    """The configs in a model's folder or one above. A broken one only adds to `notes`."""

    def __init__(self, model: ir.Model, path: Path) -> None:
        self._model, self._token_axes = model, find_token_axes(model)
        self.notes: list[str] = []
        # No link is followed: in the hub's cache, the configs lie beside the link.
        folder = Path(os.path.abspath(path)).parent  # noqa: PTH100
        places = {"": folder, "../": folder.parent}
        if os.path.exists(folder.parent / "model_index.json"):  # noqa: PTH110 (never raises)
            # In a diffusion pipeline, text_encoder_2/ reads what tokenizer_2/ makes.
            tokenizer = "tokenizer" + "".join(re.findall(r"_[0-9]+$", folder.name))
            places[f"../{tokenizer}/"] = folder.parent / tokenizer
        self._files: dict[str, tuple[Any, str]] = {}
        for file in (_MODEL, _PREPROCESSOR, *dict(_TOKEN_LIMITS)):
            for prefix, place in places.items():
                if file not in self._files and os.path.lexists(place / file):
                    self._files[file] = self._read(place / file, prefix + file), prefix + file

    def size_of(self, axis: Axis) -> StatedSize | None:
        if axis.role in (Role.BATCH, Role.PAST, Role.TOTAL):
            return None
        if axis in self._token_axes:
            return self._tokens()
        if axis.role is Role.PIXELS:
            return self._namesake(axis) or self._side(axis)
        if axis.role is Role.CHANNELS:
            key = "latent_channels" if "latent" in axis.input_name else "in_channels"
            return self._size(_MODEL, key) or self._namesake(axis)
        if axis.role is Role.SAMPLES:
            return self._size(_PREPROCESSOR, "n_samples")
        if size := self._namesake(axis):
            return size
        if "features" in axis.input_name or axis.input_name == "mel":
            return self._size(_PREPROCESSOR, "nb_max_frames")
        if not axis.is_context:
            return None
        # What an encoder has read is as long as the text, unless it was no text.
        if _PREPROCESSOR not in self._files:
            return self._tokens()
        return self._size(_MODEL, "max_source_positions")

    def _namesake(self, axis: Axis) -> StatedSize | None:
        """Exporters name some axes after a key, such as `num_frames`."""
        if axis.dim_name not in ("num_frames", "num_channels", "feature_size"):
            return None
        return self._size(_PREPROCESSOR, axis.label) or self._size(_MODEL, axis.label)

    def _tokens(self) -> StatedSize | None:
        limits = (self._size(file, key, most=None) for file, key in _TOKEN_LIMITS)
        if (stated := next(filter(None, limits), None)) is None:
            return None
        if stated.size <= (most := most_tokens(self._model)):
            return stated
        return StatedSize(most, f"{stated.source}, cut from {stated.size:,}")

    def _side(self, axis: Axis) -> StatedSize | None:
        value = next(each for each in self._model.graph.inputs if each.name == axis.input_name)
        dims = list(value.shape or ())
        is_width = axis.index == len(dims) - (2 if dims[-1:] in ([1], [3]) else 1)
        if side := self._side_in(_MODEL, "sample_size", is_width):
            levels = self._get(_MODEL, "block_out_channels")[0]
            # An autoencoder states the picture's size, which each further level halves.
            if "latent" in axis.input_name and self._size(_MODEL, "latent_channels"):
                if not isinstance(levels, list):
                    return None
                return replace(side, size=max(1, side.size >> len(levels[1:])))
            return side
        for step, key in (("do_center_crop", "crop_size"), ("do_resize", "size")):
            is_on = self._get(_PREPROCESSOR, step)[0] not in (False, "false")
            if is_on and (side := self._side_in(_PREPROCESSOR, key, is_width)):
                return side
        return None

    def _side_in(self, file: str, key: str, is_width: bool) -> StatedSize | None:
        """One side of a picture's size, which is a number, a pair, or sides by their names."""
        stated = self._get(file, key)[0]
        keys = [key]
        if isinstance(stated, dict):
            edges = ("shortest_edge", "longest_edge")[:: -1 if is_width else 1]
            side = "width" if is_width else "height"
            keys = [f"{key}.{name}" for name in (side, f"max_{side}", *edges)]
        elif isinstance(stated, list) and len(stated) == 2:
            keys = [f"{key}.{int(is_width)}"]
        found = next((each for each in keys if self._get(file, each)[0] is not None), key)
        return self._size(file, found, most=_LONGEST_SIDE)

    def _size(self, file: str, key: str, most: int | None = _LONGEST_AXIS) -> StatedSize | None:
        """Without a `most`, the key is a limit, and a huge number means that there is none."""
        value, name = self._get(file, key)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is None or (most is None and is_number and value > _LONGEST_AXIS):
            return None
        if is_number and 1 <= value <= (most or value) and value == int(value):
            return StatedSize(int(value), f"{key} in {name}")
        self.notes.append(f"{key} in {name} is ignored: {first_line(repr(value), 40)} is no size")
        return None

    def _get(self, file: str, key: str) -> tuple[Any, str]:
        """The value under a dotted key in the nearest file of that name, and the file's path."""
        value, name = self._files.get(file, (None, file))
        for part in key.split("."):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(part) if isinstance(value, dict) else None
        return value, name

    def _read(self, path: Path, name: str) -> dict[str, Any] | None:
        try:
            if not path.is_file():
                raise ValueError("it is no ordinary file")
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
            raise ValueError("it holds no JSON object")
        except (OSError, ValueError, RecursionError) as error:
            self.notes.append(f"no size was read from {name}: {first_line(error, 120)}")
            return None
