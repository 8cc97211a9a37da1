"""The result of `attack`. An input is *broken* if a stored test near it fails."""

from dataclasses import dataclass

from deepwitness.core.results.coverage import RunResult


@dataclass(frozen=True, kw_only=True)
class Break:
    """The nearest stored failure of one input."""

    row: int
    attack: str
    distance: float
    queries: int
    """The number of model runs that all attacks spent on this input."""


@dataclass(frozen=True, kw_only=True)
class Universal:
    """How one perturbation for all inputs does on the correct inputs that it was not learned
    from."""

    attack: str
    unseen: int
    broken: int
    broken_by_noise: int
    views: int | None = None
    """How many random views of a universal patch were tried on those inputs. An input counts as
    broken if any of its views fails."""
    failing_views: int | None = None
    failing_views_of_noise: int | None = None


@dataclass(frozen=True, kw_only=True)
class ClassMetric:
    """The task's main metric for one class, such as its average precision."""

    label: str
    inputs: int
    """How many inputs have this class among their labels."""
    clean: float
    attacked: float


@dataclass(frozen=True, kw_only=True)
class AttackResult(RunResult):
    """Robust accuracy under attack."""

    correct: int
    """How many inputs the model gets right. Without labels, all of them count as correct. For a
    detector or a segmenter, it counts those on which anything is right."""
    metrics: dict[str, float]
    """Without labels, the model's answers for the unchanged inputs serve as labels."""
    attacked_metrics: dict[str, float]
    """The same metrics for each input's worst stored test. A task's own metrics are NaN if the
    attack has not reached every input. A short attack counts too, so check `fully_attacked`."""
    fully_attacked: bool
    """Whether every input has had the attack that `attacked_metrics` needs."""
    class_metrics: list[ClassMetric]
    """For a task with metrics of its own, the classes with the weakest first."""
    robust: int
    """How many inputs are correct, unbroken and not `unknown`, without those that a limit kept the
    attack from reaching."""
    withstood: int
    """How many of the robust inputs have a proof, or have had the minimum of attack. The number
    that is truly robust lies from `proved` to `withstood + unattacked + unknown`."""
    interval: list[float]
    """A 95 % interval for the robust share of inputs like these, from 0 to 1. Its lower end takes
    all unattacked and unknown inputs to be broken, and its upper end none."""
    proved: int
    unattacked: int
    """How many correct and unbroken inputs have not had the minimum of attack. Those that have had
    a part of it also count as `robust`."""
    unknown: int = 0
    """How many inputs are correct and unbroken, but have a neighbour that failed only by a near tie
    or whose outputs were not finite."""
    radius: float
    target: str | None
    curve: list[list[float]]
    """Each entry holds a radius, and how many inputs have no stored failure within it."""
    similarities: list[float]
    """If the meaning of texts was checked, the cosine between the embeddings of each of the
    `breaks` and of its seed."""
    breaks: list[Break]
    queries: int
    universal: list[Universal]
    failures: int
    misclassified_seeds: list[int]
    search_seconds: float
