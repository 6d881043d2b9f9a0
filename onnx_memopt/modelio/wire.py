"""The little of protobuf's wire format that its Python API leaves out of reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_LENGTH_DELIMITED = 2


def field_header(field_number: int, length: int) -> bytes:
    """The two varints that open a field of text, bytes or a nested message."""
    encoded = bytearray()
    for number in (field_number << 3 | _LENGTH_DELIMITED, length):
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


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
