"""Each argument and option, declared once for all commands."""

from typing import Annotated, Any

from typer import Argument, Option


def _option(panel: str, help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


MODEL_HELP = "An ONNX file."
DATA_HELP = "An .npz (x, and optionally y), .npy or IDX file."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[str | None, Argument(metavar="[DATA]", help=DATA_HELP)]
Suite = Annotated[str, Argument(metavar="SUITE", help="A run's folder, or its suite.db.")]

Labels = Annotated[str | None, _option("Data", "Labels in a file of their own.", "FILE")]
First = Annotated[int | None, _option("Data", "Use the first N inputs.", "N")]
Range = Annotated[
    tuple[float, float] | None,
    _option("Data", "Valid input values. Without it, 8-bit data is scaled to 0..1.", "LO HI"),
]
Mean = Annotated[
    str | None,
    _option("Data", "Subtract this before the model: one value, or one per channel.", "A,B,C"),
]
Std = Annotated[str | None, _option("Data", "Then divide by this.", "A,B,C")]

Criterion = Annotated[str, _option("Coverage", "Such as nc or nc:threshold=0.5.", "NAMES")]
Layers = Annotated[
    str | None, _option("Coverage", "Count only these layers, as inspect names them.", "NAMES")
]
Neurons = Annotated[
    str | None,
    _option("Coverage", "position, or channel: the default above a million positions.", "KIND"),
]

Eps = Annotated[
    str, _option("Search", "The radius around each seed, such as 0.3 or 8/255.", "RADIUS")
]
Norm = Annotated[str, _option("Search", "The radius's norm.", "NAME")]
Generator = Annotated[str, _option("Search", "auto, concolic-lp or random.", "NAME")]
Oracle = Annotated[str, _option("Search", "What counts as a failure.", "NAME")]
Budget = Annotated[
    float | None,
    _option(
        "Search", "Time for the search. With no limit given: 60, or 10 for the demo.", "SECONDS"
    ),
]
MaxSteps = Annotated[
    int | None, _option("Search", "Stop after N steps. Such a run repeats exactly.", "N")
]
RandomSeed = Annotated[int, _option("Search", "The random state.", "N")]

Out = Annotated[
    str | None,
    _option("Output", "The suite's folder; by default a new one in deepwitness-runs.", "DIR"),
]
Resume = Annotated[bool, _option("Output", "Continue the suite in --out.", None, "--resume")]
FailUnder = Annotated[
    float | None,
    _option("Output", "Exit with 1 below this share of what is not unreachable.", "PERCENT"),
]
MaxFailures = Annotated[int | None, _option("Output", "Exit with 1 above N failures.", "N")]
Json = Annotated[
    bool, _option("Output", "Print one JSON object, and nothing else.", None, "--json")
]
