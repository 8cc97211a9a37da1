"""The commands. Each hands its arguments, by name, to the public function of the same name."""

from typing import Annotated, Any

import typer

import deepwitness
from deepwitness.cli import code, options, risk
from deepwitness.cli.calling import call
from deepwitness.cli.config import use_defaults
from deepwitness.cli.parsing import App

app = App(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"deepwitness {deepwitness.__version__}")
        raise typer.Exit


@app.callback()
def start(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Test neural networks the way engineers test code."""
    use_defaults(context)


@app.command()
def demo(
    budget: options.Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Run the main job on a small CNN and the Fashion-MNIST images in the package."""
    call("demo", locals())


@app.command()
def test(
    model: options.Model,
    data: options.Data,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    criterion: options.Criterion = "nc",
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    generator: options.Generator = "auto",
    oracle: options.Oracle = "robustness",
    against: options.Against = None,
    holds: options.Holds = None,
    relations: options.Relations = None,
    latent: options.Latent = None,
    decoder: options.Decoder = None,
    edits: options.Edits = None,
    embeddings: options.Embeddings = None,
    validity: options.Validity = None,
    budget: options.Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    fail_under: options.FailUnder = None,
    max_failures: options.MaxFailures = None,
    min_robust: options.MinRobust = None,
    min_accuracy: options.MinAccuracy = None,
    until: options.Until = None,
    json: options.Json = False,
) -> None:
    """Generate tests that close coverage, and find inputs that fail."""
    call("test", locals())


@app.command()
def audit(
    model: options.Model,
    data: options.Data,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    attack: options.Attack = "auto",
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    criterion: options.Criterion = "nc",
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    budget: options.AuditBudget = None,
    max_steps: options.AuditSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    fail_under: options.FailUnder = None,
    max_failures: options.MaxFailures = None,
    min_robust: options.MinRobust = None,
    min_accuracy: options.MinAccuracy = None,
    json: options.Json = False,
) -> None:
    """Check the set-up, attack, prove and search in one budget, for one report."""
    call("audit", locals())


@app.command()
def attack(
    model: options.Model,
    data: options.Data,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    attack: options.Attack = "auto",
    target: options.Target = None,
    queries: options.Queries = None,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    criterion: options.Criterion = "nc",
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    budget: options.AttackBudget = None,
    max_steps: options.AttackSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    fail_under: options.FailUnder = None,
    max_failures: options.MaxFailures = None,
    min_robust: options.MinRobust = None,
    min_accuracy: options.MinAccuracy = None,
    edits: options.Edits = None,
    embeddings: options.Embeddings = None,
    json: options.Json = False,
) -> None:
    """Attack each input, and measure robust accuracy."""
    call("attack", locals())


@app.command()
def verify(
    model: options.Model,
    data: options.OptionalData = None,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    property: options.Property = None,
    mode: options.Mode = None,
    target: options.SafeFrom = None,
    result: options.Result = None,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    budget: options.Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    json: options.Json = False,
) -> None:
    """Prove or falsify robustness around each input, or a property."""
    call("verify", locals())


@app.command()
def radius(
    model: options.Model,
    data: options.Data,
    eps: options.LargestEps = None,
    norm: options.Norm = "linf",
    method: options.Method = "auto",
    features: options.Features = None,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    budget: options.Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    json: options.Json = False,
) -> None:
    """Bracket each input's distance to the nearest failure."""
    call("radius", locals())


@app.command()
def harden(
    model: options.Model,
    data: options.TrainingData,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    method: options.Hardening = "fresh",
    failures: options.Failures = None,
    held_out: options.HeldOut = None,
    attacked: options.Attacked = 1000,
    epochs: options.Epochs = 5,
    learning_rate: options.LearningRate = 0.002,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    budget: options.TrainingBudget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    device: options.Device = "cpu",
    out: options.Out = None,
    resume: options.Resume = False,
    json: options.Json = False,
) -> None:
    """Train a copy of the model to be robust, and compare it with the original."""
    call("harden", locals())


@app.command()
def cover(
    model: options.Model,
    data: options.Data,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    criterion: options.Criterion = "nc",
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    eps: options.RegionEps = None,
    device: options.Device = "cpu",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    resume: options.Resume = False,
    fail_under: options.FailUnder = None,
    min_accuracy: options.MinAccuracy = None,
    json: options.Json = False,
) -> None:
    """Measure the coverage of an existing test set."""
    call("cover", locals())


@app.command()
def inspect(
    model: options.Model,
    data: options.OptionalData = None,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    frozen: options.Frozen = None,
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    json: options.Json = False,
) -> None:
    """Show a model's layers and what it offers; with data, check the set-up."""
    call("inspect", locals())


@app.command()
def select(
    model: options.Model,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Inputs; with --minimise, also a suite.")
    ],
    top: options.Top = None,
    by: options.By = "margin",
    minimise: options.Minimise = False,
    weights: options.Weights = None,
    output: options.Output = None,
    trust: options.Trust = False,
    task: options.Task = None,
    tolerance: options.Tolerance = None,
    labels: options.Labels = None,
    label: options.Label = None,
    classes: options.Classes = None,
    train: options.Train = None,
    size: options.Size = None,
    resize: options.Resize = None,
    ignore: options.Ignore = None,
    one_hot: options.OneHot = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    criterion: options.Criterion = "nc",
    layers: options.Layers = None,
    neurons: options.Neurons = None,
    out: options.Selection = None,
    json: options.Json = False,
) -> None:
    """Rank inputs by how likely they are to fail, or minimise a test set or a suite."""
    call("select", locals())


