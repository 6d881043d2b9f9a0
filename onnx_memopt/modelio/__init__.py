"""Guarded loading and atomic saving of models."""

from onnx_memopt.modelio.load import ModelSource, has_external_data, load_model
from onnx_memopt.modelio.save import save_model
from onnx_memopt.modelio.serialize import to_proto

__all__ = ["ModelSource", "has_external_data", "load_model", "save_model", "to_proto"]
