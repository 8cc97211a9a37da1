"""The state of a training, in a file from which it goes on."""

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

FILE_NAME = "checkpoint.safetensors"
MODEL_NAMES = "model.onnx", "weights.safetensors", "model"
"""The places beside the checkpoint where the trained model may be written."""
MOMENTS = "step", "exp_avg", "exp_avg_sq"


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    job: dict[str, str]
    """What must be the same when it is resumed, by its name in a message."""

    def write(self, optimiser: torch.optim.Adam, steps: int, seconds: float) -> None:
        tensors: dict[str, Tensor] = {}
        for index, own in enumerate(_parameters(optimiser)):
            parts = {"value": own, **optimiser.state.get(own, {})}
            tensors |= {
                f"{index}.{key}": part.detach().cpu().contiguous() for key, part in parts.items()
            }
        written = self._read()[1].get("written") if self.file.exists() else "{}"
        progress = json.dumps([steps, seconds])
        metadata = {"progress": progress, "written": written or json.dumps(self._model_files())}
        self._save(tensors, self.job | metadata)

    def record_model(self) -> None:
        """Note the files of the model that has just been written, which a resumed run replaces."""
        if self.file.exists():
            tensors, metadata = self._read()
            self._save(tensors, metadata | {"written": json.dumps(self._model_files())})

    def check(self) -> None:
        stored = self._read()[1] if self.file.exists() else self.job
        for what in (what for what in self.job if stored.get(what) != self.job[what]):
            raise InputError(
                f"{self.file} was made with another {what}, so it cannot be resumed.\n"
                "Repeat the first run's arguments, or choose another --out."
            )

    def foreign_files(self) -> list[Path]:
        """Return the files in the trained model's place that this training did not write."""
        written = self._read()[1].get("written") if self.file.exists() else "{}"
        if written is None:  # An earlier release kept no list, and wrote its model there.
            return []
        digests = json.loads(written)
        return [
            self.file.parent / name
            for name, digest in self._model_files().items()
            if digests.get(name) != digest
        ]

    def restore(self, optimiser: torch.optim.Adam) -> tuple[int, float]:
        """The steps and seconds so far."""
        if not self.file.exists():
            return 0, 0.0
        tensors, stored = self._read()
        state: dict[int, Any] = {}
        for index, own in enumerate(_parameters(optimiser)):
            own.detach().copy_(tensors[f"{index}.value"])
            if f"{index}.step" in tensors:
                state[index] = {key: tensors[f"{index}.{key}"] for key in MOMENTS}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        steps, seconds = json.loads(stored["progress"])
        return steps, seconds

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
        draft = self.file.with_suffix(".new")
        draft.write_bytes(save(tensors, metadata))
        draft.replace(self.file)

    def _read(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        try:
            with safe_open(self.file, "pt") as content:
                return {
                    key: content.get_tensor(key) for key in content.offset_keys()
                }, content.metadata() or {}
        except SafetensorError as error:
            raise InputError(
                f"{self.file} is damaged ({first_line(error)}).\nChoose another --out."
            ) from None


def _parameters(optimiser: torch.optim.Adam) -> list[Tensor]:
    return list(optimiser.param_groups[0]["params"])
