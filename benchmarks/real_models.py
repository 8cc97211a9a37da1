"""`cover`, `test` and `audit` on published image classifiers, which the first run downloads."""

import tempfile

from benchmarks.measuring import DATA, command
from benchmarks.running import paragraph, percent, row, sized

RESNET = "microsoft/resnet-50"
MODELS = (RESNET, "google/vit-base-patch16-224")
TEST_OPTIONS = ("--eps", "4/255", "--budget", str(sized(30, 1)))
FEWER = sized((), ("--first", 1))


def run(*arguments: object) -> dict:
    with tempfile.TemporaryDirectory() as out:
        return command(*arguments, *FEWER, "--out", out)


def cost(result: dict) -> tuple[str, str]:
    return f"{result['seconds']:.0f} s", f"{result['peak'] / 1e9:.2f} GB"


def coverage() -> None:
    paragraph(f"The inputs are the photographs, and `test` has `{' '.join(TEST_OPTIONS)}`.")
    found = "correct", "neurons", "covered", "seeds with a failure"
    row("model", "command", *found, "time", "peak memory")
    for model in MODELS:
        for name, options in {"cover": (), "test": TEST_OPTIONS}.items():
            result = run(name, model, DATA / "photos", *options)
            neurons = result["criteria"]["nc"]
            row(
                model,
                f"`{name}`",
                f"{result['correct']} of {result['inputs']}",
                f"{neurons['total']:,}",
                percent(neurons["covered"] / neurons["total"]),
                len(result["failing_seeds"]) if name == "test" else "",
                *cost(result),
            )


def audit() -> None:
    classes = DATA / "imagenet_synsets.txt"
    result = run("audit", RESNET, DATA / "imagenet", "--eps", "2/255", "--classes", classes)
    paragraph("This is an `audit` of the ImageNet pictures at `--eps 2/255`, with its defaults.")
    counted = "inputs", "correct", "robust", "proved", "unattacked"
    row("model", *counted, "time", "peak memory")
    row(RESNET, *(result[field] for field in counted), *cost(result))


if __name__ == "__main__":
    coverage()
    audit()
