"""Loading a Hugging Face model and its processor, without running its code unless it is trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from deepwitness.core.errors import InputError, extra, first_line, untrusted


def download(
    name: str, trust: bool, model_class: str, processor_class: str = "", **arguments: Any
) -> tuple[Any, Any]:
    """Return a model and any processor, loaded by the Transformers classes with these names.

    Only with `trust` may the model run code of its own, or have pickled weights. The further
    `arguments` go to its `from_pretrained`.
    """
    with quiet_transformers(name) as transformers:
        try:
            model, report = getattr(transformers, model_class).from_pretrained(
                name,
                trust_remote_code=trust,
                use_safetensors=None if trust else True,
                # The configuration could otherwise name a kernel to download.
                attn_implementation="eager",
                dtype=torch.float32,
                output_loading_info=True,
                **arguments,
            )
            processor = None
            if processor_class:
                processors = getattr(transformers, processor_class)
                processor = processors.from_pretrained(name, trust_remote_code=trust)
        except Exception as error:  # Transformers, the hub and the network each have their own.
            raise _loading_error(name, error, "Image" in processor_class) from None
    # These weights serve only in training, or for a pooled output that nothing here reads.
    unused = ["masked_spec_embed"]
    if model_class == "AutoModel":
        unused.append("pooler")
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if not any(word in key for word in unused)]:
        raise InputError(
            f"{name} has no trained weights for {', '.join(needed[:3])}, so it would guess.\n"
            "Give a model that was trained to classify images, texts or audio, or to transcribe."
        )
    # The unused weights were filled at random, which would give each load another fingerprint.
    for key in missing:
        model.state_dict()[key].zero_()
    return model, processor


def load_part(folder: str, class_name: str, trust: bool) -> Any:
    """Return a model's configuration, processor or tokenizer, loaded by the class of this name."""
    with quiet_transformers(folder) as transformers:
        try:
            return getattr(transformers, class_name).from_pretrained(
                folder, trust_remote_code=trust
            )
        except Exception as error:  # Transformers has errors of many kinds.
            if "trust_remote_code" in str(error):
                raise _loading_error(folder, error, False) from None
            cause = first_line(error).partition(". ")[0]  # The rest may list every known model.
            raise InputError(
                f"{class_name} cannot read the configuration in {folder} ({cause}).\n"
                "Write it again with save_pretrained."
            ) from None


def _loading_error(name: str, error: Exception, for_images: bool) -> InputError:
    folder = Path(name)
    if "trust_remote_code" in str(error):
        return untrusted(name, "comes with code of its own", "Choose another model")
    if "safetensors" in str(error) and any(folder.glob("pytorch_model*.bin")):
        return untrusted(name, "has only pickled weights", "Save them as safetensors")
    if for_images and folder.is_dir() and not any(folder.glob("*processor_config.json")):
        return InputError(
            f"{name} has no image processor, so the model's size and normalisation are not "
            "known.\nSave it there too: processor.save_pretrained(folder)."
        )
    return InputError(
        f"{name} cannot be loaded as a Hugging Face "
        f"{'image model' if for_images else 'model'} ({first_line(error)}).\n"
        "Check the name, or the path if it is meant to be a file."
    )


@contextmanager
def quiet_transformers(name: str) -> Iterator[Any]:
    """Yield the `transformers` package, with its warnings and progress bars turned off."""
    with extra("huggingface", f"the Hugging Face model {name}"):
        import transformers
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
