"""Writes a model so that a failure at any instant leaves the earlier files or the new ones."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.atomic import Staging, staging
from onnx_memopt.errors import InputError
from onnx_memopt.limits import MAX_PROTO_BYTES
from onnx_memopt.modelio.carry import SparseWeight
from onnx_memopt.modelio.external import FileWeight, is_bulky
from onnx_memopt.modelio.load import has_external_data, origin_of
from onnx_memopt.modelio.serialize import (
    count_bytes,
    embedded_pieces,
    reference,
    serialize_with,
    write_piece,
)
from onnx_memopt.modelio.walk import replace_tensors, tensors

PAGE_BYTES = 4096

_Layout = dict[int, tuple[ir.TensorProtocol, int]]
"""Each distinct tensor and its offset, by the tensor's identity."""


def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    external_data: bool | None = None,
    *,
    durable: bool = True,
) -> list[Path]:
    """Write `model`, and return the files written. Missing folders are made.

    Weights go beside it if `external_data` says so, if they came so, or if they pass 2 GiB.
    """
    target = Path(path)
    if os.path.realpath(target) in map(str, origin_of(model).data_files):
        raise InputError(f"cannot write {target}: it holds the weights of the input model")
    if external_data is None:
        external_data = has_external_data(model)
    with staging(target, durable=durable) as stage:
        layout = _lay_out(model)
        if not (external_data and layout):
            pieces = embedded_pieces(model)
            if count_bytes(pieces) <= MAX_PROTO_BYTES:
                with stage.open() as (file, written):
                    for piece in pieces:
                        write_piece(piece, file)
                stage.commit(written, target)
                return [target]
        return [target, _save_pair(model, layout, target, stage)]


def _lay_out(model: ir.Model) -> _Layout:
    layout: _Layout = {}
    end = 0
    for tensor in tensors(model):
        if id(tensor) not in layout and is_bulky(tensor) and not isinstance(tensor, SparseWeight):
            offset = -(-end // PAGE_BYTES) * PAGE_BYTES
            layout[id(tensor)] = tensor, offset
            end = offset + tensor.nbytes
    return layout


def _data_paths(target: Path) -> Iterator[Path]:
    yield target.with_name(f"{target.name}.data")
    yield from (target.with_name(f"{target.name}.{n}.data") for n in itertools.count(1))


def _real_place(path: Path) -> Path:
    """Where the directory entry is: renaming onto a link replaces the link, not what it names."""
    return path.parent.resolve() / path.name


def _save_pair(model: ir.Model, layout: _Layout, target: Path, stage: Staging) -> Path:
    origin = origin_of(model)
    replaces_input = origin.path is not None and _real_place(origin.path) == _real_place(target)
    # A renamed model still reads the data file of its old name.
    data_path = next(
        path
        for path in _data_paths(target)
        if replaces_input or Path(os.path.realpath(path)) not in origin.data_files
    )

    def write_graph(location: str) -> Path:
        def stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if id(tensor) in layout:
                return reference(tensor, location, layout[id(tensor)][1])
            return tensor

        with stage.open() as (file, written):
            file.write(serialize_with(model, stand_in).SerializeToString())
        return written

    with stage.open() as (file, data):
        for tensor, offset in layout.values():
            file.write(bytes(offset - file.tell()))
            write_piece(tensor, file)
    graph = write_graph(data_path.name)

    if not (target.exists() and data_path.exists()):
        stage.commit(data, data_path)
        stage.commit(graph, target)
    else:
        # Two renames are not one step. So a model that reads the new data under another name
        # stands in while the earlier data file is replaced.
        twin = stage.name()
        try:
            os.link(data, twin)
        except OSError:
            shutil.copyfile(data, twin)
        interim = write_graph(twin.name)
        with stage.needed(twin, once_gone=interim):
            stage.commit(interim, target)
            stage.commit(data, data_path)
            stage.commit(graph, target)

    if _real_place(data_path) in origin.data_files:  # The model was reading the replaced file.
        moved = {
            key: FileWeight.at(_real_place(data_path), offset, tensor)
            for key, (tensor, offset) in layout.items()
        }
        replace_tensors(model, lambda tensor: moved.get(id(tensor), tensor))
    return data_path
