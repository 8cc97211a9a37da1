"""Making one suite from the cases and proofs of others, which are only read.

A *case* is a stored seed or test, and a *region* holds the changes that are allowed around a seed.
A seed is *set aside*, as unknown, after a near tie or outputs that were not finite.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deepwitness.core.answers import without_seed_answer
from deepwitness.core.effort import unattacked_rows
from deepwitness.core.errors import InputError
from deepwitness.core.progress import tracked
from deepwitness.core.task import MeasuredTask, metrics_of
from deepwitness.core.tolerances import close
from deepwitness.criteria import CRITERIA
from deepwitness.data.preprocessing import same_preprocessing
from deepwitness.data.tables.columns import feature_names, stored_columns
from deepwitness.preparation.oracles import oracle_key
from deepwitness.replays.joined_rows import not_run_together
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case
from deepwitness.suite.writer import Writer
from deepwitness.tasks.records import same_task

BATCH = 64
NO_VALIDITY = "The separate figures for valid tests are not carried over from a run's own suite."


class Copier:
    """Copies suites into a new one. A case that several of them share is stored once."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._known: dict[tuple[Any, ...], int] = {}
        self.scopes: dict[int, set[int]] = {}
        """For each region of the new suite, the seeds that were tested in it."""
        self.seeds: dict[int, Case] = {}
        """The seeds that were searched around, by their new ids."""
        self.copied: list[tuple[Suite, list[int]]] = []
        """Each suite, with its own ids of the cases that it was the first to bring."""
        self._all_seeds: list[int] = []
        self._attacked: set[tuple[int, int]] = set()
        """Each region and seed in which some suite has completed the minimum of attack."""
        self._set_aside: set[int] = set()

    def copy(self, suite: Suite, only: Collection[int] | None = None) -> frozenset[int]:
        """Copy a suite, and return the new ids of its cases.

        If `only` some cases are copied, they must include every seed of a search.
        """
        writer = self._writer
        if suite.regions or not self.scopes:  # A measured test set has no oracle of its own.
            writer.describe(oracle=suite.oracle)
        regions = {old: writer.add_region(region) for old, region in suite.regions.items()}
        new_ids = self._copy_cases(suite, regions, only)
        for region, seeds in suite.scopes.items():
            self.scopes.setdefault(regions[region], set()).update(new_ids[seed] for seed in seeds)
        for proof in suite.proofs:
            proved_seeds = np.unique([new_ids[seed] for seed in proof.seeds.tolist()])
            writer.add_proof(replace(proof, region=regions[proof.region], seeds=proved_seeds))
        writer.describe(scopes={region: sorted(seeds) for region, seeds in self.scopes.items()})
        self._carry_effort(suite, new_ids, regions)
        return frozenset(new_ids.values())

    def _copy_cases(
        self, suite: Suite, regions: dict[int, int], only: Collection[int] | None
    ) -> dict[int, int]:
        """Store the cases that the new suite lacks, and return the new id for each old one."""
        new_ids: dict[int, int] = {}
        brought: list[int] = []
        all_cases = list(suite.cases.values())
        for start in tracked(range(0, len(all_cases), BATCH), "copying", "cases"):
            cases = all_cases[start : start + BATCH]
            context = dict(sorted(suite.context([case.id for case in cases]).items()))
            copies: list[Case] = []
            rows = []
            for row, case in enumerate(cases):
                if only is not None and case.id not in only:
                    # Its children descend from its nearest ancestor that is kept.
                    new_ids[case.id] = new_ids[case.parent] if case.parent else 0
                    continue
                parts = (values[row].tobytes() for values in context.values())
                content = hashlib.sha256(b"".join([suite.digest(case.id), *parts])).digest()
                # A test is told apart by its seed, and a seed by whether it was searched around.
                origin = new_ids[case.seed] if case.seed != case.id else case.region is None
                label = without_seed_answer(case.expected) if suite.expects_labels else 0
                # The row is in the key, so that two equal rows of one data set stay two seeds.
                key = content, case.data_row, str(origin), label
                if key not in self._known:
                    self._known[key] = new_ids[case.id] = self._writer.next_case + len(copies)
                    copies.append(self._moved(case, new_ids, regions))
                    rows.append(row)
                elif case.seed == case.id and case.id not in suite.referred:
                    # An earlier suite may have only referred to this seed.
                    self._writer.set_input(self._known[key], suite.encoded(case.id))
                new_ids[case.id] = self._known[key]
            self._writer.add_encoded_cases(
                copies,
                (suite.encoded(cases[row].id) for row in rows),
                {name: values[rows] for name, values in context.items()},
                suite.outputs(cases[row].id for row in rows),
            )
            self._all_seeds += [case.id for case in copies if case.seed == case.id]
            brought += [cases[row].id for row in rows]
        self.copied.append((suite, brought))
        return new_ids

    def _carry_effort(self, suite: Suite, ids: dict[int, int], regions: dict[int, int]) -> None:
        """Record the seeds that no suite has attacked in one of their regions, or has set aside."""
        seeds, findings = suite.seeds, suite.findings
        not_attacked = {*unattacked_rows(findings, len(seeds)), *findings.get("on_target", ())}
        attacked = {seed.id for index, seed in enumerate(seeds) if index not in not_attacked}
        if suite.runs[-1].settings.get("target") is not None:
            attacked.clear()  # The new suite has no target, and no other class was aimed at.
        for region, scope in suite.scopes.items():
            self._attacked.update((regions[region], ids[seed]) for seed in attacked & set(scope))
        set_aside = set(findings.get("set_aside", ()))
        self._set_aside.update(
            ids[seed.id] for index, seed in enumerate(seeds) if index in set_aside
        )
        unattacked = {
            seed
            for region, scope in self.scopes.items()
            for seed in scope
            if (region, seed) not in self._attacked
        }
        indices = {seed: index for index, seed in enumerate(self._all_seeds)}
        self._writer.describe(
            findings={
                "unattacked": sorted(indices[seed] for seed in unattacked),
                "set_aside": sorted(indices[seed] for seed in self._set_aside),
            }
        )

    def _moved(self, case: Case, ids: dict[int, int], regions: dict[int, int]) -> Case:
        """Return a case with the ids that the new suite uses."""
        moved = replace(
            case,
            id=ids[case.id],
            seed=ids[case.seed],
            parent=case.parent and ids[case.parent],
            region=case.region and regions[case.region],
        )
        if moved.seed in self.seeds:
            # Two runs may have rounded a regression's outputs for one seed differently.
            return replace(moved, expected=self.seeds[moved.seed].expected)
        if moved.region is not None:
            self.seeds[moved.id] = moved
        return moved


