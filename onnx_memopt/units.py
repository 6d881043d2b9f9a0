"""Amounts of memory as people write and read them."""

from __future__ import annotations

import re
from fractions import Fraction

from onnx_memopt.errors import InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30
PAGE_BYTES = 4 * KIB
"""The system provides memory in pages, so a copy of less than one does not show in a peak."""

_THOUSANDS = re.compile(r"(?<=\d)(?<!^0),(?=\d{3}(?!\d))", re.ASCII)
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(?:([kmgt])(ib|i|b)?|b)?", re.ASCII)


def parse_bytes(amount: str | int) -> int:
    """Read `512MiB`, `512 MB`, `0.5GiB`, `512m` or a number of bytes.

    `MB` is decimal. `MiB`, `Mi` and a bare `m` are binary, as in Docker and Kubernetes' `Mi`.
    """
    match = _AMOUNT.fullmatch(_THOUSANDS.sub("", str(amount).strip().lower()))
    if match:
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        nbytes = int(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)
        if nbytes > 0:
            return nbytes
    raise InputError(
        f"{amount!r} is not an amount of memory: give a positive number and a unit "
        "(B, KB, MB, GB, KiB, MiB or GiB), such as 512MiB"
    )


def format_bytes(nbytes: float) -> str:
    """Write an amount to about three figures; MiB reaches far, so that peaks compare by eye."""
    for unit, unit_bytes, least in (
        ("GiB", GIB, 100_000 * MIB),
        ("MiB", MIB, MIB),
        ("KiB", KIB, KIB),
    ):
        if abs(nbytes) >= least:
            count = nbytes / unit_bytes
            return f"{count:,.0f} {unit}" if abs(count) >= 99.95 else f"{count:.1f} {unit}"
    return f"{nbytes:.0f} B"
