"""What the public functions return. A result's fields are the keys of its command's JSON."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from deepwitness.core.display import as_html

if TYPE_CHECKING:
    from deepwitness.core.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(
            self,
            dict_factory=lambda pairs: {k: str(v) if isinstance(v, Path) else v for k, v in pairs},
        )

    def _repr_html_(self) -> str:
        return as_html(type(self).__name__, self.to_dict())


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Requirements by their state: `total == covered + unreachable + open`.

    A criterion that is a plain count has None for `total` and `open`.
    """

    total: int | None
    covered: int
    unreachable: int
    open: int | None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Where a criterion's figures are those of a sample of the neurons."""

    size: int
    population: int
    low: float
    high: float
    """A 95 % interval for the covered share of all requirements, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class Coverage(Tally):
    """One criterion's requirements, in all and per layer."""

    layers: dict[str, Tally]
    sample: Estimate | None = None
    missing: list[str] = field(default_factory=list, compare=False)
    """The first few open requirements of each layer, in words."""


@dataclass(frozen=True, kw_only=True)
class _Run(Result):
    criteria: dict[str, Coverage]
    inputs: int
    """How many inputs the user gave."""
    correct: int | None
    """How many of them the model gets right; None without labels."""
    tests: int
    """Stored cases, seeds included."""
    stop_reason: str
    """`complete`, `budget`, `max-steps`, `queries`, `until`, `exhausted`, `interrupted`, `error`
    or `unfinished`."""
    passed: bool
    """Whether every gate is met, so that none is missed and none undecided."""
    missed_gates: list[str]
    undecided_gates: list[str] = field(default_factory=list)
    """The gates that unfinished work leaves open, each with the reason."""
    notes: list[str]
    suite: Path
    """The folder."""
    report: Path


@dataclass(frozen=True, kw_only=True)
class CoverResult(_Run):
    """The coverage of an existing test set."""


@dataclass(frozen=True, kw_only=True)
class Validity:
    """A search's figures once more, for the stored tests that a filter finds valid."""

    filter: str
    tests: int
    covered: dict[str, int]
    """For each criterion."""
    failures: int
    distinct_failures: int


@dataclass(frozen=True, kw_only=True)
class TestResult(_Run):
    """The state of a suite after a search."""

    __test__: ClassVar[bool] = False

    radius: float
    """After shrinking to the grid of 8-bit data. For a table's `5%` it is 0.05, and with relations
    1: the whole of each limit."""
    failures: int
    """Stored tests that fail their oracle."""
    distinct_failures: int
    """The different (seed, wrong label) pairs among them; or (seed, output, direction)."""
    failing_seeds: list[int]
    """Rows of the data with at least one failure nearby."""
    misclassified_seeds: list[int]
    """Rows of the data that the model gets wrong as they are. They are not failures."""
    steps: int
    search_seconds: float
    valid: Validity | None = None
    relations: list[str] = field(default_factory=list)
    """The composed ones that `homrs` has chosen."""
    robust_seeds: list[int] = field(default_factory=list)
    """Rows of the data that are proved robust within the radius of `until`, or else the run's."""
    unattacked: int = 0
    unknown: int = 0
    """Both count seeds, as in `AttackResult`."""


@dataclass(frozen=True, kw_only=True)
class Break:
    """An input's nearest stored failure."""

    row: int
    attack: str
    distance: float
    queries: int
    """Those of all attacks on this input."""


@dataclass(frozen=True, kw_only=True)
class Universal:
    """One change for all inputs, on the correct ones that it was not learned from."""

    attack: str
    unseen: int
    broken: int
    broken_by_noise: int


@dataclass(frozen=True, kw_only=True)
class AttackResult(_Run):
    correct: int
    """Without labels, the model's own answers serve: then it is all."""
    robust: int
    """Correct, unbroken and not `unknown`. The truth lies from `proved` to `robust + unknown`."""
    interval: list[float]
    """A 95 % interval for the robust share of inputs like these, from 0 to 1. Its lower end takes
    all unattacked and unknown inputs to be broken, and its upper end none."""
    proved: int
    unattacked: int
    """Those of the robust that have not had the minimum of attack."""
    unknown: int = 0
    """Correct and unbroken, but an input near it failed only by a near tie, or had outputs that
    were not finite."""
    radius: float
    target: str | None
    curve: list[list[float]]
    """Pairs of a smaller radius, and how many inputs have no stored failure within it."""
    breaks: list[Break]
    queries: int
    universal: list[Universal]
    failures: int
    misclassified_seeds: list[int]
    search_seconds: float


