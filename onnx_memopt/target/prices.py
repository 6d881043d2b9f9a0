"""What a kernel call costs on each device. `python -m benchmarks.fit_prices` fits the CPU's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.control import trip_count
from onnx_memopt.target.work import Work, copying, kernel_work
from onnx_memopt.units import MIB

Floats = npt.NDArray[np.float64]


class Rate(NamedTuple):
    """Picoseconds for each unit of a kind of work."""

    call: float
    flop: float
    byte: float
    matrix_byte: float
    is_cached: bool = True
    """Not so a copy, which stands between kernels on other cores and reads what they wrote."""


@dataclass(frozen=True)
class Prices:
    rates: Mapping[str, Rate]
    uncached_byte: float
    """Picoseconds more for a byte that is not in the cache."""
    cache_bytes: float
    """A call that moves this much finds half of it in the cache."""
    seconds_per_trip: float
    bytes_per_subgraph: int
    """What each body or branch that runs holds, whatever it computes: a GPU's library handles."""
    running_bytes: int
    """What the first run adds: code and thread stacks, or the main graph's two sets of handles."""

    def picoseconds(self, rate: Rate, flops: Any, traffic: Any, matrix: Any) -> Any:
        """For numbers or arrays. Arithmetic hides most of a shorter wait for memory."""
        moved = traffic + matrix
        missed_share = (moved + 1) / (moved + 1 + rate.is_cached * self.cache_bytes)
        waiting = moved * missed_share * self.uncached_byte
        busy = flops * rate.flop + traffic * rate.byte
        return rate.call + matrix * rate.matrix_byte + (busy * busy + waiting * waiting) ** 0.5

    def seconds(self, works: Iterable[Work]) -> float:
        return PICOSECOND * sum(self.picoseconds(self.rates[w.kind], *w[1:]) for w in works)

    def seconds_of_shares(self, works: Sequence[tuple[Work, bool]], shares: Floats) -> Floats:
        """For each share of the work. The flag says whether the matrices shrink with it."""
        rate = Rate(*np.array([self.rates[work.kind] for work, _ in works]).T)
        flops, traffic, matrix, is_cut = np.array([(*work[1:], cut) for work, cut in works]).T
        share = shares[:, None]
        matrix = matrix * np.where(is_cut, share, 1)
        each = self.picoseconds(rate, share * flops, share * traffic, matrix)
        return np.asarray(PICOSECOND * each.sum(axis=1))

    def copy_seconds(self, nbytes: float) -> float:
        return self.seconds([copying(nbytes)])

    @property
    def seconds_per_node(self) -> float:
        return self.seconds([Work("arithmetic", 0, 0)])


PICOSECOND = 1e-12

_CPU_RATES = {
    "arithmetic": Rate(460000, 72, 0.51, 20),
    "blocked convolution": Rate(1.4e6, 2.7, 1.4, 1.5),
    "blocked depthwise": Rate(540000, 2.8, 7, 63),
    "blocked pool": Rate(180000, 7, 4.3, 20),
    "blocked resize": Rate(64000, 11, 36, 20),
    "convolution": Rate(110000, 2.5, 67, 12),
    "copy": Rate(620000, 10, 8.4, 20, is_cached=False),
    "depthwise": Rate(6.9e6, 45, 13, 37),
    "integer product": Rate(1.1e6, 0.52, 59, 50),
    "normalisation": Rate(820000, 11, 37, 20),
    "packed product": Rate(470000, 2.9, 6.8, 9.1),
    "pool": Rate(2.8e6, 11, 150, 20),
    "product": Rate(620000, 2.9, 0.55, 36),
    "reduction": Rate(810000, 10, 8.5, 20),
    "reordering": Rate(1.7e6, 10, 5.8, 20),
    "resize": Rate(40000, 10, 110, 20),
    "scattering": Rate(5.4e6, 350, 10, 20),
    "selection": Rate(590000, 4.8, 84, 20),
    "shuffle": Rate(280000, 10, 410, 20),
    "softmax": Rate(420000, 10, 14, 20),
    "transcendental": Rate(330000, 10, 23, 20),
    "transposition": Rate(1.7e6, 10, 25, 20),
    "unrolling": Rate(110000, 13, 10, 20),
    "view": Rate(170000, 10, 10, 20),
}

# From an H100's data sheet, not fitted. A view launches no kernel.
_CUDA_RATES = dict.fromkeys(_CPU_RATES, Rate(3e6, 0.005, 0.3, 0.3)) | {"view": Rate(5e5, 0, 0, 0)}

PRICES = {
    "cpu": Prices(_CPU_RATES, 32, 8 * MIB, 5e-6, 0, 3 * MIB),
    "cuda": Prices(_CUDA_RATES, 0, 1, 60e-6, 100 * MIB, 200 * MIB),
}


def node_seconds(node: ir.Node, shapes: Shapes, device: str = "cpu") -> float:
    """One run of a node with its bodies, as if it were fused with no other."""
    if node.outputs and node.outputs[0] in shapes.fixed:
        return 0.0
    prices, taken = PRICES[device], shapes.taken(node)
    if bodies := list(subgraphs(node) if taken is None else [taken]):
        once = max(graph_seconds(body, shapes, device) for body in bodies)
        return trip_count(node, shapes) * (prices.seconds_per_trip + once)
    return prices.seconds(kernel_work(node, shapes, is_packed=True))


def graph_seconds(graph: ir.Graph, shapes: Shapes, device: str = "cpu") -> float:
    return sum(node_seconds(node, shapes, device) for node in graph)
