"""A tiny embedding model, with pictures of a few identities and a search by plain loops."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.networks import to_onnx

SIDE = 8
SHAPE = 3, SIDE, SIDE
NAMES = ("ada", "ben", "cleo", "dev")


def embedder(width: int = 6, seed: int = 0) -> nn.Module:
    """Return a ReLU network from pictures of shape (3, 8, 8) to embeddings of this width."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        first, last = nn.Linear(3 * SIDE * SIDE, 24), nn.Linear(24, width, bias=False)
    with torch.no_grad():
        # Grey becomes zero, and opposite neurons cancel, so the embeddings point in all directions.
        first.bias.copy_(-first.weight.sum(1) / 2)
        last.weight -= last.weight.mean(1, keepdim=True)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), last).eval()


def tiny_embedder(each: int = 4) -> tuple[nn.Module, np.ndarray, np.ndarray]:
    """Return the model, 8-bit pictures of shape (N, 3, 8, 8), and the identity in each."""
    rng = np.random.default_rng(0)
    faces = rng.uniform(60, 195, (len(NAMES), 3, SIDE, SIDE))
    labels = np.arange(len(NAMES)).repeat(each)
    pictures = faces[labels] + rng.normal(0, 18, (len(labels), 3, SIDE, SIDE))
    return embedder(), pictures.round().clip(0, 255).astype(np.uint8), labels


def write_tiny_embedder(folder: Path, each: int = 4) -> tuple[Path, Path]:
    """Write `embedder.onnx`, and `faces` with a folder of PNG files for each identity."""
    model, pictures, labels = tiny_embedder(each)
    for row, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        file = folder / "faces" / NAMES[label] / f"{row:03}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.transpose(1, 2, 0)).save(file)
    return to_onnx(model, folder / "embedder.onnx", SHAPE), folder / "faces"


def embed(model: nn.Module, inputs: np.ndarray) -> np.ndarray:
    """Return embeddings of unit length, for 8-bit pictures or for pixels from 0 to 1."""
    pixels = inputs / 255 if inputs.dtype == np.uint8 else inputs
    with torch.no_grad():
        vectors = model(torch.tensor(pixels, dtype=torch.float32)).double().numpy()
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def nearest(query: np.ndarray, gallery: np.ndarray, own_row: int) -> int:
    """Return the row of the gallery that is most similar to a query, apart from its own."""
    others = [row for row in range(len(gallery)) if row != own_row]
    return max(others, key=lambda row: query @ gallery[row])
