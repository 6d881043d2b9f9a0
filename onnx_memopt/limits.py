"""Bounds on what is accepted, and the few tuned numbers that several packages share."""

# A model is untrusted input. These are far above any real one.
MAX_NODES = 1_000_000
"""Over all scopes, and with every call of a local function counted as its body."""
MAX_NESTING = 24
"""Of subgraphs and function calls. Protobuf itself reads no more than about 32 subgraphs."""
MAX_RANK = 64
MAX_TENSOR_ELEMENTS = 2**40
MAX_SPARSE_ELEMENTS = 2**31
"""A few stored bytes declare them, and the runtime makes every one."""
MAX_CONCURRENCY = 1024
"""Measuring starts a thread for each caller."""
MAX_PROTO_BYTES = 2**31 - 1
"""Protobuf's own limit."""

RESOLUTION = 0.03
"""Peaks closer than this share count as equal: one file's peak varies so much between processes."""
LEAST_GAIN_BYTES = 4 * 2**20
"""What control flow must save. It is the most by which the estimate misses on a tiny model."""
CLEAR_TIME_SHARE = 0.1
"""The least difference in time that a race tells: repeated races of one pair vary by so much."""
CLEAR_FACTOR = (1 + CLEAR_TIME_SHARE) ** 3
"""The saving that the default trade asks for that time. Smaller ones get no effort of their own."""
LAYER_NODES = 128
"""The most nodes that one layer takes. An exported transformer has about a hundred in each."""
MOST_TRIALS = 50_000
"""The steps that a solver simulates for one problem. On random graphs of 40 steps, ordering
takes up to 0.1 s; a tenth of it leaves peaks 3% higher, and ten times as much gains 1%."""
MOST_REPEATS = 16
"""The runs of each step, on average, beyond which eviction gives up. A training chain of 128
layers then fits in 4 tensors, against 6 with a quarter of it and 3 with four times as much."""
SMALL_ELEMENTS = 2**16
"""The size up to which a tensor is cheap to copy and compute on. Outputs are compared fastest in
such pieces: 0.15 s for 32 MiB, against 0.17 s in pieces of 2**12 and 0.22 s in those of 2**20."""
LEAST_DATA_ELEMENTS = 16
"""A shorter vector holds settings. The longest of ONNX's, a volume's pads, has 10."""
POLL_SECONDS = 0.01
"""The time between two looks at a process's memory. A look takes 11 us, so 0.1% of a core."""
