import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_memopt.errors import InputError
from onnx_memopt.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("512MiB", 2**29),
        ("512m", 2**29),
        ("512Mi", 2**29),
        ("0.5GiB", 2**29),
        (" .5 gib ", 2**29),
        ("512 MB", 512_000_000),
        ("2GB", 2_000_000_000),
        ("1,024 MiB", 2**30),
        ("4096", 4096),
        ("7B", 7),
        (4096, 4096),
        (2e9, 2_000_000_000),
    ],
)
def test_amounts_parse(text, nbytes):
    assert parse_bytes(text) == nbytes


@pytest.mark.parametrize(
    "text", ["", "lots", "-1GB", "0", "1e9", "1,5GB", "5 MiBs", "nan", "٣MB", True]
)
def test_a_bad_amount_is_told_the_units(text):
    with pytest.raises(InputError, match="KiB, MiB or GiB"):
        parse_bytes(text)


@given(st.text() | st.text("0123456789.,- kKmMgGiBb"))
def test_any_text_is_an_amount_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert parse_bytes(text) > 0


@given(st.integers(1, 2**50))
def test_what_is_printed_reads_back(nbytes):
    assert parse_bytes(format_bytes(nbytes)) == pytest.approx(nbytes, rel=0.05)


def test_peaks_print_in_mib():
    assert [format_bytes(n * 2**20) for n in (1.5, 196, 4098)] == [
        "1.5 MiB",
        "196 MiB",
        "4,098 MiB",
    ]
