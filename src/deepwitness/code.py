"""Testing the Python code around a model. `deepwitness code cover` is `deepwitness.code.cover`."""

from deepwitness.core.code_results import (
    CodeResult,
    Finding,
    Mutant,
    MutateResult,
    PlanResult,
    Requirement,
    TranslateResult,
)
from deepwitness.programs.commands.cover import cover
from deepwitness.programs.commands.generation import mutate, test
from deepwitness.programs.commands.plans import expression, graph
from deepwitness.programs.commands.translate import translate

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
