"""The options of `mutate`.

A *mutant* is a copy of the model with one planted fault, and an *operator* is a kind of fault.
"""

from dataclasses import dataclass
from typing import Annotated

from deepwitness.core.errors import InputError
from deepwitness.options import kinds
from deepwitness.options.declaration import Option, Options, Section
from deepwitness.options.inputs import ConstraintOptions, TrainingDataOptions
from deepwitness.options.runtime import DeviceOptions, OutputOptions, SeedStorageOptions
from deepwitness.options.search import CoverageOptions, LimitOptions, RegionOptions, TextOptions
from deepwitness.options.values import Names

MOST_MUTANTS = 100_000


@dataclass(frozen=True, kw_only=True)
class MutationGate(Options):
    section = Section.GATES
    min_killed: Annotated[
        float | None,
        Option(
            "PERCENT",
            "Fail if the mutation score of the given tests is below this.",
            kinds.PERCENTAGE,
            project=True,
            recorded=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class MutateOptions(
    MutationGate,
    SeedStorageOptions,
    OutputOptions,
    DeviceOptions,
    LimitOptions,
    CoverageOptions,
    TextOptions,
    ConstraintOptions,
    TrainingDataOptions,
    RegionOptions,
):
    """Plant faults in the network, and count those that a test set or a suite detects."""

    section = Section.MUTANTS
    mutants: Annotated[
        int,
        Option(
            "N", "How many mutants to make.", kinds.integer(least=1), common=True, recorded=True
        ),
    ] = 100
    operators: Annotated[
        Names | None,
        Option("NAMES", "Plant only these kinds of fault: gf,ws,neb,nai,ns,ld,la,afr.", kinds.LIST),
    ] = None
    mutation_rate: Annotated[
        float,
        Option(
            "PERCENT",
            "The share of one layer's weights or neurons that a mutant changes.",
            kinds.PERCENTAGE,
            recorded=True,
        ),
    ] = 1
    max_error_rate: Annotated[
        float,
        Option(
            "PERCENT",
            "A mutant is trivial if it changes the answer for more of the correct seeds than this.",
            kinds.PERCENTAGE,
            recorded=True,
        ),
    ] = 20
    score_only: Annotated[
        bool,
        Option("", "Generate no tests, and try no proofs.", kinds.SWITCH, recorded=True),
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mutants > MOST_MUTANTS:
            raise InputError(
                f"--mutants is {self.mutants:,}, and the limit is {MOST_MUTANTS:,}.\nPass fewer."
            )
