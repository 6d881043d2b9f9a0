"""Make an ONNX model need far less memory, with the same outputs."""
