# The public names. They are read from here at run time too.
# ruff: noqa: TID251 (lazy_loader reads only relative imports)
from .base import MemoryPass as MemoryPass
from .buffer_share import BufferSharePass as BufferSharePass
from .flash_attention import FlashAttentionPass as FlashAttentionPass
from .half_weights import HalfWeightsPass as HalfWeightsPass
from .inplace_inferer import InplaceInfererPass as InplaceInfererPass
from .no_pattern import NoPatternPass as NoPatternPass
from .release_buffers import ReleaseBuffersPass as ReleaseBuffersPass
from .rematerialize import RematerializePass as RematerializePass
from .schedule import SchedulePass as SchedulePass
from .shrink_memory import ShrinkMemoryPass as ShrinkMemoryPass
from .tile import TilePass as TilePass
from .weights import WeightsPass as WeightsPass
from .weights.filters import StoredFiltersPass as StoredFiltersPass
from .weights.mapping import MapWeightsPass as MapWeightsPass
