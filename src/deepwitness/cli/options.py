"""Each argument and option, declared once for all commands."""

from typing import Annotated, Any

from typer import Argument, Option


def option(panel: str, help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


MODEL_HELP = (
    "An ONNX, Keras, .pt2, .nnet or .rlv file, file.py:factory, a Hugging Face name, or a URL."
)
DATA_HELP = (
    "An .npz (x, and optionally y), .npy, IDX, CSV or Parquet file, or a folder: images, WAV, text."
)

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[str | None, Argument(metavar="[DATA]", help=DATA_HELP)]
Suite = Annotated[str, Argument(metavar="SUITE", help="A run's folder, or its suite.db.")]

Weights = Annotated[
    str | None, option("Model", "Safetensors or a state dict, for what a factory makes.", "FILE")
]
Output = Annotated[
    str | None, option("Model", "Which of several outputs holds the scores.", "NAME")
]
Trust = Annotated[
    bool, option("Model", "Load pickles, and other files that can run code.", None, "--trust")
]
Task = Annotated[
    str | None, option("Model", "classification or regression, if nothing else says.", "NAME")
]
Tolerance = Annotated[
    float | None, option("Model", "For a regression: the largest allowed error.", "AMOUNT")
]

Label = Annotated[
    str | None, option("Data", "The column of labels: its name, or index from 0.", "COLUMN")
]
Classes = Annotated[
    str | None,
    option("Data", "The labels in output order, or a file with one a line.", "NAMES|FILE"),
]
Train = Annotated[
    str | None, option("Data", "The training data, or the suite of a run that had it.", "DATA")
]
Size = Annotated[
    tuple[int, int] | None,
    option("Data", "Resize images to this, where the model does not say.", "HEIGHT WIDTH"),
]
Resize = Annotated[
    str | None, option("Data", "Fit images of another shape: crop (default), stretch, pad.", "HOW")
]
Labels = Annotated[str | None, option("Data", "Labels in a file of their own.", "FILE")]
First = Annotated[
    int | None, option("Data", "Use N inputs: the first, or spread if sorted by label.", "N")
]
Range = Annotated[
    tuple[float, float] | None,
    option("Data", "Valid input values. Without it, 8-bit data is scaled to 0..1.", "LO HI"),
]
Mean = Annotated[
    str | None,
    option("Data", "Subtract this before the model: one value, or one per channel.", "A,B,C"),
]
Std = Annotated[str | None, option("Data", "Then divide by this.", "A,B,C")]

Ignore = Annotated[str | None, option("Tables", "Columns that are no features.", "COLUMNS")]
OneHot = Annotated[
    str | None,
    option("Tables", "Columns of categories, or encoded groups: 'city_*' or 3-7.", "COLUMNS"),
]
Frozen = Annotated[str | None, option("Tables", "Columns that no test changes.", "COLUMNS")]
Integer = Annotated[
    str | None, option("Tables", "Columns that stay whole; by default those that are.", "COLUMNS")
]
Limits = Annotated[
    str | None, option("Tables", "Valid values of columns, such as age=17:90.", "RANGES")
]

Criterion = Annotated[
    str, option("Coverage", "Such as nc,kmnc:k=100; see the list command.", "NAMES")
]
Layers = Annotated[
    str | None, option("Coverage", "Count only these layers, as inspect names them.", "NAMES")
]
Neurons = Annotated[
    str | None,
    option("Coverage", "position, or channel: the default above a million positions.", "KIND"),
]

Eps = Annotated[
    str | None,
    option("Search", "The radius: 0.3, 8/255, 5% of each range or of the words, 30dB.", "RADIUS"),
]
Norm = Annotated[str, option("Search", "The radius's norm: linf, l2, l1 or l0.", "NAME")]
Generator = Annotated[str, option("Search", "The method; see the list command.", "NAME")]
Oracle = Annotated[str, option("Search", "What counts as a failure.", "NAME")]
Against = Annotated[
    list[str] | None, option("Search", "Another model to compare with. Repeat for more.", "MODEL")
]
Holds = Annotated[
    str | None, option("Search", "Your property of inputs and outputs.", "FILE.py:NAME")
]
Relations = Annotated[
    str | None,
    option("Search", "In place of --eps: all, rotation=20,fog or file.py:name.", "NAMES"),
]
Latent = Annotated[
    float | None,
    option("Search", "In place of --eps: a radius around each seed's code.", "RADIUS"),
]
Decoder = Annotated[
    str | None, option("Search", "Your generative model, for --latent.", "FILE.py:NAME")
]
Edits = Annotated[
    str | None, option("Search", "For texts: typos,synonyms, or rename,dead-code.", "NAMES")
]
Embeddings = Annotated[
    str | None, option("Search", "For synonyms: word vectors, or a Hugging Face name.", "SOURCE")
]
Validity = Annotated[
    str | None, option("Search", "Count valid tests apart: lof or vae, from --train.", "NAME")
]
Budget = Annotated[
    float | None,
    option("Search", "Time for the search. Default: the first round, then 60.", "SECONDS"),
]
MaxSteps = Annotated[
    int | None, option("Search", "Stop after N steps. Such a run repeats exactly.", "N")
]
RandomSeed = Annotated[int, option("Search", "The random state.", "N")]

Attack = Annotated[str, option("Search", "One or several, in turn; see the list command.", "NAMES")]
Target = Annotated[
    str | None, option("Search", "The wrong label to aim at; or random, or least-likely.", "CLASS")
]
Queries = Annotated[int | None, option("Search", "The most runs of the model per input.", "N")]
AttackBudget = Annotated[float | None, option("Search", "Time for all attacks.", "SECONDS")]
AttackSteps = Annotated[int | None, option("Search", "The most steps per input.", "N")]
AuditBudget = Annotated[
    float | None,
    option("Search", "Time for all but loading. Default: first round, then 60.", "SECONDS"),
]
AuditSteps = Annotated[int | None, option("Search", "The most steps of each stage.", "N")]
Case = Annotated[int | None, option("Output", "Run only this case, by its id.", "ID")]

TrainingData = Annotated[str, Argument(metavar="DATA", help="The training data.")]
Hardening = Annotated[str, option("Training", "fresh, fixed or intervals.", "NAME")]
Failures = Annotated[
    list[str] | None,
    option("Training", "For fixed: a suite's failures. Repeat for more.", "SUITE"),
]
HeldOut = Annotated[
    str | None, option("Training", "Data to compare on; by default a tenth of DATA.", "DATA")
]
Attacked = Annotated[int, option("Training", "How many held-out inputs are attacked.", "N")]
Epochs = Annotated[int, option("Training", "Passes over the data.", "N")]
LearningRate = Annotated[float, option("Training", "Adam's highest.", "RATE")]
TrainingBudget = Annotated[float | None, option("Training", "Time for training.", "SECONDS")]

Until = Annotated[
    str | None, option("Search", "Stop at coverage=95, certified=80 or radius=2/255.", "AIMS")
]

Property = Annotated[str | None, option("Proofs", "A VNN-LIB file, in place of DATA.", "FILE")]
Mode = Annotated[
    str | None, option("Proofs", "lipschitz, global, safe-regions or probability.", "NAME")
]
SafeFrom = Annotated[
    str | None, option("Proofs", "For safe-regions: the only class to be safe from.", "CLASS")
]
Result = Annotated[str | None, option("Output", "Write the verdict as in VNN-COMP.", "FILE")]
LargestEps = Annotated[
    str | None, option("Proofs", "The largest radius of interest; by default any.", "RADIUS")
]
Method = Annotated[str, option("Proofs", "auto, lipschitz or layers.", "NAME")]
Features = Annotated[
    str | None, option("Proofs", "The only ones that change: names, or flat indices.", "COLUMNS")
]

RegionEps = Annotated[
    str | None, option("Coverage", "For lipschitz: the radius around --train's inputs.", "RADIUS")
]

Top = Annotated[int | None, option("Selection", "Take the first K; by default all.", "K")]
By = Annotated[str, option("Selection", "margin, lsa, dsa or coverage.", "NAME")]
Minimise = Annotated[
    bool, option("Selection", "Keep all coverage and failures with few tests.", None, "--minimise")
]
Selection = Annotated[
    str | None, option("Output", "An .npz file for the inputs; for a suite, a folder.", "PATH")
]

Device = Annotated[
    str, option("Machines", "For the model's passes: auto, cpu, cuda or mps.", "NAME")
]
Workers = Annotated[int | None, option("Machines", "Start so many local Dask workers.", "N")]
Scheduler = Annotated[str | None, option("Machines", "Use this Dask cluster's workers.", "ADDRESS")]

Out = Annotated[
    str | None,
    option("Output", "The suite's folder; by default a new one in deepwitness-runs.", "DIR"),
]
Resume = Annotated[bool, option("Output", "Continue what is in --out.", None, "--resume")]
FailUnder = Annotated[
    float | None,
    option("Output", "Exit with 1 below this share of what is not unreachable.", "PERCENT"),
]
MaxFailures = Annotated[int | None, option("Output", "Exit with 1 above N failures.", "N")]
MinRobust = Annotated[
    float | None, option("Output", "Exit with 1 below this robust accuracy.", "PERCENT")
]
MinAccuracy = Annotated[
    float | None, option("Output", "Exit with 1 below this clean accuracy.", "PERCENT")
]
Json = Annotated[bool, option("Output", "Print one JSON object, and nothing else.", None, "--json")]
