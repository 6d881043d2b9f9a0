"""Dynamic tensor rematerialization, on plain integers: what to drop, and how to get it back.

A *storage* is the memory of a tensor and of all its views, and a *task* makes storages from others.
Nothing here touches memory, so the same code simulates a run and carries it out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from onnx_memopt.limits import MOST_REPEATS


@dataclass(frozen=True)
class EvictionCandidate:
    """A tensor that could be dropped. Times are estimates, so that runs repeat exactly."""

    name: str
    nbytes: int
    cost_seconds: float
    """To make it again, counting the dropped tensors that it needs and that need it."""
    stale_seconds: float
    """Since it was last used; above zero."""


Heuristic = Callable[[EvictionCandidate], float]
"""The candidate with the lowest score goes first."""


def cost_over_size_and_staleness(candidate: EvictionCandidate) -> float:
    return candidate.cost_seconds / (candidate.nbytes * candidate.stale_seconds)


@dataclass
class Storage:
    name: str
    nbytes: int
    maker: int
    readers: list[int] = field(default_factory=list)
    is_pinned: bool = False
    """It is never evicted, and stays for as long as any recomputation could need it."""
    is_output: bool = False
    least_life: int = 0
    """The task until which it stays, even without a reader."""


@dataclass
class Task:
    seconds: float
    needs: list[int] = field(default_factory=list)
    makes: list[int] = field(default_factory=list)
    overwrites: dict[int, int] = field(default_factory=dict)
    """For a storage that it makes, one that it needs and may write over."""


class OverBudgetError(Exception):
    pass


class Machine:
    """Carries out the evictor's decisions. This base class does nothing, for a dry run."""

    def allocate(self, storage: int) -> None:
        pass

    def release(self, storage: int) -> None:
        pass

    def hand_over(self, source: int, target: int) -> None:
        pass

    def execute(self, task: int) -> dict[int, int]:
        """Returns the sizes of the storages that only running could tell."""
        return {}


