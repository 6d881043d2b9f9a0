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


@dataclass(frozen=True)
class Prices:
    rates: Mapping[str, Rate]
    uncached_byte: float
    """Picoseconds more for a byte that is not in the cache."""
    cache_bytes: float
    """A call that moves this much finds half of it in the cache."""
    seconds_per_trip: float
    bytes_per_subgraph: int
    """What each body or branch holds, whatever it computes."""

    def picoseconds(self, rate: Rate, flops: Any, traffic: Any, matrix: Any) -> Any:
        """For numbers or arrays. Arithmetic hides most of a shorter wait for memory."""
        moved = traffic + matrix
        waiting = moved * moved / (moved + self.cache_bytes) * self.uncached_byte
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
    "arithmetic": Rate(150000, 100, 0.55, 20),
    "blocked convolution": Rate(1.6e6, 3.1, 0.73, 1.7),
    "blocked depthwise": Rate(1.6e6, 4.3, 6.4, 27),
    "blocked pool": Rate(1.9e6, 1.2, 8.9, 20),
    "blocked resize": Rate(200000, 11, 26, 20),
    "convolution": Rate(2e6, 3, 77, 19),
    "copy": Rate(570000, 10, 9.7, 20),
    "depthwise": Rate(2.2e6, 60, 12, 1900),
    "integer product": Rate(2.4e6, 0.53, 81, 8.9),
    "normalisation": Rate(1.5e6, 10, 43, 20),
    "packed product": Rate(1.1e6, 3.3, 3.4, 1.3),
    "pool": Rate(1.9e6, 11, 170, 20),
    "product": Rate(1.3e6, 3.7, 0.59, 22),
    "reduction": Rate(580000, 10, 7.2, 20),
    "reordering": Rate(1.3e6, 10, 7.1, 20),
    "resize": Rate(1.5e6, 10, 120, 20),
    "scattering": Rate(2.7e6, 340, 10, 20),
    "selection": Rate(390000, 1900, 3.8, 20),
    "shuffle": Rate(1.6e6, 10, 440, 20),
    "softmax": Rate(120000, 10, 19, 20),
    "transcendental": Rate(130000, 10, 31, 20),
    "transposition": Rate(180000, 10, 22, 20),
    "unrolling": Rate(520000, 11, 10, 20),
    "view": Rate(860000, 10, 10, 20),
}

# From an H100's data sheet, not fitted.
_CUDA_RATES = dict.fromkeys(_CPU_RATES, Rate(5e6, 0.01, 0.5, 0.5))

PRICES = {
    "cpu": Prices(_CPU_RATES, 30, 8 * MIB, 5e-6, 0),
    "cuda": Prices(_CUDA_RATES, 0, 1, 60e-6, 100 * MIB),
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
