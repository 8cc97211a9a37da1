"""The device on which a model runs, and how many inputs fit into one of its batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.memory import MOST_HALVINGS, TooLittleMemoryError, free_bytes, lacks_memory

T = TypeVar("T")

NAMES = "auto", "cpu", "cuda", "mps"
CPU_VALUES = 2**23
"""The values that one batch may hold on a CPU. Beyond about this many, caches stop helping."""
MOST_VALUES = 2**31
"""The values that one batch may hold on an accelerator, however much memory it has. ResNet-50
computes about 2**25 for an input, and a small batch would leave a GPU idle."""
BYTES_PER_VALUE = 32
"""The memory for one value, including gradients and the accelerator's scratch space."""


@dataclass
class Device:
    """A choice of `--device`. Each process resolves the name for itself, so workers may differ."""

    name: str = "cpu"
    largest_batch: int | None = None
    """The most inputs in one pass. It is set once memory has run out."""
    most_inputs: float = math.inf
    """The most inputs in a batch that the time limit allows."""
    halvings: int = 0
    """How often memory has run out outside a forward pass, which halves every batch."""

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise unknown_name("device", str(self.name), NAMES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name, None, self.most_inputs)

    @cached_property
    def place(self) -> torch.device:
        """Return the PyTorch device that the name means in this process."""
        if self.name == "cpu":
            return torch.device("cpu")
        available = {
            "cuda": torch.cuda.is_available(),
            "mps": torch.mps.is_available(),
            "cpu": True,
        }
        name = next(filter(available.get, available)) if self.name == "auto" else self.name
        if not available[name]:
            raise InputError(
                f"PyTorch finds no {self.name} device here.\nPass --device cpu or auto."
            )
        if name != "cuda":
            return torch.device(name)
        # A plain "cuda" is unequal to every tensor's device, and each thread resolves it anew.
        return torch.device(name, torch.cuda.current_device())

    @property
    def home(self) -> torch.device:
        """Return where a run stores its inputs, neuron values and bounds.

        Regions and proofs need float64. MPS has none, so only the model's passes run there.
        """
        return torch.device("cpu") if self.place.type == "mps" else self.place

    @cached_property
    def batch_values(self) -> int:
        """Return how many values the layers may compute for one batch."""
        if self.place.type == "cpu":
            return CPU_VALUES
        if self.place.type == "cuda":
            # The driver counts as taken what PyTorch has kept from an earlier job of this process.
            kept = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
            free = torch.cuda.mem_get_info(self.place)[0] + kept
        else:
            free = torch.mps.recommended_max_memory()
        return int(min(free // BYTES_PER_VALUE, MOST_VALUES))

    def fitting(self, size: int) -> int:
        """Return a model's usual batch size, as the time limit and a lack of memory reduce it."""
        return max(int(min(size, self.most_inputs)) >> self.halvings, 1)

    def halve_batches(self, error: Exception) -> None:
        """Halve every batch if this error says that memory has run out, or else raise it again."""
        if not lacks_memory(error):
            raise error
        if self.halvings == MOST_HALVINGS:
            raise TooLittleMemoryError(self.place.type) from error
        self.halvings += 1
        torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what PyTorch keeps.

    def in_pieces(self, run: Callable[[Any], T], inputs: Any) -> list[T]:
        """Apply `run` to a batch, and return a list of the results for its pieces.

        The batch is one piece, unless memory runs out. The size of the pieces is then halved.
        """
        largest_before = self.largest_batch
        while True:
            size = min(len(inputs), self.largest_batch or len(inputs))
            try:
                if size == len(inputs):
                    return [run(inputs)]
                return [
                    _checkpointed(run, inputs[i : i + size]) for i in range(0, len(inputs), size)
                ]
            except (MemoryError, RuntimeError, InputError) as error:
                if not lacks_memory(error):
                    raise
            if size <= 1:
                # The pieces' results may be what has filled the memory. The caller then takes
                # smaller batches, which should not run one input at a time.
                self.largest_batch = largest_before
                raise TooLittleMemoryError(self.place.type)
            self.largest_batch = size // 2
            torch.cuda.empty_cache()


@cache
def host_values() -> float:
    """Return how many values fit into the host's memory that is free when this is first asked."""
    return free_bytes() / BYTES_PER_VALUE


def _checkpointed(run: Callable[[Any], T], inputs: Any) -> T:
    """Run one piece of a batch without keeping its intermediate values.

    The backward pass computes them again. Keeping them would use up the memory that splitting the
    batch saves.
    """
    varied = inputs.inputs if isinstance(inputs, Batch) else inputs
    if not (isinstance(varied, Tensor) and varied.requires_grad and torch.is_grad_enabled()):
        return run(inputs)
    with set_checkpoint_early_stop(False):
        result: T = checkpoint(run, inputs, use_reentrant=False)
    return result