@app.command()
def combine(
    suites: Annotated[list[str], typer.Argument(metavar="SUITE...", help="The folders of runs.")],
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="The suites' model, if it has moved."),
    ] = None,
    weights: options.Weights = None,
    trust: options.Trust = False,
    out: options.Out = None,
    fail_under: options.FailUnder = None,
    max_failures: options.MaxFailures = None,
    json: options.Json = False,
) -> None:
    """Merge suites of one model into a new one."""
    call("combine", locals())


def _theirs(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


@app.command()
def deepconcolic(
    model: Annotated[str, _theirs(options.MODEL_HELP, "FILE")],
    dataset: Annotated[
        str, _theirs("mnist, fashion_mnist or cifar10, if local; or a path.", "NAME")
    ],
    outputs: Annotated[str, _theirs("The folder for the suite and the pictures.", "DIR")],
    criterion: Annotated[str, _theirs("nc, ssc or ssclp.", "NAME")] = "nc",
    norm: Annotated[str, _theirs("linf or l0.", "NAME")] = "linf",
    init: Annotated[int, _theirs("The number of seeds.", "N")] = 1,
    max_iterations: Annotated[int, _theirs("Steps; below 0, a minute's worth.", "N")] = -1,
    rng_seed: Annotated[int, _theirs("The random state.", "N")] = 0,
    layers: Annotated[str | None, _theirs("Keras layers, by name or index.", "LAYER...")] = None,
    norm_factor: Annotated[float, _theirs("A share of the range, or of the pixels.", "X")] = 0.25,
    save_all_tests: Annotated[
        bool, _theirs("Save passing tests as pictures too.", None, "--save-all-tests")
    ] = False,
    filters: Annotated[
        str | None, _theirs("LOF: keep only tests like the training data.", "LOF")
    ] = None,
    json: options.Json = False,
) -> None:
    """Run test from DeepConcolic's own command line."""
    call("deepconcolic", locals())


@app.command("list")
def list_methods(json: options.Json = False) -> None:
    """List the criteria, generators, oracles and filters, with their parameters."""
    call("list", locals())


@app.command()
def replay(
    suite: options.Suite,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="Another model, or the suite's own if it has moved."
        ),
    ] = None,
    weights: options.Weights = None,
    trust: options.Trust = False,
    against: options.Against = None,
    holds: options.Holds = None,
    relations: options.Relations = None,
    decoder: options.Decoder = None,
    json: options.Json = False,
    case: options.Case = None,
) -> None:
    """Run a suite again: check its record, or test another model with it."""
    call("replay", locals())


@app.command()
def report(
    suite: options.Suite,
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="An .html, .json, .xml or .md file.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a suite's report: as HTML, JSON, JUnit XML or Markdown."""
    call("report", locals())


@app.command()
def export(
    suite: options.Suite,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An .npz or .csv file, or a folder for PNG files.")
    ],
    criterion: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add the state of each of its requirements.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a suite's tests as NumPy arrays, or its failures as CSV or PNG."""
    call("export", locals())


app.command()(risk.risk)
app.add_typer(code.app, name="code")
