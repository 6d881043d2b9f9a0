"""Models from other libraries than transformers: their own code, narrowed, with seeded weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import Feed, Shape


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def photos(shape: Shape) -> Feed:
    return {"images": np.random.default_rng(0).random(shape, np.float32)}


def latents(shape: Shape) -> Feed:
    steps = np.full(shape[0], 500, np.float32)
    return {"sample": _noise(*shape), "timestep": steps, "text": _noise(shape[0], 77, 128)}


def edges(shape: Shape) -> Feed:
    """A random graph of so many nodes and edges."""
    nodes, count = shape
    pairs = np.random.default_rng(0).integers(0, nodes, (2, count))
    return {"x": _noise(nodes, 64), "edges": pairs}


def _export(
    path: Path,
    model: Any,
    call: Callable[..., Any],
    example: Feed,
    axes: Mapping[str, dict[int, str]] | None = None,
) -> None:
    import torch

    class Call(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *args: torch.Tensor) -> Any:
            return call(self.model, *args)

    with torch.no_grad():
        torch.onnx.export(
            Call().eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(path),
            input_names=[*example],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def diffusion_unet(path: Path) -> None:
    """SDXL's layout at a fifth of its width."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    model = UNet2DConditionModel(
        cross_attention_dim=128,
        block_out_channels=(64, 128, 256),
        layers_per_block=1,
        attention_head_dim=(1, 2, 4),
        use_linear_projection=True,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    )
    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": {0: "batch"},
        "text": {0: "batch", 1: "tokens"},
    }
    _export(path, model, lambda m, *a: m(*a, return_dict=False)[0], latents((2, 4, 16, 16)), axes)


def yolo(path: Path) -> None:
    """YOLO11n with its decode head, fused and of fixed shape, as its exporter prepares it."""
    import torch
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel("yolo11n.yaml", verbose=False).eval()
    # Without real batch statistics the signal dies out, and any output would pass.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(norm.weight, 0.5)  # which does not magnify rounding
            torch.nn.init.constant_(norm.bias, 0.7)
            norm.train().momentum = 1.0
    example = photos((1, 3, 2048, 2048))
    with torch.no_grad():
        model(torch.from_numpy(photos((2, 3, 640, 640))["images"]))
        model = model.eval().fuse(verbose=False)
        head = model.model[-1]
        head.export, head.format, head.dynamic = True, "onnx", False
        model(torch.from_numpy(example["images"]))  # fixes its anchors
    _export(path, model, lambda m, x: m(x), example)


def graph_attention(path: Path) -> None:
    """Three layers of attention over the edges of a graph."""
    import torch
    from torch_geometric.nn.models import GAT

    torch.manual_seed(0)
    model = GAT(64, 128, 3, 16, heads=4, add_self_loops=False)
    _export(path, model, lambda m, *a: m(*a), edges((50, 301)), {"x": {0: "n"}, "edges": {1: "e"}})


MODELS = {"diffusion_unet": diffusion_unet, "yolo": yolo, "graph_attention": graph_attention}
