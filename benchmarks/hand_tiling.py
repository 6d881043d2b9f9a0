"""Tiling a picture as users do by hand: square tiles with an overlap, which is cropped away."""

from __future__ import annotations

import itertools

import numpy as np
import onnxruntime as ort


def run_in_tiles(
    session: ort.InferenceSession, feed: dict[str, np.ndarray], tile_px: int, overlap_px: int
) -> list[np.ndarray]:
    """For a model of one picture in and one out, whose sides are a multiple of the input's."""
    ((name, picture),) = feed.items()
    height, width = picture.shape[2:]
    whole = None
    for top, left in itertools.product(range(0, height, tile_px), range(0, width, tile_px)):
        above, before = min(top, overlap_px), min(left, overlap_px)
        reach = tile_px + overlap_px
        tile = picture[:, :, top - above : top + reach, left - before : left + reach]
        (result,) = session.run(None, {name: np.ascontiguousarray(tile)})
        scale = result.shape[2] // tile.shape[2]
        if whole is None:
            whole = np.empty((*result.shape[:2], height * scale, width * scale), result.dtype)
        side = tile_px * scale
        core = result[:, :, above * scale :, before * scale :][:, :, :side, :side]
        whole[:, :, top * scale :, left * scale :][:, :, :side, :side] = core
    return [] if whole is None else [whole]
