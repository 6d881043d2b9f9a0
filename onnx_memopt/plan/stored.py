"""Frozen records to JSON values and back, checked against their type annotations."""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

_Record = TypeVar("_Record")
_Decoder = Callable[[Any], Any]
_MAX_BITS = 256


def encode(item: Any) -> Any:
    """A record or a NumPy integer in JSON's types, as the `default` of `json.dumps`."""
    if not dataclasses.is_dataclass(item):
        return operator.index(item)
    fields = ((name, getattr(item, name)) for name in item.__dataclass_fields__)
    return {name: dict(sorted(x.items())) if isinstance(x, Mapping) else x for name, x in fields}


def decode(record: type[_Record], stored: Any) -> _Record:
    """Raises `ValueError`, naming the field, for anything missing or of another type."""
    decoded: _Record = _decoder(typing.cast(Any, record))(stored)
    return decoded


def _expect(kind: type, stored: Any) -> Any:
    if isinstance(stored, int) and stored.bit_length() > _MAX_BITS:
        raise ValueError("the number is too large")
    if type(stored) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(stored).__name__}")
    return stored


def _one_of(words: tuple[str, ...], stored: Any) -> Any:
    if stored not in words:
        raise ValueError(f"expected {' or '.join(words)}")
    return stored


@functools.cache
def _decoder(annotation: Any) -> _Decoder:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return functools.partial(_one_of, arguments)
    if origin is None:
        is_record = dataclasses.is_dataclass(annotation)
        return _record_decoder(annotation) if is_record else functools.partial(_expect, annotation)
    inner = _decoder(arguments[1 if origin is Mapping else 0])
    if origin is types.UnionType:
        return lambda stored: None if stored is None else inner(stored)
    if origin is tuple:
        return lambda stored: tuple(map(inner, _expect(list, stored)))
    return lambda stored: {key: inner(item) for key, item in _expect(dict, stored).items()}


def _record_decoder(record: Any) -> _Decoder:
    fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(record).items()}

    def decode_record(stored: Any) -> Any:
        _expect(dict, stored)
        decoded = []
        for name, decode_field in fields.items():
            if name not in stored:
                raise ValueError(f"{name} is missing")
            try:
                decoded.append(decode_field(stored[name]))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return record(*decoded)

    return decode_record
