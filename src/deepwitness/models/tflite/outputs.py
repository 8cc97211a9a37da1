"""What a TFLite model's last operators say about the meaning of its outputs.

A *link* is the softmax, log-softmax or sigmoid that a model ends in.
"""

from dataclasses import dataclass

from deepwitness.models.outputs import choose_output
from deepwitness.models.tflite.layers import CONVERSIONS
from deepwitness.models.tflite.moves import RESHAPES
from deepwitness.models.tflite.reader import Network, Operator

_LINKS = {"SOFTMAX": "softmax", "LOG_SOFTMAX": "log_softmax", "LOGISTIC": "sigmoid"}
_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL")


@dataclass(frozen=True)
class Ending:
    """How a model makes one of its outputs."""

    operator: str | None
    """The last operator that does more than reshape or convert."""
    link: str | None
    output_step: float | None
    """The distance between neighbouring values of the output, if it is quantised."""
    score_step: float | None
    """The quantisation step before the link, or without a link that of the output."""


def ending_of(network: Network, output: int) -> Ending:
    """Return how the model makes the tensor with the index `output`."""
    last, output_step = _traced_back(network, output)
    if last is None or last.name not in _LINKS:
        return Ending(last.name if last else None, None, output_step, output_step)
    _, step = _traced_back(network, last.inputs[0])
    gain = getattr(last.options, "beta", 1.0)
    return Ending(last.name, _LINKS[last.name], output_step, step and step * gain)


def choose_scores(network: Network, wanted: str | None) -> tuple[str, list[str]]:
    """Return the name of the wanted output or else of the scores, and a note on the choice."""
    outputs = {name: network.tensors[index] for name, index in network.outputs.items()}
    if wanted is not None:
        return choose_output(network.name, outputs, wanted)
    # Neither a label nor the features that a further layer reads are the scores.
    layers = [op.outputs[0] for op in network.operators if op.name in _LAYERS]
    features = {index for op in network.operators_for(*layers) for index in op.inputs}

    def rank(name: str) -> tuple[bool, bool]:
        last, _ = _traced_back(network, network.outputs[name])
        is_label = last is not None and last.name == "ARG_MAX"
        return last is not None and last.outputs[0] in features, is_label

    return choose_output(network.name, {n: outputs[n] for n in sorted(outputs, key=rank)}, None)


def _traced_back(network: Network, tensor: int) -> tuple[Operator | None, float | None]:
    """Follow a tensor back through reshapes and conversions.

    Return the operator that has computed it, and the coarsest quantisation step on the way.
    """
    steps, last = [network.tensors[tensor].step], None
    for operator in reversed(network.operators):
        if tensor in operator.outputs:
            if operator.name not in (*RESHAPES, *CONVERSIONS):
                last = operator
                break
            tensor = operator.inputs[0]
            steps.append(network.tensors[tensor].step)
    return last, max(filter(None, steps), default=None)
