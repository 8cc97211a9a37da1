"""The result of `harden`."""

from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.results.base import Result


@dataclass(frozen=True, kw_only=True)
class Standing:
    """How a model does on the held-out data."""

    inputs: int
    correct: int
    attacked: int
    """How many inputs were drawn for the fields below, which are those of `AttackResult`."""
    robust: int
    withstood: int
    unattacked: int = 0
    interval: list[float]
    proved: int
    suite: Path


@dataclass(frozen=True, kw_only=True)
class HardenResult(Result):
    """A retrained model, and its comparison with the original."""

    model: Path
    """The new model: an ONNX file, a state dict as safetensors, or a Hugging Face folder."""
    method: str
    radius: float
    before: Standing
    after: Standing
    replaced: int
    """How many training inputs were replaced by stored failures."""
    steps: int
    training_seconds: float
    stop_reason: str
    notes: list[str]
