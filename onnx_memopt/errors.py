"""The errors that are the user's to read: each message is one line that names the cause."""


class MemoptError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(MemoptError, ValueError):
    """A model, input, option or environment that cannot be used."""


class ValidationError(MemoptError):
    """The result failed a check against the original, so it must not be used."""


def first_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's message, cut to fit in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."
