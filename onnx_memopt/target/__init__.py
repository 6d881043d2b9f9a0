"""What ONNX Runtime will do with a graph: its fusions, layout, order, memory and time."""
