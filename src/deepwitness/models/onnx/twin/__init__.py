"""The twin of an ONNX model: the same computation in PyTorch, so that it has gradients.

`flattening` reads the model into plain nodes, `fusions` joins what exporters have taken apart, and
`program` runs the result with the functions in `operators`. `module.Twin` is the way in.
"""
