"""Bounds on what is accepted, far above any real model. A model is untrusted input."""

MAX_NODES = 1_000_000
"""Over all scopes, and with every call of a local function counted as its body."""
MAX_NESTING = 24
"""Of subgraphs and function calls. Protobuf itself reads no more than about 32 subgraphs."""
MAX_RANK = 64
MAX_TENSOR_ELEMENTS = 2**40
MAX_SPARSE_ELEMENTS = 2**31
"""A few stored bytes declare them, and the runtime makes every one."""
MAX_PROTO_BYTES = 2**31 - 1
"""Protobuf's own limit."""
