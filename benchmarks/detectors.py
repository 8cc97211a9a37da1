"""The mAP of two published detectors, beside independent pipelines, and in three label formats."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import deepwitness
from benchmarks.measuring import DATA, timed
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from deepwitness.models.hugging_face.timm_resnets import resnet
from tests import independent_detection as independent

PICTURES = DATA / "coco" / "json" / "val2017"
ANNOTATIONS = DATA / "coco" / "json" / "annotations" / "instances_val2017.json"
FASTEST_DET = DATA / "detectors" / "FastestDet.onnx"
FASTEST_DET_OPTIONS = {
    "boxes": independent.decode_fastest_det,
    "channels": "bgr",
    "resize": "stretch",
    "classes": DATA / "detectors" / "coco.names",
}
DETR = "facebook/detr-resnet-50"
COUNT = sized(50, 2)
AGREEMENT = 0.01


class LastFeatures(torch.nn.Sequential):
    def forward(self, pictures: torch.Tensor) -> list[torch.Tensor]:
        return [super().forward(pictures)]


def published_detr() -> torch.nn.Module:
    """Return DETR on a ResNet with timm's own layers, whose weights need no other names."""
    config = transformers.AutoConfig.from_pretrained(DETR)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(DETR, config=config)
    prefix, stored = (
        "model.backbone.conv_encoder.model.",
        load_file(hf_hub_download(DETR, "model.safetensors")),
    )
    weights = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    head = {"fc.weight": torch.zeros(1, 2048), "fc.bias": torch.zeros(1)}
    model.model.backbone.model = LastFeatures(*list(resnet(weights | head))[:-2])
    return model.eval()


def write_labels(folder: Path) -> dict[str, Path]:
    """Write the labels in each format, without the crowds, which YOLO's cannot hold."""
    dataset = json.loads(ANNOTATIONS.read_text())
    dataset["annotations"] = [entry for entry in dataset["annotations"] if not entry["iscrowd"]]
    paths = {
        "COCO JSON": folder / "coco.json",
        "YOLO text": folder / "yolo",
        "Pascal VOC": folder / "voc",
    }
    paths["COCO JSON"].write_text(json.dumps(dataset))
    paths["YOLO text"].mkdir()
    paths["Pascal VOC"].mkdir()
    categories = sorted(entry["id"] for entry in dataset["categories"])
    names = FASTEST_DET_OPTIONS["classes"].read_text().splitlines()
    for picture in dataset["images"]:
        if not (folder / "pictures" / picture["file_name"]).exists():
            continue
        width, height, lines, objects = picture["width"], picture["height"], [], []
        for entry in dataset["annotations"]:
            if entry["image_id"] == picture["id"]:
                (x, y, w, h), index = entry["bbox"], categories.index(entry["category_id"])
                centred = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
                lines.append(" ".join(map(str, [index, *centred])))
                # VOC counts pixels from 1, and includes the last one.
                objects.append(
                    f"<object><name>{names[index]}</name><bndbox><xmin>{x + 1}</xmin>"
                    f"<ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
                    "</bndbox></object>"
                )
        stem = Path(picture["file_name"]).stem
        (paths["YOLO text"] / f"{stem}.txt").write_text("\n".join(lines))
        (paths["Pascal VOC"] / f"{stem}.xml").write_text(
            f"<annotation><filename>{picture['file_name']}</filename><size><width>{width}</width>"
            f"<height>{height}</height></size>{''.join(objects)}</annotation>"
        )
    return paths


def compare_pipelines(pictures: Path) -> list[str]:
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    jobs = {
        "FastestDet": (
            FASTEST_DET,
            FASTEST_DET_OPTIONS,
            independent.fastest_det(FASTEST_DET, ANNOTATIONS),
        ),
        "DETR": (DETR, {}, independent.transformers_detector(published_detr(), processor)),
    }
    problems = []
    row("detector", "pipeline", "mAP50", "mAP", "time")
    for name, (model, options, detect) in jobs.items():
        ours, seconds = timed(deepwitness.inspect, model, pictures, labels=ANNOTATIONS, **options)
        row(name, "`deepwitness inspect`", *figures(ours.metrics), f"{seconds:.1f} s")
        theirs, seconds = timed(independent.map_on_files, ANNOTATIONS, pictures, detect, COUNT)
        row("", "picture by picture, and pycocotools", *figures(theirs), f"{seconds:.1f} s")
        if any(abs(ours.metrics[key] - theirs[key]) > AGREEMENT for key in theirs):
            problems.append(f"the mAP of {name} is more than {AGREEMENT} from that of pycocotools.")
    return problems


def compare_formats(folder: Path) -> list[str]:
    paragraph("FastestDet gets the same labels in each format, without the crowds.")
    row("labels", "mAP50", "mAP")
    results = set()
    for name, labels in write_labels(folder).items():
        result = deepwitness.inspect(
            FASTEST_DET, folder / "pictures", labels=labels, **FASTEST_DET_OPTIONS
        )
        row(name, *figures(result.metrics))
        results.add(figures(result.metrics))
    return [] if len(results) == 1 else ["the label formats give different figures."]


def figures(metrics: dict[str, float]) -> tuple[str, str]:
    return f"{metrics['map50']:.4f}", f"{metrics['map']:.4f}"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    paragraph(
        f"The detectors run on {COUNT} pictures of COCO's val2017. The time of `inspect` includes "
        "loading the model and checking its gradients."
    )
    with tempfile.TemporaryDirectory() as name:
        pictures = Path(name, "pictures")
        pictures.mkdir()
        for file in sorted(PICTURES.iterdir())[:COUNT]:
            shutil.copy(file, pictures)
        problems = compare_pipelines(pictures) + compare_formats(Path(name))
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
