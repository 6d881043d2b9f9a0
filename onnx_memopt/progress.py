"""What a `progress` function receives."""

from collections.abc import Callable

Progress = Callable[[str], None]


class Notice(str):
    """A line that stays on a terminal, where the next step replaces any other."""
