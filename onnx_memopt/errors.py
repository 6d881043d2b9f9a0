"""The errors that are the user's to read: each message is one line that names the cause."""

import os


class MemoptError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(MemoptError, ValueError):
    """A model, input, option or environment that cannot be used."""


class ValidationError(MemoptError):
    """The result failed a check against the original, so it must not be used."""


class BudgetMissedError(MemoptError):
    """The command wrote its best result, but that peaks above the budget."""


class InternalError(MemoptError):
    """The command went on after a fault in this package, and ends by saying so."""


def first_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's message, cut to fit in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def describe_fault(error: Exception) -> str:
    """One line on a fault in this package. With ONNX_MEMOPT_DEBUG set, raise it instead."""
    if os.environ.get("ONNX_MEMOPT_DEBUG"):
        raise error
    return (
        f"an internal error ({type(error).__name__}: {first_line(error, 160)}); "
        "ONNX_MEMOPT_DEBUG=1 shows where"
    )


def printable(text: str) -> str:
    """`text` with control characters spelled out: names from a model must not steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
