"""The passes. Each is an onnx-ir pass that runs alone or in a pipeline of your own."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
