"""How many CIFAR-10 pictures `audit` and `verify` certify for resnet_2b, beside plain CROWN."""

import tempfile

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

import deepwitness
from benchmarks.measuring import DATA, timed
from benchmarks.running import exit_if_wrong, paragraph, percent, row, sized

MODEL = DATA / "vnncomp2021" / "cifar10_resnet" / "resnet_2b.onnx"
PICTURES = DATA / "cifar10" / "test_first1000.npz"
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
COUNT, RADIUS = sized(100, 3), 2 / 255


class PlainCrown:
    """CROWN as Zhang et al. (2018) state it, in float32 and with none of our code.

    Every neuron gets its bounds from a backward pass, and no rounding is allowed for.
    """

    def __init__(self) -> None:
        graph = onnx.load(MODEL).graph
        self.constants = {
            constant.name: torch.tensor(onnx.numpy_helper.to_array(constant))
            for constant in graph.initializer
        }
        self.nodes, self.input, self.output = graph.node, graph.input[0].name, graph.output[0].name
        self.shapes = {
            name: value.shape[1:] for name, value in self.run(torch.zeros(1, 3, 32, 32)).items()
        }

    def run(self, inputs: Tensor) -> dict[str, Tensor]:
        values = {self.input: inputs}
        for node in self.nodes:
            operands = [(self.constants | values)[name] for name in node.input]
            if node.op_type == "Conv":
                result = functional.conv2d(*operands, **_geometry(node))
            else:
                flatten, relu = torch.nn.Flatten(), torch.relu
                kinds = {
                    "Gemm": functional.linear,
                    "Add": torch.add,
                    "Relu": relu,
                    "Flatten": flatten,
                }
                result = kinds[node.op_type](*operands)
            values[node.output[0]] = result
        return values

    def certifies(self, lower: Tensor, upper: Tensor, label: int) -> bool:
        bounds = {self.input: (lower, upper)}
        for name in (node.input[0] for node in self.nodes if node.op_type == "Relu"):
            neurons = torch.eye(self.shapes[name].numel()).view(-1, *self.shapes[name])
            low, high = (
                sign
                * torch.cat(
                    [self.highest(name, sign * rows, bounds) for rows in neurons.split(128)]
                )
                for sign in (-1, 1)
            )
            bounds[name] = low.view(self.shapes[name]), high.view(self.shapes[name])
        classes = torch.eye(10)
        rivals = classes[torch.arange(10) != label] - classes[label]
        return bool((self.highest(self.output, rivals, bounds) < 0).all())

    def highest(self, name: str, rows: Tensor, bounds: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        """Return an upper bound on each row of weights on the named value."""
        weights, offsets = {name: rows}, torch.zeros(len(rows))
        for node in reversed(self.nodes):
            if (weight := weights.pop(node.output[0], None)) is None:
                continue
            first = node.input[0]
            shape = len(rows), *self.shapes[first]
            if node.op_type == "Relu":
                low, high = bounds[first]
                chord = (high.relu() / (high.relu() + (-low).relu())).nan_to_num()
                offsets += weight.relu().flatten(1) @ (chord * (-low).relu()).flatten()
                weight = weight * torch.where(weight > 0, chord, (high > -low).float())
            elif node.op_type == "Conv":
                kernel, bias = (self.constants[constant] for constant in node.input[1:])
                offsets += weight.sum((2, 3)) @ bias
                weight = torch.nn.grad.conv2d_input(shape, kernel, weight, **_geometry(node))
            elif node.op_type == "Gemm":
                matrix, bias = (self.constants[constant] for constant in node.input[1:])
                weight, offsets = weight @ matrix, offsets + weight @ bias
            for operand in node.input if node.op_type == "Add" else [first]:
                weights[operand] = weights.get(operand, 0) + weight.reshape(shape)
        slope, (lower, upper) = weights[self.input].flatten(1), bounds[self.input]
        return offsets + slope.relu() @ upper.flatten() - (-slope).relu() @ lower.flatten()


def _geometry(node: onnx.NodeProto) -> dict[str, list[int]]:
    attributes = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    return {"stride": attributes["strides"], "padding": attributes["pads"][:2]}


def normalised(pictures: Tensor) -> Tensor:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    return (pictures.clamp(0, 1) - mean) / std


@torch.no_grad()
def by_plain_crown() -> tuple[int, set[int]]:
    """Return the number of correct pictures, and the rows that are certified."""
    with np.load(PICTURES) as file:
        pictures, labels = torch.tensor(file["x"][:COUNT]).movedim(-1, 1) / 255, file["y"][:COUNT]
    crown = PlainCrown()
    answers = crown.run(normalised(pictures))[crown.output].argmax(1).numpy()
    correct = np.flatnonzero(answers == labels).tolist()
    lower, upper = normalised(pictures - RADIUS), normalised(pictures + RADIUS)
    return len(correct), {i for i in correct if crown.certifies(lower[i], upper[i], int(labels[i]))}


def main() -> None:
    paragraph(
        f"The first {COUNT} CIFAR-10 test pictures have a radius of 2/255. `audit` and `verify` "
        f"run with their defaults, on {torch.get_num_threads()} threads."
    )
    row("method", "correct", "without a failure", "certified", "of the correct ones", "time")
    (correct, certified), seconds = timed(by_plain_crown)
    share = percent(len(certified) / correct, 0)
    row("plain CROWN", correct, "", len(certified), share, f"{seconds:.0f} s")
    options = {"mean": MEAN, "std": STD, "first": COUNT, "budget": sized(None, 5)}
    for command in deepwitness.audit, deepwitness.verify:
        with tempfile.TemporaryDirectory() as out:
            result, seconds = timed(command, MODEL, PICTURES, "2/255", out=out, **options)
        is_audit = command is deepwitness.audit
        unbroken = result.robust if is_audit else COUNT - result.verdicts.count("falsified")
        share = percent(result.proved / correct, 0)
        row(f"`{command.__name__}`", correct, unbroken, result.proved, share, f"{seconds:.0f} s")
    wrong = [i for i in sorted(certified) if result.verdicts[i] == "falsified"]
    exit_if_wrong([f"Plain CROWN certifies picture {i}, which `verify` falsifies." for i in wrong])


if __name__ == "__main__":
    main()
