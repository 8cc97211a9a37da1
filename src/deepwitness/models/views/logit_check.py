"""Comparing a graph with the original model before their last softmax or sigmoid.

A saturated softmax gives the same probabilities for very different logits, so equal outputs do not
show that a model was imported correctly.

The *probes* are a few of the user's inputs, and the *link* is that softmax or sigmoid.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.models.source import Source, ViewError
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.links import LINKS

SMALLEST_SOFTMAX = 1e-30
"""A probability above this has not underflowed, so its logarithm gives the logit back."""
SMALLEST_SIGMOID = 0.01
"""Runtimes compute a sigmoid only to an absolute accuracy, so this is the least distance from 0
and from 1 at which it gives the logit back."""


def check_logits(model: GraphModel, probes: Batch, outputs: Array, tolerance: float) -> None:
    """Raise `ViewError` if the graph's logits differ from those of the original.

    `outputs` are the original's for the `probes`. `tolerance` is a share of the logits' size.
    """
    if model.keeps_link or model.link not in ("softmax", "sigmoid"):
        return
    results = [model.graph(batch.inputs) for batch in probes.split(model.batch_size)]
    logits = torch.cat(results).double().numpy()
    recovered = _logits_from_outputs(outputs, model.link, logits)
    _require_agreement(model, logits, recovered, tolerance)
    if np.isnan(recovered).any():
        prepared = probes.with_inputs(torch.from_numpy(model.preprocessing(probes.inputs.numpy())))
        _require_agreement(
            model, logits, _watched_logits(model.source, prepared, model.link), tolerance
        )


def _logits_from_outputs(outputs: Array, link: str, graph_logits: Array) -> Array:
    """Return the logits that the probabilities still show, and NaN for the others."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logarithms = np.log(outputs)
        if link == "sigmoid":
            readable = np.minimum(outputs, 1 - outputs) > SMALLEST_SIGMOID
            return np.where(readable, logarithms - np.log1p(-outputs), np.nan)
        # A softmax does not show a shift that all logits share.
        shift = graph_logits.max(1, keepdims=True) - logarithms.max(1, keepdims=True)
        return np.where(outputs > SMALLEST_SOFTMAX, logarithms + shift, np.nan)


def _watched_logits(source: Source, probes: Batch, link: str) -> Array:
    """Run the model in its own runtime, and return what enters its last softmax or sigmoid."""
    batches = []
    for rows, count in source.calls(len(probes)):
        seen: list[Tensor] = []
        with torch.no_grad():
            batch = probes[rows]
            outputs = source.tap(batch, lambda _, values, seen=seen: seen.append(values), False)  # type: ignore[misc]
        outputs = outputs.cpu()
        candidates = [
            values.reshape(outputs.shape).cpu().double()
            for values in seen
            if values.numel() == outputs.numel()
        ]
        matching = [
            logits
            for logits in candidates
            if torch.allclose(LINKS[link](logits), outputs.double(), atol=1e-2, equal_nan=True)
        ]
        if not matching:
            raise ViewError(f"does not show what enters its last {link}")
        batches.append(matching[-1][:count])
    return torch.cat(batches).numpy()


def _require_agreement(model: GraphModel, logits: Array, original: Array, tolerance: float) -> None:
    """Raise `ViewError` if the graph's logits differ from those of the original that are known."""
    # The two leading logits set the scale, because a masked class has a huge negative one.
    scale = np.abs(np.sort(np.nan_to_num(logits, posinf=0, neginf=0), axis=1)[:, -2:]).max(1).mean()
    known = np.isfinite(original)
    logits, original = logits[known], original[known]
    if not np.allclose(logits, original, rtol=tolerance, atol=tolerance * scale + 1e-5):
        raise ViewError(
            f"differs from {model.source.runtime} by up to {np.abs(logits - original).max():.3g} "
            f"before its last {model.link}, as deepwitness's graph"
        )
