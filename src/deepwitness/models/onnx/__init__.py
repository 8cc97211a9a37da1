"""ONNX models: reading and running them, and converting them to and from deepwitness's graph."""
