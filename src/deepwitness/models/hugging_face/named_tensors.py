"""A Hugging Face model that gets its tensors from the data by name, without any processor."""

from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.hugging_face.hub import quiet_transformers
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import Source
from deepwitness.models.source_traits import Origin


class NamedTensorModel(TorchModule):
    kind = "huggingface"

    def __init__(self, name: str, model: Any, output: str | None) -> None:
        super().__init__(model.eval(), output)
        self.name = name
        self.only_regresses = self.declared_task == "regression"

    def expect(self, medium: str | None) -> None:
        """Refuse texts and audio. `medium` is None for all other data."""
        if medium is not None:
            raise InputError(
                f"{self.name} gets its tensors from the data by name, and the data is {medium}.\n"
                "Give what its processor makes as an .npz file. A classifier takes texts or "
                "recordings themselves if you leave --input out."
            )

    def prepare(self, preprocessing: Preprocessing) -> None:
        self.lacks_processor = self.input_name == "pixel_values" and not preprocessing.normalises

    def save(self, folder: Path) -> tuple[Path, Source]:
        path = folder / "model"
        model: Any = self._module
        with quiet_transformers(self.name):
            model.save_pretrained(path)
        self.origin = Origin(str(path.resolve()), output=self.origin.output)
        return path, self
