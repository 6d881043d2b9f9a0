"""Writes a model so that a failure at any instant leaves the earlier files or the new ones."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.limits import MAX_PROTO_BYTES
from onnx_memopt.modelio.atomic import StagedFiles, staging
from onnx_memopt.modelio.carry import SparseWeight
from onnx_memopt.modelio.external import FileWeight, is_bulky
from onnx_memopt.modelio.load import has_external_data, origin_of
from onnx_memopt.modelio.places import data_place, model_place, output_path, replaces
from onnx_memopt.modelio.serialize import count_bytes, embedded_pieces, serialize_with, write_piece
from onnx_memopt.modelio.walk import replace_tensors, tensors

_PAGE_BYTES = 4096
_WINDOWS_MAPPING_BYTES = 65_536
"""On Windows, runtimes before 1.23 copy a tensor whose offset is no multiple of this."""

_Offsets = dict[int, tuple[ir.TensorProtocol, int]]
"""Each distinct tensor and its offset, by the tensor's identity."""


def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    external_data: bool | None = None,
    *,
    durable: bool = True,
    data_name: str | None = None,
) -> list[Path]:
    """Write `model`, and return the files written. Missing folders are made.

    Weights go beside it if `external_data` says so, if they came so, or if they pass 2 GiB.
    A caller that gives their file's `data_name` answers for that name being free.
    """
    target, origin = output_path(path), origin_of(model)
    place = model_place(target, origin.path, origin.data_files | origin.other_files)
    if external_data is None:
        external_data = has_external_data(model)
    with staging(place, durable=durable) as stage:
        layout = _lay_out(model)
        if not (external_data and layout):
            pieces = embedded_pieces(model)
            if count_bytes(pieces) <= MAX_PROTO_BYTES:
                with stage.open() as (file, written):
                    for piece in pieces:
                        write_piece(piece, file)
                stage.commit(written, place)
                return [target]
        read = set(origin.other_files)
        if not (origin.path and replaces(target, origin.path)):
            # A renamed model still reads the data file of its old name.
            read |= origin.data_files | ({origin.path} if origin.path else set())
        elif place.is_symlink():
            read |= origin.data_files  # The model behind the link stays, and needs them.
        data_path = place.with_name(data_name) if data_name else data_place(place, target, read)
        _save_pair(model, layout, place, data_path, stage)
        # A reader looks for the weights beside the name by which it opens the model.
        if not (link := target.with_name(data_path.name)).exists():
            link.symlink_to(data_path)
        return [target, data_path]


def _lay_out(model: ir.Model) -> _Offsets:
    layout: _Offsets = {}
    end = 0
    for tensor in tensors(model):
        if id(tensor) not in layout and is_bulky(tensor) and not isinstance(tensor, SparseWeight):
            # Padding a smaller tensor so far would take more bytes than its copy.
            unit = _PAGE_BYTES if tensor.nbytes < _WINDOWS_MAPPING_BYTES else _WINDOWS_MAPPING_BYTES
            offset = -(-end // unit) * unit
            layout[id(tensor)] = tensor, offset
            end = offset + tensor.nbytes
    return layout


def _save_pair(
    model: ir.Model, layout: _Offsets, target: Path, data_path: Path, stage: StagedFiles
) -> None:
    def stored_in(data_file: Path) -> Callable[[ir.TensorProtocol], ir.TensorProtocol]:
        moved = {key: FileWeight(data_file, at, tensor) for key, (tensor, at) in layout.items()}
        return lambda tensor: moved.get(id(tensor), tensor)

    def write_graph(data_file: Path) -> Path:
        with stage.open() as (file, written):
            file.write(serialize_with(model, stored_in(data_file)).SerializeToString())
        return written

    with stage.open() as (file, data):
        for tensor, offset in layout.values():
            file.write(bytes(offset - file.tell()))
            write_piece(tensor, file)
    graph = write_graph(data_path)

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
        interim = write_graph(twin)
        with stage.needed(twin, once_gone=interim):
            stage.commit(interim, target)
            stage.commit(data, data_path)
            stage.commit(graph, target)

    if (real := data_path.resolve()) in origin_of(model).data_files:  # It read the replaced file.
        replace_tensors(model, stored_in(real))
