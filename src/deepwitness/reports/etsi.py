"""Each method of ETSI TR 104 066 V1.1.1, clauses 4.2 to 6.3: what an audit found, or why not."""

from collections import Counter
from collections.abc import Iterator

from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.core.images import image_layout
from deepwitness.core.results import AttackResult, Clause
from deepwitness.reports import wording
from deepwitness.reports.summary import criteria_by_key
from deepwitness.suite.reader import Suite

ATTACK_CLAUSES = {
    "4.4.1": "Transfer from a surrogate model",
    "4.4.2.1.1": "L-BFGS",
    "4.4.2.1.2": "NewtonFool",
    "4.4.2.1.3": "Fast gradient sign method",
    "4.4.2.1.4": "Projected gradient descent",
    "4.4.2.1.5": "Saliency map attack",
    "4.4.2.1.6": "Carlini and Wagner",
    "4.4.2.1.7": "DeepFool",
    "4.4.2.1.8": "Shadow attack",
    "4.4.2.1.9": "Fast adaptive boundary attack",
    "4.4.2.2.1": "Spatial transformation",
    "4.4.2.2.2": "Fast feature fool",
    "4.4.2.2.3": "Generative universal perturbations",
    "4.4.3.1": "Zeroth order optimisation",
    "4.4.3.2": "Boundary attack",
    "4.4.3.3": "Square attack",
    "4.4.3.4": "SPSA",
    "4.4.3.5": "Rotation and translation",
    "4.4.3.6": "GenAttack",
    "4.4.3.7": "Universal perturbations",
}
CRITERION_CLAUSES = {
    "5.2.2.2": ("Neuron coverage", "nc", False),
    "5.2.2.3": ("k-multisection neuron coverage", "kmnc", True),
    "5.2.2.4": ("Neuron boundary coverage", "nbc", True),
    "5.2.2.5": ("Strong neuron activation coverage", "snac", True),
    "5.2.3.1": ("Top-k neuron coverage", "tknc", False),
    "5.2.3.2": ("Top-k neuron patterns", "tknp", False),
    "5.2.4.2": ("Likelihood-based surprise adequacy", "lsc", True),
    "5.2.4.3": ("Distance-based surprise adequacy", "dsc", True),
}
"""The title, the criterion, and whether that needs the training data."""
OTHER_JOBS = {
    "4.2.2": ("Metamorphic testing", "labels", "test --relations"),
    "4.3": ("Differential testing", "labels", "test --against"),
    "5.3.2.1.2": ("Global Lipschitz constant", "graph", "verify --mode lipschitz"),
    "5.3.2.1.3": ("CLEVER", "graph", "radius"),
    "5.3.2.3": ("Global robustness", "graph", "verify --mode global"),
    "6.2": ("Statistical oracle", "labels", "test --oracle statistical"),
    "6.3.2": ("Differential oracle", "labels", "test --against"),
    "6.3.3": ("Metamorphic relations as oracle", "labels", "test --relations"),
}
"""The title, what the model must offer, and the command."""

_Row = tuple[str, str, bool, str]


def clauses(suite: Suite, result: AttackResult) -> list[Clause]:
    rows = [*_attacks(suite, result), *_criteria(suite, result), *_own(suite, result)]
    for number, (title, need, command) in OTHER_JOBS.items():
        why = _lack(suite, [need]) or f"It is no part of an audit; `{command}` does it."
        rows.append((number, title, False, why))
    rows.sort(key=lambda row: [*map(int, row[0].split("."))])
    return [Clause(number=n, title=title, run=run, finding=text) for n, title, run, text in rows]


def _lack(suite: Suite, needs: list[str]) -> str | None:
    missing = [need for need in needs if need not in suite.checks["offers"]]
    return f"The model offers no {' or '.join(missing)}." if missing else None


def _attacks(suite: Suite, result: AttackResult) -> Iterator[_Row]:
    tried, (region,) = suite.findings.get("attacks", {}), suite.regions.values()
    broken = Counter(name for name, _ in {(case.generator, case.seed) for case in suite.failures})
    pictures = image_layout(tuple(suite.data["shape"])) and not suite.data["columns"]
    for number, title in ATTACK_CLAUSES.items():
        names = [name for name in ATTACKS.names() if traits_of(name).etsi == number]
        found = [
            f"`{name}` broke {broken[name]:,} of {wording.count(len(tried[name]), 'input')}"
            for name in names
            if name in tried
        ]
        name = "pgd" if "pgd" in names else names[0]
        traits = traits_of(name)
        norm = "" if region["norm"] in traits.norms else f" --norm {traits.norms[0]}"
        why = f"This audit did not come to it; `attack --attack {name}{norm}` does it."
        if traits.pictures and not pictures:
            why = "It works only on pictures."
        elif not traits.regression and not suite.has_classes:
            why = "It works only on classifiers."
        why = _lack(suite, traits.needs.words) or why
        yield number, title, bool(found), f"{'; '.join(found)}." if found else why


def _criteria(suite: Suite, result: AttackResult) -> Iterator[_Row]:
    for number, (title, name, trained) in CRITERION_CLAUSES.items():
        found = [
            f"`{stored.text}`: {wording.coverage(result.criteria[key])}."
            for key, stored in criteria_by_key(suite).items()
            if stored.name == name
        ]
        why = f"It was not chosen; add it to `--criterion` as {name}{', with `--train`' * trained}."
        yield number, title, bool(found), " ".join(found) or _lack(suite, ["activations"]) or why


def _own(suite: Suite, result: AttackResult) -> Iterator[_Row]:
    proposed, obstacle = suite.findings.get("proposed", {}), suite.checks["no_proofs"]
    kept = [case for case in suite.cases.values() if case.generator == "fuzz"]
    fuzzed = (
        f"Of {wording.count(proposed.get('fuzz', 0), 'mutant')}, {len(kept):,} added coverage or "
        f"a failure; {sum(case.generator == 'fuzz' for case in suite.failures):,} of those fail."
    )
    idle = _lack(suite, ["activations"]) or "The search ended before the fuzzer had a turn."
    yield (
        "4.2.1",
        "Coverage-guided fuzzing",
        "fuzz" in proposed,
        fuzzed if "fuzz" in proposed else idle,
    )

    stops = "Each stage ran to its end, or to its limit; `test --until` stops at a figure."
    yield "5.3.1", "Stop criteria", False, stops

    local = (
        f"{result.proved:,} proved, {result.inputs - result.robust:,} falsified, "
        f"{result.robust - result.proved:,} unknown."
    )
    yield (
        "5.3.2.2",
        "Local robustness",
        True,
        local + f" No proof was tried: {obstacle}." * bool(obstacle),
    )

    judged = wording.count(result.inputs + sum(proposed.values()), "input")
    nan = (
        f"{suite.findings.get('not_finite', 0):,} of the {judged} that were judged gave NaN or "
        "infinity; `test --oracle nan` searches for such."
    )
    yield "6.3.1", "Not a number", True, nan
