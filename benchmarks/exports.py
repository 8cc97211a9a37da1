"""Published models as Hugging Face folders and as ONNX exports, which must agree."""

import statistics
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

import deepwitness
from benchmarks.measuring import DATA, timed
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from deepwitness.core.batch import Batch
from deepwitness.models.loader import load_model

PICTURES, SENTENCES = sized(3, 1), sized(12, 2)
AUDIT_SECONDS = sized(5, 1)
ROUNDS = sized(5, 1)
"""How often each form's pass is timed, in turns."""
COVERAGE_SLACK = 1e-3
"""The share of neurons that rounding may put on either side of the threshold."""


@dataclass(frozen=True)
class Subject:
    name: str
    takes_text: bool = False

    @property
    def data(self) -> tuple[Path, dict]:
        if self.takes_text:
            return DATA / "sst2" / "dev.tsv", {"first": SENTENCES}
        return DATA / "imagenet", {"first": PICTURES, "classes": DATA / "imagenet_synsets.txt"}


SUBJECTS = (
    Subject("microsoft/resnet-50"),
    Subject("google/vit-base-patch16-224"),
    Subject("distilbert/distilbert-base-uncased-finetuned-sst-2-english", takes_text=True),
)


def export(model: torch.nn.Module, inputs: dict[str, Tensor], file: Path) -> Path:
    """Export a model with PyTorch's default exporter, with a free batch and number of tokens."""
    free_axes = {0: "batch", 1: "tokens"} if "attention_mask" in inputs else {0: "batch"}
    file.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            kwargs=inputs,
            f=file,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_shapes=dict.fromkeys(inputs, free_axes),
            verbose=False,
        )
    return file


def save_both_forms(subject: Subject, root: Path) -> tuple[float, float]:
    """Write the folders `PyTorch` and `ONNX`. Return the seconds of a pass in each form."""
    if subject.takes_text:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(subject.name)
        processor = transformers.AutoTokenizer.from_pretrained(subject.name)
        tokens = processor(["a fine film " * 10] * 8, return_tensors="pt")
        inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(subject.name)
        processor = transformers.AutoImageProcessor.from_pretrained(subject.name)
        inputs = {"pixel_values": torch.rand(2, 3, 224, 224)}
    model.eval().requires_grad_(False).save_pretrained(root / "PyTorch")
    file = export(model, inputs, root / "ONNX" / "model.onnx")
    for form in ("PyTorch", "ONNX"):
        model.config.save_pretrained(root / form)
        processor.save_pretrained(root / form)
    if subject.takes_text:  # Token ids have no gradient, so the pass starts at the embeddings.
        inputs = {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")), **inputs}
        file = export(model, inputs, root / "embedded" / "model.onnx")
    return times_of_a_pass(model, file, inputs)


def times_of_a_pass(
    module: torch.nn.Module, file: Path, inputs: dict[str, Tensor]
) -> tuple[float, float]:
    """Return the seconds for the gradient of the first input: in the bare module, and in ours."""
    (name, varied), *others = inputs.items()
    context = dict(others)
    loaded = load_model(file, tuple(varied.shape[1:]), samples=Batch(varied, context))

    def gradient(scores_of: Callable[[Tensor], Tensor]) -> None:
        points = varied.clone().requires_grad_()
        torch.autograd.grad(scores_of(points)[:, 0].sum(), points)

    forms = (
        lambda points: module(**{name: points}, **context).logits,
        lambda points: loaded.scores(Batch(points, context)),
    )
    rounds = [[timed(gradient, form)[1] for form in forms] for _ in range(ROUNDS + 1)]
    original, exported = map(statistics.median, zip(*rounds[1:], strict=True))
    return original, exported


def findings(subject: Subject, folder: Path) -> dict:
    """Run the four commands on one form of a model."""
    data, options = subject.data
    eps = 1 if subject.takes_text else "1/255"
    effort = {"queries": 60} if subject.takes_text else {"attack": "pgd:steps=3"}
    with tempfile.TemporaryDirectory() as out:
        inspected = deepwitness.inspect(folder, data, **options)
        covered = deepwitness.cover(folder, data, **options, out=f"{out}/cover")
        attacked = deepwitness.attack(folder, data, eps, **options, **effort, out=f"{out}/attack")
        audited = deepwitness.audit(
            folder, data, eps, **options, budget=AUDIT_SECONDS, out=f"{out}/audit"
        )
    return {
        "correct": (inspected.correct, attacked.correct, audited.correct),
        "layers": [layer.neurons for layer in inspected.layers],
        "covered": covered.criteria["nc"].covered,
        "broken": sorted(entry.row for entry in attacked.breaks),
        "inputs": inspected.inputs,
    }


def disagreements(name: str, original: dict, exported: dict) -> list[str]:
    differing = [key for key in ("correct", "layers", "broken") if original[key] != exported[key]]
    if abs(original["covered"] - exported["covered"]) > COVERAGE_SLACK * sum(original["layers"]):
        differing.append("covered")
    return [
        f"The forms of {name} differ in `{key}`: {original[key]} and {exported[key]}."
        for key in differing
    ]


def main(subjects: tuple[Subject, ...] = SUBJECTS) -> None:
    problems, passes = [], {}
    row("model", "form", "correct", "neurons", "covered", "broken by `attack`", "four commands")
    for subject in subjects:
        with tempfile.TemporaryDirectory() as root:
            passes[subject.name] = save_both_forms(subject, Path(root))
            results = []
            for form in ("PyTorch", "ONNX"):
                found, seconds = timed(findings, subject, Path(root, form))
                correct = f"{found['correct'][0]} of {found['inputs']}"
                counts = f"{sum(found['layers']):,}", f"{found['covered']:,}", len(found["broken"])
                row(subject.name, form, correct, *counts, f"{seconds:.0f} s")
                results.append(found)
        problems += disagreements(subject.name, *results)
    paragraph(f"A forward and backward pass takes this long, on {torch.get_num_threads()} threads.")
    row("model", "original module", "ONNX form", "ratio")
    for name, (original, exported) in passes.items():
        row(name, f"{original:.3f} s", f"{exported:.3f} s", f"{exported / original:.2f}")
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
