"""ONNX models: reading their files, running them, and converting them to and from the graph."""