@dataclass(frozen=True, kw_only=True)
class ClassTally:
    """The inputs with one label."""

    label: str
    inputs: int
    correct: int
    robust: int
    proved: int
    unattacked: int = 0
    unknown: int = 0
    becomes: str | None
    """The wrong label that most of them have, or were driven to."""


@dataclass(frozen=True, kw_only=True)
class Clause:
    """A clause of ETSI TR 104 066."""

    number: str
    title: str
    run: bool
    finding: str
    """Or why it was not run."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    """`seeds`, `attack`, `proofs` or `search`."""
    seconds: float
    stop_reason: str


@dataclass(frozen=True, kw_only=True)
class AuditResult(_Run):
    """Coverage, attacks and proofs from one suite. A field of `AttackResult` means the same."""

    correct: int
    robust: int
    interval: list[float]
    proved: int
    unattacked: int
    unknown: int = 0
    radius: float
    curve: list[list[float]]
    """A radius, how many inputs have no stored failure within it, and how many are proved."""
    failures: int
    distinct_failures: int
    misclassified_seeds: list[int]
    classes: list[ClassTally]
    """The weakest first; none in a regression."""
    untested: list[str]
    clauses: list[Clause]
    stages: list[Stage]
    search_seconds: float
    """Of all stages."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A model on the held-out data."""

    inputs: int
    correct: int
    attacked: int
    """So many of them were drawn for the figures below, which are those of `attack`."""
    robust: int
    interval: list[float]
    proved: int
    suite: Path


@dataclass(frozen=True, kw_only=True)
class HardenResult(Result):
    model: Path
    """An ONNX file, a state dict as safetensors, or a Hugging Face folder."""
    method: str
    radius: float
    before: Standing
    after: Standing
    replaced: int
    """How many training inputs gave way to stored failures."""
    steps: int
    training_seconds: float
    stop_reason: str
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class SafeRegion:
    """A ball around a cluster of inputs with one label."""

    centre: list[float]
    label: int
    members: int
    radius: float
    """Their mean distance from the centre."""
    proved: float
    """No input within this radius has another label; or, with a target, prefers that."""
    falsified: float | None
    """The distance of a stored one that does."""


@dataclass(frozen=True, kw_only=True)
class _Proofs(Result):
    stop_reason: str
    search_seconds: float
    notes: list[str]
    suite: Path
    report: Path


@dataclass(frozen=True, kw_only=True)
class VerifyResult(_Proofs):
    """A field that the mode does not have is None."""

    mode: str
    verdict: str | None
    """`proved`, `falsified` or `unknown`. Over data: whether all inputs are robust."""
    reason: str | None
    """In words, why anything is unknown."""
    passed: bool
    """Whether the verdict, if there is one, is `proved`."""
    inputs: int | None = None
    proved: int | None = None
    falsified: int | None = None
    """Misclassified inputs included."""
    unknown: int | None = None
    certified_accuracy: float | None = None
    """From 0 to 1."""
    verdicts: list[str] | None = None
    """For each row."""
    counterexample: list[float] | None = None
    outputs: list[float] | None = None
    """The original model's, for the counterexample."""
    pair: list[list[float]] | None = None
    """Two inputs that falsify global robustness, or show the `lower` bound."""
    lower: float | None = None
    upper: float | None = None
    """Of the Lipschitz constant."""
    safe_regions: list[SafeRegion] | None = None
    probabilities: list[list[float]] | None = None
    """For each class, a lower and an upper bound."""


