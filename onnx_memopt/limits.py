"""Bounds on what is accepted, far above any real model. A model is untrusted input."""

MAX_NODES = 2_000_000
"""Over all scopes, and with every call of a local function counted as its body."""
MAX_NESTING = 24
"""Of subgraphs and function calls. Protobuf itself reads no more than about 32 subgraphs."""
MAX_TENSOR_ELEMENTS = 2**40
