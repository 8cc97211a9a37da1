"""How many neurons `test` covers or proves unreachable, and how many it leaves open."""

import tempfile
from pathlib import Path

import deepwitness
from benchmarks.measuring import DATA, IMAGES, MODEL, time_of_a_pass
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from benchmarks.verification import ACAS
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.verification.formulas import unsafe_boxes
from deepwitness.verification.vnnlib import read_vnnlib

PAPER_PASSES = sized(400_000, 2000)
BOX_SECONDS = sized(15, 1)
DEMO_SECONDS = sized(60, 2)


def acas_box(out: Path) -> deepwitness.TestResult:
    stated = read_vnnlib(ACAS / "prop_3.vnnlib")
    (box,) = unsafe_boxes(stated.file, stated.asserted, 5)
    limits = dict(enumerate(zip(box.lower, box.upper, strict=True)))
    centre = (box.lower + box.upper) / 2
    model = ACAS / "ACASXU_run2a_1_1_batch_2000.onnx"
    return deepwitness.test(model, centre[None], "100%", limits=limits, budget=BOX_SECONDS, out=out)


def show(name: str, result: deepwitness.TestResult) -> None:
    neurons = result.criteria["nc"]
    counts = neurons.total, neurons.covered, neurons.unreachable, neurons.open
    row(name, *(f"{count:,}" for count in counts), f"{result.search_seconds:.1f} s")


def certified(out: Path) -> list[str]:
    """Prove robustness around images as floats, since the published radius is not on their grid."""
    data = load_data(IMAGES, Reading(first=sized(100, 2)))
    pairs = data.batch(), data.labels.class_indices(10, [], False)[0]
    model = DATA / "vnncomp2020" / "mnist_0.1.onnx"
    result = deepwitness.verify(model, pairs, 0.1, mean=0.1307, std=0.3081, budget=300, out=out)
    paragraph(
        f"VNN-COMP 2020's network mnist_0.1 is known to be robust at radius 0.1 around the first "
        f"{len(data)} test images. `verify` proves {result.proved} of them in "
        f"{result.search_seconds:.1f} s."
    )
    return [f"`verify` falsifies {result.falsified} of them."] if result.falsified else []


def main() -> None:
    seconds = PAPER_PASSES * time_of_a_pass()
    row("search", "neurons", "covered", "proved unreachable", "open", "time")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        show(
            f"the paper network, within 0.3 of one image, for {PAPER_PASSES:,} passes",
            deepwitness.test(MODEL, IMAGES, 0.3, first=1, budget=seconds, out=folder / "paper"),
        )
        show("ACAS Xu network 1_1, in the input box of property 3", acas_box(folder / "box"))
        show(
            f"`deepwitness demo --budget {DEMO_SECONDS}`",
            deepwitness.demo(budget=DEMO_SECONDS, out=folder / "demo"),
        )
        problems = certified(folder / "certified")
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
