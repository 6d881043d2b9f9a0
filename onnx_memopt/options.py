"""Checks of the options that the command line, `optimize` and every pass share."""

from __future__ import annotations

import re
from dataclasses import replace

from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal
from onnx_memopt.units import parse_bytes

_PROVIDER_ALIASES = {"cpuexecutionprovider": "cpu", "cudaexecutionprovider": "cuda"}


def parse_provider(provider: str) -> str:
    """The canonical form of a provider: `cpu`, `cuda` or `cuda:N`."""
    name = _PROVIDER_ALIASES.get(provider.lower(), provider.lower())
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name, re.ASCII):
        raise InputError(f"unknown provider {provider!r}: use cpu, cuda or cuda:N (such as cuda:1)")
    return name


def make_goal(provider: str, budget: int | str | None, max_slowdown: float | None) -> Goal:
    """A goal, still without sizes, from options as a user gives them."""
    budget_bytes = None if budget is None else parse_bytes(budget)
    goal = Goal(provider=parse_provider(provider), budget_bytes=budget_bytes)
    if max_slowdown is None:
        return goal
    if not 1 <= max_slowdown < float("inf"):
        raise InputError(
            f"the allowed slowdown is a ratio of at least 1, such as 1.1, not {max_slowdown}"
        )
    return replace(goal, max_slowdown=max_slowdown, is_limit_given=True)