def _agree(first: Suite, other: Suite, *keys: str) -> bool:
    return all(first.model[key] == other.model[key] for key in keys)


def _count_alike(first: Suite, other: Suite) -> bool:
    """Return whether two suites' neurons are active by the same rule.

    Between versions of the rules, it differs only for a channel behind another function than ReLU.
    """
    same_rules = first.model.get("neuron_rules", 1) == other.model.get("neuron_rules", 1)
    only_relus = all(name.startswith("relu") for name in first.model["layers"])
    return same_rules or only_relus or first.model["neurons"] == "position"


def _have_same_scores(first: Suite, other: Suite) -> bool:
    """Return whether two suites record the same scores for two fixed inputs, their `probe`."""
    # A black box's stored scores are those of its first seeds, and format 1 stored none.
    if first.model.get("view") == "black box" or "probe" not in first.model.keys() & other.model:
        return True
    if first.model.get("probe_context") != other.model.get("probe_context"):
        return True  # Each has run the fixed inputs in the context of its own first seed.
    return close(np.array(first.model["probe"])[:2], np.array(other.model["probe"])[:2], 1e-4)


def check_combinable(suites: Sequence[Suite]) -> None:
    """Refuse suites that differ in their model, set-up, oracle or criteria."""
    first, *others = suites
    for other in others:
        same = {
            "model": _agree(first, other, "fingerprint"),
            "--input": first.varies(other.model.get("input"), other.context_names),
            "type or shape of the model's other inputs": _context_form(first)
            == _context_form(other),
            "layout, --channels, --mean or --std": same_preprocessing(
                first.model["preprocessing"], other.model["preprocessing"]
            ),
            "model, or other code for it": _have_same_scores(first, other),
            "--layers or --neurons": _agree(first, other, "layers", "neurons"),
            "release's rule for an active neuron": _count_alike(first, other),
            **same_task(first.model, other.model),
            "use of labels": first.expects_labels == other.expects_labels,
            "--oracle, --against or --holds": oracle_key(first.oracle) == oracle_key(other.oracle),
            "function for --holds": len({_holds(suite) for suite in (first, other)}) == 1,
            "set of columns": feature_names(stored_columns(first.data))
            == feature_names(stored_columns(other.data)),
            "criterion, or other parameters": _criteria(first) == _criteria(other),
            "--train, or other seeds for lipschitz": all(
                s.has_learned(other.learned()) for s in suites if s is not other
            ),
        }
        for what, agrees in same.items():
            if not agrees:
                raise InputError(
                    f"{other.file} was made with another {what} than {first.file}, so they cannot "
                    "be combined.\nMake both with the same model and options."
                )


