"""What a run around inputs set out to test, which limits what its verdict may claim."""

from typing import TypeAlias

from deepwitness.core.region import encloses
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.coverage import CombineResult
from deepwitness.core.results.generation import TestResult
from deepwitness.core.results.proofs import VerifyResult
from deepwitness.reports import wording
from deepwitness.reports.region_text import RegionText
from deepwitness.suite.reader import Suite

TARGET_RULES = {"random": "a random wrong class", "least-likely": "the least likely class"}
"""The values of `--target` that give each input a target of its own."""

AroundSeeds: TypeAlias = AttackResult | AuditResult | CombineResult | TestResult | VerifyResult


def target_name(suite: Suite) -> str | None:
    """Return a phrase for what an attack aimed at, or None if any wrong answer counted."""
    target = suite.runs[-1].settings.get("target")
    if target is None:
        return None
    name = str(target)
    if name not in suite.model.get("classes", []):
        if name in TARGET_RULES:
            return TARGET_RULES[name]
        if name.isdecimal():
            name = wording.answer(suite, int(name))
    return f"the target {name}"


def only_proves(suite: Suite) -> bool:
    """Return whether the run was `verify`, which promises no minimum of attack."""
    return suite.runs[-1].command == "verify"


def measures_robust_accuracy(suite: Suite) -> bool:
    return suite.oracle["name"] == "robustness" and has_one_region(suite)


def has_one_region(suite: Suite) -> bool:
    """Return whether the widest region holds all others, which a combined suite's may not."""
    widest = RegionText.of(suite).region
    return all(region is widest or encloses(widest, region) for region in suite.regions.values())
