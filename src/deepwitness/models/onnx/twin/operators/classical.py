"""The differentiable operators of `ai.onnx.ml`, to which scikit-learn's models are exported."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def pick_features(x: Tensor, indices: Tensor) -> Tensor:
    picked = x.index_select(-1, indices.reshape(-1))
    return picked[None] if x.dim() == 1 else picked


@operator("ai.onnx.ml.Binarizer")
def binarise(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@operator("ai.onnx.ml.Scaler")
def standardise(
    x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Tensor:
    x = x.float()
    return (x - x.new_tensor(offset)) * x.new_tensor(scale)


@operator("ai.onnx.ml.Normalizer")
def normalise(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.float()
    if norm == "MAX":
        sizes = x.amax(-1, keepdim=True)
    else:
        sizes = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, keepdim=True)
    return x / (sizes + (sizes == 0))


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    x = x.float().reshape(-1, x.shape[-1])
    weight = x.new_tensor(coefficients).reshape(-1, x.shape[1])
    scores = functional.linear(x, weight, x.new_tensor(intercepts) if intercepts else None)
    if post_transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise UnsupportedFormError(f"with the transform {post_transform}")
    if post_transform == "SOFTMAX":
        return scores.softmax(1)
    return scores.sigmoid() if post_transform == "LOGISTIC" else scores


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor | None, Tensor]:
    """Return the labels, or None if they are names, and the scores."""
    scores = linear_regressor(
        x, coefficients=coefficients, intercepts=intercepts, post_transform=post_transform
    )
    if scores.shape[1] == 1:
        raise UnsupportedFormError("with one score for two classes")
    if not classlabels_ints:
        return None, scores
    return torch.tensor(classlabels_ints, device=x.device)[scores.argmax(1)], scores


@operator("ai.onnx.ml.ZipMap")
def name_scores(
    scores: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    """Return the scores in the order of their labels, in which ONNX Runtime's maps list them."""
    labels: Sequence[int | str] = classlabels_int64s or classlabels_strings
    order = sorted(range(len(labels)), key=labels.__getitem__)
    return scores[..., order]