class Evictor:
    """One run of the tasks, in order, within `room_bytes`."""

    def __init__(
        self,
        tasks: Sequence[Task],
        storages: Sequence[Storage],
        room_bytes: float,
        heuristic: Heuristic,
        machine: Machine,
    ) -> None:
        self._tasks, self._storages, self._room_bytes = tasks, storages, room_bytes
        self._heuristic, self._machine = heuristic, machine
        self._ends = _lifetimes(tasks, storages)
        self._dying: dict[int, list[int]] = defaultdict(list)
        for storage, end in enumerate(self._ends):
            self._dying[end].append(storage)
        self._resident: dict[int, int] = {}
        self._locks = [0] * len(storages)
        self._last_used = [0.0] * len(storages)
        self._now, self._clock = 0, 0.0
        self._held_bytes = 0
        self.peak_bytes = self.evictions = self.recomputations = self.overwrites = 0

    def run(self) -> None:
        for now in range(len(self._tasks)):
            self._now = now
            # An explicit stack: a chain of dropped tensors can be as long as the graph.
            stack = [self._perform(self._now)]
            while stack:
                missing = next(stack[-1], None)
                if missing is None:
                    stack.pop()
                else:
                    stack.append(self._perform(missing))
            for storage in self._dying.pop(now, ()):
                self._drop(storage)

    def _perform(self, index: int) -> Iterator[int]:
        """Run a task, after yielding each task that has to be run again first."""
        task = self._tasks[index]
        present = [storage for storage in task.needs if storage in self._resident]
        missing = [storage for storage in task.needs if storage not in self._resident]
        for storage in present:
            self._last_used[storage] = self._clock
        # A recomputation locks what is present last: down a chain, those locks fill the budget.
        for storages in [task.needs] if index == self._now else [missing, present]:
            self._lock(storages, 1)
            for storage in storages:
                if storage not in self._resident:
                    yield self._storages[storage].maker
        if index != self._now:
            self.recomputations += 1
            if self.recomputations > MOST_REPEATS * len(self._tasks):
                raise OverBudgetError

        self._lock(task.makes, 1)
        self._provide(index, task)
        for storage, nbytes in self._machine.execute(index).items():
            self._storages[storage].nbytes = nbytes
            self._held_bytes += nbytes - self._resident[storage]
            self._resident[storage] = nbytes
        self._make_room(0)
        self._clock += task.seconds
        self._lock([*task.needs, *task.makes], -1)
        for storage in (*task.needs, *task.makes):
            self._last_used[storage] = self._clock
        # Those without a reference stay until the task that they were made for has run, unless
        # evicted: making them again for each path that leads to them takes exponential time.
        self._dying[self._now] += [s for s in task.makes if self._ends[s] < self._now]

    def _provide(self, index: int, task: Task) -> None:
        """Find memory for what the task makes."""
        for storage in task.makes:
            if storage in self._resident:
                continue  # A sibling of the one that is wanted: it gets the same bytes again.
            source, nbytes = task.overwrites.get(storage), self._storages[storage].nbytes
            if source is not None and self._is_spent(source, index):
                self._resident[storage] = self._resident.pop(source)
                self._machine.hand_over(source, storage)
                self.overwrites += 1
            else:
                self._make_room(nbytes)
                self._machine.allocate(storage)
                self._resident[storage] = nbytes
                self._held_bytes += nbytes

    def _is_spent(self, storage: int, reader: int) -> bool:
        end = self._ends[storage]
        return self._locks[storage] == 1 and (end < self._now or end == self._now == reader)

    def _lock(self, storages: Iterable[int], change: int) -> None:
        for storage in storages:
            self._locks[storage] += change

    def _drop(self, storage: int) -> None:
        if storage in self._resident:
            self._held_bytes -= self._resident.pop(storage)
            self._machine.release(storage)

    def _make_room(self, nbytes: int) -> None:
        if self._held_bytes + nbytes > self._room_bytes:
            free = [
                storage
                for storage, size in self._resident.items()
                if size and not (self._locks[storage] or self._storages[storage].is_pinned)
            ]
            for storage in sorted(free, key=self._score):
                self._drop(storage)
                self.evictions += 1
                if self._held_bytes + nbytes <= self._room_bytes:
                    break
            else:
                raise OverBudgetError
        self.peak_bytes = max(self.peak_bytes, self._held_bytes + nbytes)

    def _score(self, index: int) -> float:
        storage = self._storages[index]
        stale_seconds = max(self._clock - self._last_used[index], math.ulp(1.0))
        cost = sum(self._tasks[task].seconds for task in self._neighbourhood(index))
        return self._heuristic(EvictionCandidate(storage.name, storage.nbytes, cost, stale_seconds))

    def _neighbourhood(self, start: int) -> set[int]:
        """The tasks that make a storage, its absent ancestors and its evicted descendants."""
        storages, tasks, resident = self._storages, self._tasks, self._resident
        found, pending = {storages[start].maker}, [storages[start].maker]
        while pending:
            for need in tasks[pending.pop()].needs:
                if need not in resident and (maker := storages[need].maker) not in found:
                    found.add(maker)
                    pending.append(maker)
        pending = [start]
        while pending:
            for reader in storages[pending.pop()].readers:
                if reader < self._now and reader not in found:
                    made = tasks[reader].makes
                    evicted = [s for s in made if s not in resident and self._ends[s] >= self._now]
                    if evicted:
                        found.add(reader)
                        pending += evicted
        return found


def _lifetimes(tasks: Sequence[Task], storages: Sequence[Storage]) -> list[int]:
    """The task after which each storage loses its last reference."""
    ends = [
        len(tasks)
        if storage.is_output
        else max(storage.maker, storage.least_life, *storage.readers)
        for storage in storages
    ]
    wanted_until = list(ends)
    for task in reversed(tasks):
        repeats_until = max(
            (wanted_until[s] for s in task.makes if not storages[s].is_pinned), default=0
        )
        for storage in task.needs:
            wanted_until[storage] = max(wanted_until[storage], repeats_until)
    return [wanted_until[i] if storage.is_pinned else ends[i] for i, storage in enumerate(storages)]