@dataclass(frozen=True, kw_only=True)
class Bracket:
    """An input's distance to the nearest failure. For a misclassified one, both ends are 0."""

    row: int
    lower: float
    """It is proved that none lies within this."""
    upper: float | None
    """The distance of a stored one."""
    clever: float | None = None
    """An estimate, which bounds nothing."""
    output_range: list[float] | None = None
    """By `lipschitz`: proved bounds on its label's score, within the largest radius."""
    exhausted: list[dict[str, Any]] | None = None
    """By `layers`: the combinations of changes that were all tried. They prove nothing."""


@dataclass(frozen=True, kw_only=True)
class RadiusResult(_Proofs):
    inputs: list[Bracket]
    norm: str


@dataclass(frozen=True, kw_only=True)
class CombineResult(_Run):
    """The state of a suite that was made from several."""

    failures: int
    distinct_failures: int


@dataclass(frozen=True, kw_only=True)
class SelectResult(Result):
    by: str
    inputs: int
    """How many there were to choose from."""
    rows: list[int]
    """Those chosen, the likeliest to fail first; after `minimise`, in their own order."""
    scores: list[float]
    """For each row its margin, surprise or added requirements; none after `minimise`."""
    errors: int | None
    """How many of all inputs the model gets wrong; None without labels."""
    errors_selected: int | None
    notes: list[str]
    out: Path | None


@dataclass(frozen=True, kw_only=True)
class Method:
    summary: str
    parameters: dict[str, Any]
    """With their defaults."""


@dataclass(frozen=True, kw_only=True)
class ListResult(Result):
    criteria: dict[str, Method]
    generators: dict[str, Method]
    oracles: dict[str, Method]
    filters: dict[str, Method] = field(default_factory=dict)
    attacks: dict[str, Method] = field(default_factory=dict)
    risks: dict[str, Method] = field(default_factory=dict)
    code_criteria: dict[str, Method] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LayerInfo:
    name: str
    """What `--layers` takes."""
    source: str
    """What the model calls it."""
    shape: list[int]
    neurons: int


@dataclass(frozen=True, kw_only=True)
class InspectResult(Result):
    """A model's layers and what it offers; with data, the set-up check."""

    kind: str
    fingerprint: str
    input_shape: list[int]
    classes: int
    """For a regression, the number of outputs."""
    output: str
    """`logits`, `softmax`, `log_softmax`, `sigmoid`, `labels` or `values`."""
    offers: list[str]
    layers: list[LayerInfo]
    neurons: int
    import_difference: float
    """The largest difference from the model's own runtime, on a few inputs."""
    inputs: int | None
    correct: int | None
    range: list[Any] | None
    """Low and high: numbers, or a list with a number per column."""
    notes: list[str]
    task: str = "multi-class"
    """Or `binary`, for a single score, `regression`, or `unknown` where --task is needed."""
    deterministic: bool = True
    features: list[str] = field(default_factory=list)
    """A table's, in the order in which the model gets them."""


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table as a model sees it in every command."""

    x: "Array"
    """(rows, features), float32."""
    y: "Array | None"
    """Text labels as indices into `classes`, and numbers as they are."""
    features: list[str]
    classes: list[str]


@dataclass(frozen=True, kw_only=True)
class Replayed:
    case: int
    row: int | None
    """Of its seed in the data."""
    state: str
    """`newly failing`, `still failing`, `fixed` or `passing`."""
    expected: str
    observed: str
    """What the model says now."""


@dataclass(frozen=True, kw_only=True)
class ReplayResult(Result):
    """The stored cases, run again."""

    passed: bool
    same_model: bool
    """If so, the record was checked. With another model, `passed` means that no case fails."""
    tests: int
    failures: int
    """Cases that fail now."""
    fixed: int
    newly_failing: int
    problems: list[str]
    """Where the record does not hold."""
    still_failing: int = 0
    cases: list[Replayed] = field(default_factory=list)
    """Those that fail now or did before; or the one that was asked for."""


@dataclass(frozen=True, kw_only=True)
class ReportResult(Result):
    report: Path


@dataclass(frozen=True, kw_only=True)
class ExportResult(Result):
    file: Path
    tests: int
    failures: int
    notes: list[str] = field(default_factory=list)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the suite and its report have been finished."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result
