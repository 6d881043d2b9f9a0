"""A model's inputs, outputs and metadata, as the runtime describes them.

The runtime's own records point into a session and keep all its weights alive; these are copies.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import onnxruntime as ort


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMeta:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    inputs: list[Argument]
    defaults: list[Argument]
    """Inputs that have an initializer to fall back on."""
    outputs: list[Argument]
    providers: list[str]
    meta: ModelMeta

    @classmethod
    def of(cls, session: ort.InferenceSession) -> Interface:
        def copied(arguments: list[Any]) -> list[Argument]:
            return [Argument(found.name, found.type, found.shape) for found in arguments]

        meta = session.get_modelmeta()
        return cls(
            copied(session.get_inputs()),
            copied(session.get_overridable_initializers()),
            copied(session.get_outputs()),
            list(session.get_providers()),
            ModelMeta(*(getattr(meta, field.name) for field in fields(ModelMeta))),
        )
