"""The recipe: every choice that shapes the written file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_memopt.target.estimate import Wrap


class Rewrite(NamedTuple):
    """One change of the graph, in words."""

    pass_name: str
    summary: str


class Choice(NamedTuple):
    """One of the options that a pass has for a whole model, counted from one."""

    pass_name: str
    number: int


@dataclass(frozen=True)
class Recipe:
    """The numbers refer to one search, which depends on the model and its sizes, but on no limit.

    The default recipe leaves the graph as it is.
    """

    round: int = 0
    """The model that the offers are made for: as it was, restated, or with earlier loops."""
    offers: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = ()
    """Made in this order, after the offers."""
    wrap: Wrap | None = None
    rewrites: tuple[Rewrite, ...] = field(default=(), compare=False)
    """All of the above in words, once the recipe has been built."""

    def __str__(self) -> str:
        return "\n".join(f"{name}: {summary}" for name, summary in self.rewrites) or "no rewrite"
