"""Writing small TFLite files with LiteRT's schema, and running them in a bare interpreter."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = 0, 1
GRID = 1 / 16, -3
"""The scale and the int8 zero point of an activation, unless its operator demands others."""
_FIXED_GRIDS = {
    "SOFTMAX": (1 / 256, -128),
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
}


class Model:
    """A model whose `form` is `float32`, `float16`, `dynamic`, `int8` or `uint8`.

    The methods return indices of tensors. An operand may also be a float array or a list of
    integers, which becomes a constant.
    """

    def __init__(self, form="float32", seed=0):
        self.form, self.rng = form, np.random.default_rng(seed)
        self.is_integer = form in ("int8", "uint8")
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def random(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def tensor(self, shape, dtype, data=None, scales=None, zero_point=0, axis=0, name=None):
        tensor = schema.TensorT(
            shape=list(shape),
            type=getattr(schema.TensorType, dtype.upper()),
            name=name or f"tensor{len(self.graph.tensors)}",
        )
        if scales is not None:
            scales = np.ravel(scales).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, shape=(), grid=GRID, values=None, name=None):
        if not self.is_integer:
            return self.tensor(shape, "float32", values, name=name)
        scale, zero_point = grid[0], grid[1] + 128 * (self.form == "uint8")
        if values is not None:
            values = (np.rint(values / scale) + zero_point).astype(self.form)
        return self.tensor(shape, self.form, values, scale, zero_point, name=name)

    def input(self, *shape, name="x", dtype=None, grid=GRID):
        if dtype:
            index = self.tensor(shape, dtype, name=name)
        else:
            index = self.activation(shape, grid, name=name)
        self.graph.inputs.append(index)
        return index

    def weights(self, values, axis=0):
        """Store weights as the converter does. Those of int8 have a scale for each channel."""
        values = np.asarray(values, np.float32)
        if self.form == "float32":
            return self.tensor(values.shape, "float32", values)
        if self.form == "float16":
            return self.op("DEQUANTIZE", self.tensor(values.shape, "float16", values.astype("f2")))
        if self.form == "uint8":
            scale = np.abs(values).max() / 127
            stored = (np.rint(values / scale) + 128).astype(np.uint8)
            return self.tensor(values.shape, "uint8", stored, scale, 128)
        others = tuple(each for each in range(values.ndim) if each != axis)
        scales = np.abs(values).max(others, keepdims=True) / 127
        stored = np.rint(values / scales).astype(np.int8)
        return self.tensor(values.shape, "int8", stored, scales, 0, axis)

    def bias(self, values, x, weights):
        values = np.asarray(values, np.float32)
        if not self.is_integer:
            return self.tensor(values.shape, "float32", values)
        scales = np.prod(
            np.broadcast_arrays(*(self.graph.tensors[i].quantization.scale for i in (x, weights))),
            axis=0,
        )
        return self.tensor(values.shape, "int32", np.rint(values / scales).astype("i4"), scales)

    def op(self, kind, *operands, options=None, results=1, dtype=None, grid=GRID, name=None):
        """Add an operator. `options` is an object of the schema, such as `Conv2DOptionsT`."""
        number = getattr(schema.BuiltinOperator, kind)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        code.version = 2 if kind == "BROADCAST_TO" else 1
        inputs = [self._operand(operand) for operand in operands]
        outputs = [
            self.tensor((), dtype, name=name)
            if dtype
            else self.activation(grid=_FIXED_GRIDS.get(kind, grid), name=name)
            for _ in range(results)
        ]
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        if options is not None:
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
            operator.builtinOptions = options
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs[0] if results == 1 else outputs

    def dense(self, x, weights, bias=None, activation=NONE, keep_axes=False, **result):
        stored = self.weights(weights)
        operands = x, stored, -1 if bias is None else self.bias(bias, x, stored)
        options = schema.FullyConnectedOptionsT(activation, keepNumDims=keep_axes)
        return self.op("FULLY_CONNECTED", *operands, options=options, **result)

    def conv(self, x, *shape, stride=(1, 1), dilation=(1, 1), padding=SAME, activation=NONE):
        filters = self.weights(self.random(*shape) / np.sqrt(np.prod(shape[1:])))
        options = schema.Conv2DOptionsT(padding, *stride, activation, *dilation)
        bias = self.bias(self.random(shape[0]) / 4, x, filters)
        return self.op("CONV_2D", x, filters, bias, options=options)

    def softmax(self, x, beta=1.0, name=None):
        return self.op("SOFTMAX", x, options=schema.SoftmaxOptionsT(beta), name=name)

    def save(self, path, *outputs):
        """Write the file, with the shapes that LiteRT computes for its tensors."""
        self.graph.outputs = list(outputs)
        interpreter = Interpreter(
            model_content=self.packed(),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        interpreter.allocate_tensors()
        for entry in interpreter.get_input_details():
            interpreter.set_tensor(entry["index"], np.ones(entry["shape"], entry["dtype"]))
        interpreter.invoke()
        for operator in self.graph.operators:
            for index in operator.outputs:
                self.graph.tensors[index].shape = list(interpreter.get_tensor(index).shape)
        path.write_bytes(self.packed())
        return path

    def packed(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _operand(self, operand):
        if isinstance(operand, np.ndarray) and operand.dtype.kind == "f":
            return self.activation(operand.shape, values=operand.astype(np.float32))
        if isinstance(operand, int):
            return operand
        return self.tensor(np.shape(operand), "int32", np.array(operand, np.int32))


def small_cnn(path, form="float32", pixels=(0, 1)):
    """Write a classifier of 8x8x3 pictures, whose input has the range `pixels`.

    Its float and its quantised forms are made from the same weights.
    """
    model, (black, white) = Model(form), pixels
    scale = (white - black) / 255
    x = model.input(1, 8, 8, 3, grid=(scale, round(-128 - black / scale)))
    filters = model.random(6, 3, 3, 3) / (white - black)
    bias = -filters.sum((1, 2, 3)) * (black + white) / 2
    stored = model.weights(filters)
    options = schema.Conv2DOptionsT(VALID, 1, 1, RELU)
    x = model.op("CONV_2D", x, stored, model.bias(bias, x, stored), options=options)
    x = model.conv(x, 4, 3, 3, 6, stride=(2, 2), activation=RELU6)
    weights = model.random(4, 36) / 2
    logits = model.dense(x, weights - weights.mean(1, keepdims=True), np.zeros(4), grid=(1 / 8, 0))
    return model.save(path, model.softmax(logits, name="probabilities"))


def run_in_litert(path, *inputs):
    """Return the first output for each row. The inputs are stored as they are, without scaling."""
    interpreter = Interpreter(model_path=str(path))
    interpreter.allocate_tensors()
    rows = []
    for values in zip(*inputs, strict=True):
        interpreter.reset_all_variables()
        for entry, value in zip(interpreter.get_input_details(), values, strict=True):
            stored = np.asarray(value).reshape(entry["shape"]).astype(entry["dtype"])
            interpreter.set_tensor(entry["index"], stored)
        interpreter.invoke()
        rows.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).ravel())
    return np.array(rows)
