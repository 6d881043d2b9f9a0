"""What a `progress` function receives."""


class Notice(str):
    """A line that stays on a terminal, where the next step replaces any other."""
