"""The functions that test Python code: `deepwitness code cover` is `deepwitness.code.cover`."""

from deepwitness.programs.commands.cover import cover
from deepwitness.programs.commands.generation import mutate, test
from deepwitness.programs.commands.plans import expression, graph
from deepwitness.programs.commands.translate import translate
from deepwitness.programs.results import (
    CodeResult,
    Finding,
    Mutant,
    MutateResult,
    PlanResult,
    Requirement,
    TranslateResult,
)

__all__ = [
    "CodeResult",
    "Finding",
    "Mutant",
    "MutateResult",
    "PlanResult",
    "Requirement",
    "TranslateResult",
    "cover",
    "expression",
    "graph",
    "mutate",
    "test",
    "translate",
]
