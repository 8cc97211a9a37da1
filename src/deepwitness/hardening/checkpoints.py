"""The file that holds the weights and the optimiser's state, so that a training can be resumed."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from deepwitness.core.errors import InputError, first_line
from deepwitness.models.hugging_face.repository import CONFIG, PROCESSOR_FILES

FILE_NAME = "checkpoint.safetensors"
MODEL_NAMES = "model.onnx", "weights.safetensors", "model", CONFIG, *PROCESSOR_FILES
"""The places beside the checkpoint where the trained model and its configuration may be written."""
ADAM_STATE = "step", "exp_avg", "exp_avg_sq"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file. It also lists the model files that its training wrote beside it, so that a
    resumed run replaces no others."""

    file: Path
    job: dict[str, str]
    """The settings that must not change on resuming, by the name that an error shows."""

    def write(self, optimiser: torch.optim.Adam, steps: int, seconds: float) -> None:
        tensors: dict[str, Tensor] = {}
        for index, parameter in enumerate(_parameters(optimiser)):
            for key, tensor in {"value": parameter, **optimiser.state.get(parameter, {})}.items():
                tensors[f"{index}.{key}"] = tensor.detach().cpu().contiguous()
        # A checkpoint of an earlier release has no list, so the files beside it count as its own.
        written = self._written_files() or json.dumps(self._model_files())
        progress = json.dumps([steps, seconds])
        self._save(tensors, self.job | {"progress": progress, "written": written})

    def record_model(self) -> None:
        """Note the files of the model that has just been written, which a resumed run replaces."""
        if self.file.exists():
            tensors, metadata = self._read()
            self._save(tensors, metadata | {"written": json.dumps(self._model_files())})

    def check(self) -> None:
        """Refuse to resume a checkpoint that another job has made."""
        stored = self._read()[1] if self.file.exists() else self.job
        for setting, value in self.job.items():
            if stored.get(setting) != value:
                raise InputError(
                    f"{self.file} was made with another {setting}, so it cannot be resumed.\n"
                    "Repeat the first run's arguments, or choose another --out."
                )

    def foreign_files(self) -> list[Path]:
        """Return the files in the trained model's place that this training did not write."""
        written = self._written_files()
        if written is None:  # An earlier release kept no list, and wrote its model there.
            return []
        digests = json.loads(written)
        return [
            self.file.parent / name
            for name, digest in self._model_files().items()
            if digests.get(name) != digest
        ]

    def restore(self, optimiser: torch.optim.Adam) -> tuple[int, float]:
        """Load the weights and the optimiser's state, and return the steps and seconds so far."""
        if not self.file.exists():
            return 0, 0.0
        tensors, stored = self._read()
        state: dict[int, Any] = {}
        for index, parameter in enumerate(_parameters(optimiser)):
            parameter.detach().copy_(tensors[f"{index}.value"])
            if f"{index}.step" in tensors:
                state[index] = {key: tensors[f"{index}.{key}"] for key in ADAM_STATE}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        steps, seconds = json.loads(stored["progress"])
        return steps, seconds

    def _written_files(self) -> str | None:
        """Return the stored digests of the model files that this training wrote, as JSON."""
        return self._read()[1].get("written") if self.file.exists() else "{}"

    def _model_files(self) -> dict[str, str]:
        """Return the SHA-256 of each file in the trained model's place, by its relative path."""
        folder, digests = self.file.parent, {}
        for name in MODEL_NAMES:
            for file in filter(Path.is_file, [folder / name, *folder.glob(f"{name}/*")]):
                with file.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                digests[file.relative_to(folder).as_posix()] = digest
        return digests

    def _save(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        """Replace the file in one step, so that an interruption leaves the old one whole."""
        draft = self.file.with_suffix(".new")
        draft.write_bytes(save(tensors, metadata))
        draft.replace(self.file)

    def _read(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        try:
            with safe_open(self.file, "pt") as content:
                tensors = {key: content.get_tensor(key) for key in content.offset_keys()}
                return tensors, content.metadata() or {}
        except SafetensorError as error:
            raise InputError(
                f"{self.file} is damaged ({first_line(error)}).\nChoose another --out."
            ) from None


def _parameters(optimiser: torch.optim.Adam) -> list[Tensor]:
    return list(optimiser.param_groups[0]["params"])
