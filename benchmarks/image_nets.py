"""Upscalers, a diffusion decoder and a U-Net: the real layouts, narrower, with seeded weights."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv(inputs: int, outputs: int, size: int = 3, gain: float = 1) -> nn.Module:
    """A same-size convolution that multiplies the signal's deviation by about `gain`."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    nn.init.normal_(layer.bias, std=0.02)
    return layer


def group_norm(width: int) -> nn.Module:
    norm = nn.GroupNorm(8, width, eps=1e-6)
    nn.init.normal_(norm.weight, 1.0, 0.1)
    nn.init.normal_(norm.bias, 0.0, 0.1)
    return norm


class Sum(nn.Module):
    def __init__(self, skip: nn.Module, *body: nn.Module, scale: float = 1) -> None:
        super().__init__()
        self.skip, self.body, self.scale = skip, nn.Sequential(*body), scale

    def forward(self, x: Tensor) -> Tensor:
        change = self.body(x)
        return self.skip(x) + (change if self.scale == 1 else self.scale * change)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = group_norm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)[:, None]
        mixed = functional.scaled_dot_product_attention(
            *(f(tokens) for f in (self.q, self.k, self.v))
        )
        return x + self.out(mixed[:, 0]).transpose(1, 2).reshape(x.shape)


class Dense(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.ModuleList(conv(width + i * growth, growth) for i in range(4))
        self.last = conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for layer in self.grow:
            parts.append(functional.leaky_relu(layer(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


class UNet(nn.Module):
    def __init__(
        self,
        channels: int,
        widths: list[int],
        block: Callable[[int, int], nn.Module],
        pool: nn.Module,
        upsample: nn.Module,
    ) -> None:
        super().__init__()
        self.pool, self.upsample = pool, upsample
        self.down = nn.ModuleList(block(a, b) for a, b in pairwise([channels, *widths]))
        self.up = nn.ModuleList(block(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = conv(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([skips.pop(), self.upsample(x)], 1))
        return self.head(x)


def upscaler(width: int = 32, depth: int = 16) -> nn.Module:
    """Real-ESRGAN's compact network, x2."""
    layers = []
    for inputs in [3] + [width] * depth:
        layers += [conv(inputs, width, gain=1.37), nn.PReLU(width)]
        nn.init.uniform_(layers[-1].weight, 0.1, 0.4)
    return Sum(nn.Upsample(scale_factor=2.0), *layers, conv(width, 12), nn.PixelShuffle(2))


def rrdb() -> nn.Module:
    """ESRGAN's generator, x4, with two residual-in-residual dense blocks."""
    blocks = [Sum(nn.Identity(), *(Dense(32, 16) for _ in range(3)), scale=0.2) for _ in range(2)]
    layers = [conv(3, 32), Sum(nn.Identity(), *blocks, conv(32, 32))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2.0), conv(32, 32), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, conv(32, 32), nn.LeakyReLU(0.2), conv(32, 3))


def vae() -> nn.Module:
    """Stable Diffusion's VAE decoder, at an eighth of the width."""

    def residual(a: int, b: int) -> nn.Module:
        body = group_norm(a), nn.SiLU(), conv(a, b), group_norm(b), nn.SiLU(), conv(b, b)
        return Sum(nn.Identity() if a == b else conv(a, b, 1), *body)

    layers = [conv(4, 4, 1), conv(4, 64), residual(64, 64), Attention(64), residual(64, 64)]
    for level, (a, b) in enumerate([(64, 64), (64, 64), (64, 32), (32, 16)]):
        layers += [residual(a, b), residual(b, b), residual(b, b)]
        if level < 3:
            layers += [nn.Upsample(scale_factor=2.0), conv(b, b)]
    return nn.Sequential(*layers, group_norm(16), nn.SiLU(), conv(16, 3))


def unet() -> nn.Module:
    """Four poolings and bilinear upsampling. Height and width are multiples of 16."""

    def block(a: int, b: int) -> nn.Module:
        return nn.Sequential(conv(a, b, gain=1.41), nn.ReLU(), conv(b, b, gain=1.41), nn.ReLU())

    upsample = nn.Upsample(scale_factor=2.0, mode="bilinear")
    return UNet(3, [16, 32, 64, 128, 128], block, nn.MaxPool2d(2), upsample)
