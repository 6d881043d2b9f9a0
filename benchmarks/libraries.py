"""A diffusion U-Net, a detector and a graph network, with default flags.

    python -m benchmarks.zoo diffusion_unet yolo graph_attention
    python -m benchmarks.libraries [WORKLOAD...] [the flags of benchmarks.run]

Measures as `benchmarks.run` does. Exits 1 if a target is missed.
"""

from __future__ import annotations

import sys

from benchmarks import run
from benchmarks.library_models import edges, latents, photos
from benchmarks.workloads import Workload

LIBRARIES = {
    "diffusion-unet": Workload("diffusion_unet", latents, (2, 4, 128, 128), (1, 4, 40, 56), 7),
    "yolo": Workload("yolo", photos, (1, 3, 2048, 2048), None, shrink=6),
    "graph-attention": Workload("graph_attention", edges, (8000, 80_000), (331, 1009), shrink=9),
}


def main() -> int:
    return 0 if run.run_workloads(LIBRARIES, __doc__)[1] else 1


if __name__ == "__main__":
    sys.exit(main())
