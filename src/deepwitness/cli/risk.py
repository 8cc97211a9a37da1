"""The command for risks."""

from typing import Annotated

from typer import Argument

from deepwitness.cli import options
from deepwitness.cli.calling import call
from deepwitness.cli.options import option

KINDS = "fairness, safety, backdoor, poisoning, membership, reconstruction, property or extraction."

Kind = Annotated[str, Argument(metavar="KIND", help=KINDS)]
Sensitive = Annotated[
    str | None, option("Risk", "For fairness and property: its name or index.", "COLUMN")
]
Holds = Annotated[
    str | None, option("Risk", "For safety: your property of inputs and outputs.", "FILE.py:NAME")
]
Property = Annotated[
    str | None, option("Risk", "For safety, in place of DATA: a VNN-LIB file.", "FILE")
]
Eps = Annotated[str | None, option("Risk", "For safety: sample within this of the data.", "RADIUS")]
Trigger = Annotated[
    str | None, option("Risk", "An .npz or PNG file, file.py:name, or corner.", "TRIGGER")
]
Target = Annotated[
    str | None, option("Risk", "The trigger's label; for property, the class.", "CLASS")
]
Trainer = Annotated[
    str | None, option("Risk", "Your function from inputs and labels to a model.", "FILE.py:NAME")
]
FailOver = Annotated[
    float | None, option("Output", "Exit with 1 if the rate is above this.", "PERCENT")
]
FailFlagged = Annotated[
    bool, option("Output", "Exit with 1 if the risk is flagged.", None, "--fail-flagged")
]


def risk(
    kind: Kind,
    model: options.Model,
    data: options.OptionalData = None,
    sensitive: Sensitive = None,
    holds: Holds = None,
    property: Property = None,
    eps: Eps = None,
    trigger: Trigger = None,
    target: Target = None,
    trainer: Trainer = None,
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
    integer: options.Integer = None,
    limits: options.Limits = None,
    first: options.First = None,
    range: options.Range = None,
    mean: options.Mean = None,
    std: options.Std = None,
    random_seed: options.RandomSeed = 0,
    out: options.Out = None,
    fail_over: FailOver = None,
    fail_flagged: FailFlagged = False,
    json: options.Json = False,
) -> None:
    """Measure fairness, safety, backdoors, poisoning or a risk to privacy, beside a control."""
    call("risk", locals())
