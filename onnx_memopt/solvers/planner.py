"""Which offers to take: the least time for each level of bytes, as a shortest path."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")
_NEAR = 3


@dataclass(frozen=True, slots=True)
class Offer:
    """Another way to run some steps. Offers that share a step exclude each other."""

    steps: range
    peak_bytes: int
    """The most that is alive meanwhile, with what it holds across its edges; shared bytes apart."""
    added_seconds: float
    replaces: frozenset[int] = frozenset()
    """The shared tensors of which it makes its own part."""


@dataclass(frozen=True)
class Shared:
    """Tensors that go only if each of their readers lies in an offer that replaces them."""

    step_bytes: Sequence[int]
    readers: Sequence[int]
    seconds: float
    """What making them takes."""


@dataclass(frozen=True)
class OfferProblem:
    step_bytes: Sequence[int]
    """Alive at each step, shared bytes apart."""
    offers: Sequence[Offer]
    shared: Sequence[Shared] = ()


@dataclass(frozen=True)
class Solution:
    peak_bytes: int
    added_seconds: float
    offers: tuple[int, ...]


def frontier(problem: OfferProblem, resolution: float = 0.0) -> list[Solution]:
    """From the fastest choice to the leanest, skipping gains of less than `resolution`."""
    found = []
    for paths in _variants(problem):
        level = max(problem.step_bytes, default=0) + sum(max(s.step_bytes) for s in problem.shared)
        while level >= 0 and (choice := paths.shortest(level)):
            found.append(choice)
            level = math.ceil(choice.peak_bytes * (1 - resolution)) - 1
    return undominated(found, lambda choice: (choice.added_seconds, choice.peak_bytes))


def undominated(items: Iterable[_T], costs: Callable[[_T], tuple[float, float]]) -> list[_T]:
    """Those that no other matches in both costs, by their first cost."""
    kept: list[_T] = []
    for item in sorted(items, key=costs):
        if not kept or costs(item)[1] < costs(kept[-1])[1]:
            kept.append(item)
    return kept


def _variants(problem: OfferProblem) -> Iterator[_Paths]:
    indices = range(len(problem.shared))
    for count in range(len(indices) + 1):
        for gone in itertools.combinations(indices, count):
            yield _Paths(problem, frozenset(gone))


class _Paths:
    """The ways along the steps, once it is settled which shared tensors go."""

    def __init__(self, problem: OfferProblem, gone: frozenset[int]) -> None:
        staying = [s.step_bytes for index, s in enumerate(problem.shared) if index not in gone]
        extra = list(map(sum, zip([0] * len(problem.step_bytes), *staying, strict=True)))
        live: list[float] = [a + b for a, b in zip(problem.step_bytes, extra, strict=True)]
        for step in (step for index in gone for step in problem.shared[index].readers):
            live[step] = math.inf
        self._saved_seconds = sum(problem.shared[index].seconds for index in gone)

        spans = {offer.steps for offer in problem.offers}
        edges = sorted({0, len(live), *(s.start for s in spans), *(s.stop for s in spans)})
        place = {step: index for index, step in enumerate(edges)}
        self._plain = [max(live[start:stop]) for start, stop in itertools.pairwise(edges)]
        facts = {
            span: (
                max(self._plain[place[span.start] : place[span.stop]]),
                max(extra[span.start : span.stop]) if staying else 0,
                {i for i in gone if any(step in span for step in problem.shared[i].readers)},
            )
            for span in spans
        }
        self._ending: list[list[tuple[int, float, int, float, int]]] = [[] for _ in self._plain]
        for index, offer in enumerate(problem.offers):
            was, more, read = facts[offer.steps]
            if read <= offer.replaces:
                way = offer.peak_bytes + more, was, place[offer.steps.start]
                self._ending[place[offer.steps.stop] - 1].append((*way, offer.added_seconds, index))

    def shortest(self, level_bytes: int) -> Solution | None:
        """An offer that saves time is taken only where a step is at least near the level."""
        seconds, arrivals = [0.0], []
        for edge, (plain, ways) in enumerate(zip(self._plain, self._ending, strict=True)):
            best, arrival = seconds[edge] if plain <= level_bytes else math.inf, (edge, plain, -1)
            for peak, was, start, added, index in ways:
                if peak <= level_bytes < _NEAR * was and seconds[start] + added < best:
                    best, arrival = seconds[start] + added, (start, peak, index)
            seconds.append(best)
            arrivals.append(arrival)
        if seconds[-1] == math.inf:
            return None
        edge, highest, taken = len(arrivals), 0, []
        while edge:
            edge, nbytes, index = arrivals[edge - 1]
            highest = max(highest, int(nbytes))
            taken += [index] * (index >= 0)
        return Solution(highest, seconds[-1] - self._saved_seconds, tuple(reversed(taken)))
