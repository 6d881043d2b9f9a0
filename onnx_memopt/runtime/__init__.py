"""Carries out a memory plan on ONNX Runtime's own kernels. `session.Session` is the way in."""
