"""The little of protobuf's wire format that its Python API leaves out of reach."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5


def field_header(field_number: int, length: int) -> bytes:
    """The two varints that open a field of text, bytes or a nested message."""
    encoded = bytearray()
    for number in (field_number << 3 | _LENGTH_DELIMITED, length):
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def read_fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its content starts, and where it ends."""
    while position < end:
        tag, body = _varint(data, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, body = _varint(data, body)
        elif tag & 7 == _VARINT:
            length = _varint(data, body)[1] - body
        else:
            length = {_FIXED_64: 8, _FIXED_32: 4}[tag & 7]
        if body + length > end:
            raise ValueError("a field runs past its message")
        yield tag >> 3, position, body, body + length
        position = body + length


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for index in range(10):
        number |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return number, position + index + 1
    raise ValueError("a number is too long")


def respell_text(root: Message, respell: Callable[[str | bytes], bytes | None]) -> None:
    """Replace each text in `root` for which `respell` returns bytes, UTF-8 or not.

    Protobuf hands out text that is not UTF-8 as bytes, and takes it back only by parsing.
    """
    pending = [root]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                pending.extend([value] if isinstance(value, Message) else value)
            elif field.type == FieldDescriptor.TYPE_STRING:
                texts: Any = (value,) if isinstance(value, str | bytes) else value
                if any(map(respell, texts)):
                    spelled = [respell(text) or text.encode() for text in texts]
                    message.ClearField(field.name)
                    for data in spelled:
                        message.MergeFromString(field_header(field.number, len(data)) + data)
