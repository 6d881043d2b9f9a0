"""Make an ONNX model need far less memory, with the same outputs."""

from pathlib import Path

import lazy_loader

# Each name is imported on first use, so that `--help` and child processes start at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.1.0"

# In a checkout, passes/ lies beside this folder, and Git may not have made the link to it.
if not Path(__path__[0], "passes").is_dir():
    __path__.append(str(Path(__path__[0]).parent))
