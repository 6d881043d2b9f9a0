"""The passes. Each is an onnx-ir pass that runs alone or in a pipeline of your own."""

from typing import TYPE_CHECKING

from onnx_memopt.lazy import lazy_exports

if TYPE_CHECKING:
    from onnx_memopt.passes.base import MemoryPass
    from onnx_memopt.passes.buffer_share import BufferSharePass
    from onnx_memopt.passes.inplace_inferer import InplaceInfererPass
    from onnx_memopt.passes.no_pattern import NoPatternPass
    from onnx_memopt.passes.rematerialize import RematerializePass
    from onnx_memopt.passes.schedule import SchedulePass
    from onnx_memopt.passes.shrink_memory import ShrinkMemoryPass
    from onnx_memopt.passes.tile import TilePass
    from onnx_memopt.passes.weights import WeightsPass
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "base": ["MemoryPass"],
            "buffer_share": ["BufferSharePass"],
            "inplace_inferer": ["InplaceInfererPass"],
            "no_pattern": ["NoPatternPass"],
            "rematerialize": ["RematerializePass"],
            "schedule": ["SchedulePass"],
            "shrink_memory": ["ShrinkMemoryPass"],
            "tile": ["TilePass"],
            "weights": ["WeightsPass"],
        },
    )

__all__ = [
    "BufferSharePass",
    "InplaceInfererPass",
    "MemoryPass",
    "NoPatternPass",
    "RematerializePass",
    "SchedulePass",
    "ShrinkMemoryPass",
    "TilePass",
    "WeightsPass",
]
