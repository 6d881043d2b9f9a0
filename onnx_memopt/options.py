"""Checks of the options that the command line, `optimize` and every pass share."""

from __future__ import annotations

import numbers
import re
from dataclasses import replace

from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal
from onnx_memopt.limits import MAX_CONCURRENCY
from onnx_memopt.units import parse_bytes

_PROVIDER_ALIASES = {"cpuexecutionprovider": "cpu", "cudaexecutionprovider": "cuda"}


def parse_provider(provider: str) -> str:
    """The canonical form of a provider: `cpu`, `cuda` or `cuda:N`."""
    name = _PROVIDER_ALIASES.get(provider.lower(), provider.lower())
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name, re.ASCII):
        raise InputError(f"unknown provider {provider!r}: use cpu, cuda or cuda:N (such as cuda:1)")
    return name


def make_goal(
    provider: str, budget: int | str | None, max_slowdown: float | None, concurrency: int = 1
) -> Goal:
    """A goal, still without sizes, from options as a user gives them."""
    if not (isinstance(concurrency, numbers.Integral) and 1 <= concurrency <= MAX_CONCURRENCY):
        raise InputError(
            f"the concurrency is a whole number from 1 to {MAX_CONCURRENCY}, not {concurrency!r}"
        )
    goal = Goal(
        provider=parse_provider(provider),
        budget_bytes=None if budget is None else parse_bytes(budget),
        concurrency=int(concurrency),
    )
    if max_slowdown is None:
        return goal
    if not 1 <= max_slowdown < float("inf"):
        raise InputError(
            f"the allowed slowdown is a ratio of at least 1, such as 1.1, not {max_slowdown}"
        )
    return replace(goal, max_slowdown=max_slowdown, is_limit_given=True)
