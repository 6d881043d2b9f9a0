"""The workloads that the figures are stated on: a real model, an input size and a target."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

ZOO = Path(os.environ.get("MEMOPT_ZOO", "~/.cache/memopt-zoo")).expanduser()

Feed = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    model: str  # file stem in ZOO
    feed: Callable[[Shape], Feed]
    shape: Shape  # the size that is measured
    odd_shape: Shape | None  # a second size, which the same optimised file must also get right
    shrink: float  # target: original peak / optimised peak, at least
    time: float = 1.15  # target: optimised run time / original run time, at most
    flags: tuple[str, ...] = ()  # for onnx-memopt, beside --inputs
    larger: Shape | None = None  # a size at which that file's peak may at most double
    tolerance: float = 1e-4  # largest error, as a share of the largest reference value

    @property
    def path(self) -> Path:
        return ZOO / f"{self.model}.onnx"

    def save_feed(self, shape: Shape, file: Path) -> Path:
        """Write the inputs for `shape` as an .npz file, and return its path."""
        np.savez(file, **self.feed(shape))
        return file


def floats(name: str) -> Callable[[Shape], Feed]:
    return lambda shape: {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(vocabulary: int, *, type_ids: bool = False) -> Callable[[Shape], Feed]:
    """Token ids with a padding mask; the first row is full, the others are half to fully used."""

    def feed(shape: Shape) -> Feed:
        rng = np.random.default_rng(0)
        lengths = rng.integers(shape[1] // 2, shape[1], (shape[0], 1)) + 1
        lengths[0] = shape[1]
        made = {
            "input_ids": rng.integers(0, vocabulary, shape),
            "attention_mask": (np.arange(shape[1]) < lengths).astype(np.int64),
        }
        return made | ({"token_type_ids": np.zeros(shape, np.int64)} if type_ids else {})

    return feed


def page(shape: Shape) -> Feed:
    """Lines of dark, word-like marks on white; on plain noise a text detector finds nothing."""
    rng = np.random.default_rng(0)
    batch, channels, height, width = shape
    strokes = rng.random((batch, 1, height // 4, width // 2)) < 0.4
    words = rng.random((batch, 1, height // 32, width // 32)) < 0.7
    in_line = (np.arange(height) % 32 < 16)[:, None]
    ink = strokes.repeat(4, 2).repeat(2, 3) & words.repeat(32, 2).repeat(32, 3) & in_line
    return {"x": np.where(ink, -1, 1).astype(np.float32).repeat(channels, 1)}


def phonemes(shape: Shape) -> Feed:
    """Both noise scales are zero, which makes the voice deterministic."""
    return {
        "input": np.random.default_rng(0).integers(1, 120, shape),
        "input_lengths": np.full(shape[0], shape[1], np.int64),
        "scales": np.array([0.0, 1.0, 0.0], np.float32),
    }


def ragged(shape: Shape) -> Feed:
    """Sentences of very different lengths: about a fifth of the padded batch is real."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(shape[1] / 6), 0.7, shape[0]), 1, shape[1])
    lengths[shape[0] // 2] = shape[1]
    return {"ids": rng.integers(0, 5000, shape), "lengths": lengths.astype(np.int64)}


def file_bytes(shape: Shape) -> Feed:
    return {"bytes": np.random.default_rng(0).integers(0, 256, shape, np.int32)}


MAPPED = ("--external-data",)  # for models whose load alone would pass the target
FUSED = (*MAPPED, "--runtime-ops")
SLOWER = ("--max-slowdown", "1.3")
bert = tokens(30000, type_ids=True)
pixels = floats("pixel_values")
picture = floats("x")

WORKLOADS = {
    "embed-batch": Workload("minilm", bert, (32, 512), (7, 301), shrink=9, larger=(67, 499)),
    "cnn-batch": Workload(
        "resnet50",
        pixels,
        (64, 3, 224, 224),
        (5, 3, 251, 199),
        shrink=10,
        flags=MAPPED,
        larger=(131, 3, 224, 224),
    ),
    "whisper-batch": Workload(
        "whisper_enc", floats("input_features"), (8, 80, 3000), (3, 80, 3000), shrink=24
    ),
    "vit-large-image": Workload(
        "dinov2", pixels, (1, 3, 896, 896), (2, 3, 406, 602), shrink=20, larger=(1, 3, 980, 1204)
    ),
    "embed-int8": Workload("minilm_quant", bert, (32, 512), (7, 301), shrink=8),
    "speech-minute": Workload(
        "wav2vec2",
        floats("input_values"),
        (1, 960_000),
        (2, 81_233),
        shrink=6.5,
        flags=MAPPED,
        larger=(1, 1_500_007),
    ),
    # Its weights are exact in float16, and alone take more than this budget in float32.
    "speech-budget": Workload(
        "wav2vec2",
        floats("input_values"),
        (1, 960_000),
        (2, 81_233),
        shrink=8.5,
        flags=(*MAPPED, "--budget", "360MiB"),
    ),
    "ocr-page": Workload(
        "ppocr_det",
        page,
        (1, 3, 2560, 1920),
        (2, 3, 736, 1248),
        shrink=10,
        time=1.3,
        flags=SLOWER,
        larger=(1, 3, 3232, 2464),
        tolerance=2e-3,  # the runtime's own choice of convolution layout moves it by 4e-4
    ),
    "tts-paragraph": Workload("piper", phonemes, (1, 800), (1, 133), shrink=5.5, larger=(1, 1201)),
    "rnn-packed": Workload("packed_lstm", ragged, (256, 200), (37, 53), shrink=10, time=0.35),
    "rnn-loop": Workload("masked_loop", ragged, (512, 400), (37, 53), shrink=10, time=0.35),
    "lm-prefill": Workload(
        "distilgpt2", tokens(50000), (1, 1024), (3, 203), shrink=1.9, flags=MAPPED
    ),
    "saliency": Workload(
        "saliency",
        floats("embeddings"),
        (1, 1024, 384),
        None,
        shrink=4,
        time=1.5,
        flags=("--budget", "560MiB", "--max-slowdown", "1.5"),
    ),
    "ocr-lines": Workload(
        "ppocr_rec", picture, (48, 3, 48, 960), (5, 3, 48, 328), shrink=2.5, tolerance=1e-3
    ),
    "file-types": Workload("magika", file_bytes, (512, 2048), (13, 2048), shrink=60),
    "upscaler": Workload("upscaler", picture, (1, 3, 1080, 1440), (1, 3, 331, 413), shrink=7),
    "rrdb": Workload("rrdb", picture, (1, 3, 400, 400), (1, 3, 211, 277), 10, 1.3, SLOWER),
    "vae": Workload("vae", picture, (1, 4, 96, 96), (1, 4, 67, 85), 6, 1.3, SLOWER),
    "unet": Workload("unet", picture, (1, 3, 1536, 1536), (1, 3, 752, 976), 10, 1.3, SLOWER),
}
# These aim at 1.25 times (weights + outputs), plus 32 MiB.
WORKLOADS |= {
    "embed-mapped": replace(WORKLOADS["embed-batch"], shrink=11.7, time=1.0, flags=MAPPED),
    "vit-fused": replace(WORKLOADS["vit-large-image"], shrink=28, time=0.8, flags=FUSED),
    "whisper-fused": replace(WORKLOADS["whisper-batch"], shrink=28, time=0.85, flags=FUSED),
}
