"""The commands for plain Python code."""

from typing import Annotated

from typer import Argument

from deepwitness.cli import options
from deepwitness.cli.calling import call
from deepwitness.cli.options import option
from deepwitness.cli.parsing import App

CRITERIA = "node,branch,mcdc"

app = App(help="Test the Python code around a model.", no_args_is_help=True)

Target = Annotated[
    str, Argument(metavar="TARGET", help="A file, file.py:function, a folder, or a package's name.")
]
Function = Annotated[str, Argument(metavar="FILE.py:FUNCTION", help="The function under test.")]
Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as python -m pytest.")]
Tests = Annotated[
    list[str] | None, Argument(metavar="[-- COMMAND...]", help="What runs your tests.")
]
Criterion = Annotated[
    str, option("Coverage", "Such as edge,prime-path,mcdc; see the list command.", "NAMES")
]
Features = Annotated[str | None, option("Coverage", "The functions that are features.", "NAMES")]
Types = Annotated[
    str | None, option("Contract", "In place of annotations: 'x: int, s: str'.", "TEXT")
]
Pre = Annotated[
    list[str] | None,
    option("Contract", "What the arguments must meet: 'x > 0'. Repeat for more.", "CONDITION"),
]
Post = Annotated[
    list[str] | None, option("Contract", "What the result must meet: 'result >= x'.", "CONDITION")
]
Relation = Annotated[
    list[str] | None, option("Contract", "A metamorphic one: 'f(-x) == result'.", "CONDITION")
]
Raises = Annotated[str | None, option("Contract", "Exceptions that are no failures.", "NAMES")]
Reference = Annotated[
    str | None, option("Contract", "A function that must give the same.", "FILE.py:NAME")
]
Generator = Annotated[
    str, option("Search", "auto, guided, depth-first, breadth-first or fuzz.", "NAME")
]
MaxLength = Annotated[
    int | None, option("Search", "Of strings and lists. Proofs then hold only up to it.", "N")
]
Timeout = Annotated[float, option("Search", "A call that takes longer is a hang.", "SECONDS")]
CommandBudget = Annotated[
    float | None, option("Search", "The command's limit; by default an hour.", "SECONDS")
]
Budget = Annotated[
    float | None,
    option("Search", "Time for the search. With no limit given: 10, or 60 for mutants.", "SECONDS"),
]
TestFile = Annotated[
    str | None, option("Output", "The pytest file; by default in the suite's folder.", "FILE")
]


@app.command()
def cover(
    target: Target,
    command: Command,
    criterion: Criterion = CRITERIA,
    features: Features = None,
    budget: CommandBudget = None,
    out: options.Out = None,
    fail_under: options.FailUnder = None,
    json: options.Json = False,
) -> None:
    """Measure what a command covers of a file or package."""
    call("code.cover", locals())


@app.command()
def test(
    target: Function,
    criterion: Criterion = CRITERIA,
    features: Features = None,
    types: Types = None,
    pre: Pre = None,
    post: Post = None,
    raises: Raises = None,
    reference: Reference = None,
    relation: Relation = None,
    generator: Generator = "auto",
    max_length: MaxLength = None,
    timeout: Timeout = 2.0,
    budget: Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    out: options.Out = None,
    test_file: TestFile = None,
    fail_under: options.FailUnder = None,
    max_failures: options.MaxFailures = None,
    json: options.Json = False,
) -> None:
    """Generate tests for a function, find its failures, and prove what none can reach."""
    call("code.test", locals())


@app.command()
def mutate(
    target: Target,
    command: Tests = None,
    types: Types = None,
    pre: Pre = None,
    max_length: MaxLength = None,
    timeout: Timeout = 2.0,
    budget: Budget = None,
    max_steps: options.MaxSteps = None,
    random_seed: options.RandomSeed = 0,
    out: options.Out = None,
    test_file: TestFile = None,
    fail_under: options.FailUnder = None,
    json: options.Json = False,
) -> None:
    """Find the mutants that your tests miss, and generate tests that kill them."""
    call("code.mutate", locals())


@app.command()
def translate(
    model: options.Model,
    file: Annotated[str, Argument(metavar="FILE.py", help="Where the function goes.")],
    weights: options.Weights = None,
    trust: options.Trust = False,
    json: options.Json = False,
) -> None:
    """Write a small dense network as a Python function."""
    call("code.translate", locals())