def combined_data(suites: Sequence[Suite], copier: Copier) -> dict[str, Any]:
    """Return the new suite's record of its data.

    Each seed of a search counts once. Without any search, the measured inputs add up.
    """
    first, names = suites[0].data, list(dict.fromkeys(suite.data["name"] for suite in suites))
    task = suites[0].task
    metrics: dict[str, float] | None
    if copier.seeds:
        inputs = len(copier.seeds)
        answers = np.array([seed.observed for seed in copier.seeds.values()])
        expected = np.array([seed.expected for seed in copier.seeds.values()])
        correct = int((~task.differs(answers, expected)).sum())
        metrics = metrics_of(task, answers, expected)
    else:
        inputs = sum(suite.runs[-1].steps for suite in suites)
        correct = sum(suite.data["correct"] or 0 for suite in suites)
        metrics = first.get("metrics") if len(suites) == 1 else None
    labelled = all(suite.data["correct"] is not None for suite in suites)
    # A metric such as mAP cannot be worked out from those of the parts.
    labelled &= metrics is not None or not isinstance(task, MeasuredTask)
    return first | {
        "name": ", ".join(names),
        "inputs": inputs,
        "not_run": not_run_together(suites),
        "correct": correct if labelled else None,
        "metrics": metrics if labelled else None,
        "origin": _joined_origins(suites),
        "files": _shared_list(suites, "files"),
        "source_rows": _shared_list(suites, "source_rows"),
    }


def _joined_origins(suites: Sequence[Suite]) -> list[dict[str, Any]]:
    """Return each data set once in which a suite finds the seeds that it only refers to."""
    records = (record for suite in suites for record in suite.data.get("origin") or ())
    return list({repr(record): record for record in records}.values())


def _shared_list(suites: Sequence[Suite], key: str) -> list[Any]:
    """Return a list with an entry for each input, if all the suites agree on it."""
    lists = [suite.data.get(key) or [] for suite in suites]
    longest = max(lists, key=len)
    return (
        longest if all(entries and entries == longest[: len(entries)] for entries in lists) else []
    )


def _context_form(suite: Suite) -> dict[str, Any]:
    """Return the type and shape of each model input that the search did not vary."""
    context = suite.context([seed.id for seed in suite.seeds[:1]])
    return {name: (values.dtype, values.shape) for name, values in context.items()}


def _holds(suite: Suite) -> str | None:
    return (suite.oracle.get("holds") or {}).get("fingerprint")


def _criteria(suite: Suite) -> list[tuple[str, str]]:
    return sorted(criterion_key(stored.name, stored.parameters) for stored in suite.criteria)


def criterion_key(name: str, parameters: dict[str, Any]) -> tuple[str, str]:
    """Return a value that is equal for two stored criteria which measure the same."""
    return name, repr(CRITERIA.restore(name, parameters).parameters)
