"""TFLite files, which LiteRT runs, and their translation to ONNX for gradients and proofs."""
