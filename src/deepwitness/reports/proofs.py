"""The figures of `verify` and `radius`, from their suites, and the sentences about them."""

from collections import Counter
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from statistics import median
from typing import Any

from deepwitness.core.results import Bracket, RadiusResult, SafeRegion, VerifyResult
from deepwitness.core.source_rows import source_row
from deepwitness.reports import wording
from deepwitness.reports.documents import report_file
from deepwitness.reports.files import replacing
from deepwitness.reports.seeds import robust_seeds
from deepwitness.reports.summary import contradicted_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict
from deepwitness.verification.attempt import REASONS
from deepwitness.verification.questions import FALSIFIED, PROVED, UNKNOWN

VALUES_SHOWN = 12
Table = tuple[list[str], list[list[str]]]


def summarise_verify(suite: Suite) -> VerifyResult:
    shared = _shared(suite)
    if suite.claim:
        answer = suite.claim["answer"]
        figures = {key: own for key, own in answer["figures"].items() if key != "methods"}
        if "safe_regions" in figures:
            figures["safe_regions"] = [SafeRegion(**own) for own in figures["safe_regions"]]
        has_verdict = suite.claim["mode"] in ("property", "global")
        verdict = answer["verdict"] or (UNKNOWN if has_verdict else None)
        own = {"verdict": verdict, "passed": verdict in (None, PROVED), "mode": suite.claim["mode"]}
        return VerifyResult(**shared, **own, **figures, reason=REASONS.get(answer["reason"]))
    inputs, nearest = suite.data["inputs"], _nearest(suite)
    verdicts = [UNKNOWN] * inputs
    for row in robust_seeds(suite):
        verdicts[row] = PROVED
    for row in nearest:
        verdicts[row] = FALSIFIED
    counts, reasons = Counter(verdicts), Counter(suite.findings.get("reasons", {}))
    reasons[shared["stop_reason"]] += counts[UNKNOWN] - reasons.total()
    words = wording.STOP_REASONS | REASONS
    return VerifyResult(
        **shared,
        mode="robustness",
        verdict=next(own for own in (FALSIFIED, UNKNOWN, PROVED) if counts[own]),
        reason="; ".join(f"for {n:,}, {words[why]}" for why, n in (+reasons).items()) or None,
        passed=counts[PROVED] == inputs,
        inputs=inputs,
        proved=counts[PROVED],
        falsified=counts[FALSIFIED],
        unknown=counts[UNKNOWN],
        certified_accuracy=counts[PROVED] / inputs,
        verdicts=verdicts,
    )


def summarise_radius(suite: Suite) -> RadiusResult:
    (region,), nearest, found = (
        suite.regions.values(),
        _nearest(suite),
        suite.findings.get("radius", {}),
    )
    lower = [0.0] * suite.data["inputs"]
    for proof in suite.proofs:
        row = suite.cases[int(proof.seeds[0])].data_row or 0
        if proof.details["radius"] < nearest.get(row, float("inf")):
            lower[row] = max(lower[row], proof.details["radius"])
    brackets = [
        Bracket(
            row=source_row(suite.data, row),
            lower=own,
            upper=nearest.get(row),
            **found.get(str(row), {}),
        )
        for row, own in enumerate(lower)
    ]
    return RadiusResult(**_shared(suite), inputs=brackets, norm=region["norm"])


def _shared(suite: Suite) -> dict[str, Any]:
    run = suite.runs[-1]
    return {
        "stop_reason": run.stop_reason or "unfinished",
        "search_seconds": run.search_seconds,
        "notes": [*suite.notes, *contradicted_seeds(suite)],
        "suite": suite.file.parent,
        "report": report_file(suite.file),
    }


def _nearest(suite: Suite) -> dict[int, float]:
    """By row, the distance of the nearest failure."""
    wrong = [seed for seed in suite.seeds if seed.verdict is Verdict.MISCLASSIFIED]
    cases = sorted([*suite.failures, *wrong], key=lambda case: -case.distance)
    return {suite.cases[case.seed].data_row or 0: case.distance for case in cases}


def write_result(result: VerifyResult, file: Path) -> None:
    """In the format of VNN-COMP, where `sat` means that there is a counterexample."""
    late = result.stop_reason in ("budget", "max-steps")
    lines = [
        {PROVED: "unsat", FALSIFIED: "sat"}.get(
            result.verdict or "", "timeout" if late else "unknown"
        )
    ]
    if result.counterexample and result.outputs:
        variables = ("X", result.counterexample), ("Y", result.outputs)
        pairs = (
            f"({name}_{i} {value!r})" for name, own in variables for i, value in enumerate(own)
        )
        lines.append("(" + "\n ".join(pairs) + ")")
    with replacing(file) as stream:
        stream.write(("\n".join(lines) + "\n").encode())


def sentences(result: VerifyResult | RadiusResult) -> list[tuple[str, str]]:
    """Each with a label. The first is the answer."""
    stopped = (
        "Stopped",
        f"after {result.search_seconds:.1f} s, because {_STOPS[result.stop_reason]}",
    )
    if isinstance(result, RadiusResult):
        return [*_about_radius(result), stopped]
    said = [(label, text) for label, text in _about_verdict(result) if text]
    return [*said, *([("Unknown", result.reason)] if result.reason else []), stopped]


_STOPS = wording.STOP_REASONS | {"complete": "there was nothing left to try"}


def _about_verdict(result: VerifyResult) -> list[tuple[str, str]]:
    pair = [("Pair", _values(own)) for own in result.pair or ()]
    if result.mode == "robustness":
        counts = (
            f"{result.proved:,} proved, {result.falsified:,} falsified, {result.unknown:,} unknown"
        )
        share = wording.percent(result.proved or 0, result.inputs)
        return [("Robust", f"{counts}. The certified accuracy is {share}.")]
    if result.mode == "lipschitz":
        upper = (
            "no upper bound is known"
            if result.upper is None
            else f"at most {_up(result.upper)} (proved)"
        )
        return [
            ("Constant", f"At least {_down(result.lower or 0)} (a stored pair), and {upper}."),
            *pair,
        ]
    if result.mode == "safe-regions":
        regions = result.safe_regions or []
        whole = sum(own.falsified is None and own.proved > 0.9 * own.radius for own in regions)
        some = sum(own.proved > 0 for own in regions)
        total = wording.count(len(regions), "cluster")
        return [
            (
                "Regions",
                f"Of {total}, {some:,} have a safe ball, and {whole:,} of nearly their own radius.",
            )
        ]
    if result.mode == "probability":
        return [("Decisions", "Each class's probability is proved to lie in its interval.")]
    meaning = {
        PROVED: "no allowed input is unsafe",
        FALSIFIED: "the original model confirms a counterexample",
        UNKNOWN: "there is neither a proof nor a counterexample",
    }
    return [
        ("Verdict", f"{result.verdict}: {meaning[result.verdict or UNKNOWN]}."),
        ("Input", _values(result.counterexample or [])),
        ("Outputs", _values(result.outputs or [])),
        *pair,
    ]


def _about_radius(result: RadiusResult) -> list[tuple[str, str]]:
    norm = wording.NORMS[result.norm]
    lower = median(own.lower for own in result.inputs)
    upper = median(float("inf") if own.upper is None else own.upper for own in result.inputs)
    most = (
        f"at most {_up(upper)} (stored failures)" if upper < float("inf") else "has no upper bound"
    )
    said = [
        (
            "Radius",
            f"The median in {norm} is at least {_down(lower)} (proved), and {most}.",
        )
    ]
    if tried := [own for each in result.inputs for own in each.exhausted or ()]:
        number = wording.count(sum(own["combinations"] for own in tried), "combination")
        said.append(
            ("Exhausted", f"{number} of changes, a few neurons at a time. That proves nothing.")
        )
    return said


def table(result: VerifyResult | RadiusResult) -> Table | None:
    """The headers, and the rows."""
    rows: list[list[Any]]
    if isinstance(result, RadiusResult):
        heads = ["row", "proved safe", "failure at", "CLEVER (estimate)"]
        rows = [[own.row, _down(own.lower), _up(own.upper), own.clever] for own in result.inputs]
        if any(own.output_range for own in result.inputs):
            heads += ["score from", "to"]
            rows = [
                [*row, *_outwards(own.output_range)]
                for row, own in zip(rows, result.inputs, strict=True)
            ]
    elif result.safe_regions:
        heads = ["label", "members", "their radius", "proved safe", "failure at"]
        rows = [
            [r.label, r.members, r.radius, _down(r.proved), _up(r.falsified)]
            for r in result.safe_regions
        ]
    elif result.probabilities:
        heads = ["class", "at least", "at most"]
        rows = [[label, *_outwards(ends)] for label, ends in enumerate(result.probabilities)]
    else:
        return None
    return heads, [[_cell(value) for value in row] for row in rows]


def _down(value: float | None, rounding: str = ROUND_FLOOR) -> str:
    """A bound is printed on its safe side."""
    if value is None:
        return "-"
    return f"{float(Context(5, rounding).create_decimal(repr(float(value)))):.5g}"


def _up(value: float | None) -> str:
    return _down(value, ROUND_CEILING)


def _outwards(ends: list[float] | None) -> tuple[str, str]:
    return (_down(ends[0]), _up(ends[1])) if ends else ("-", "-")


def _cell(value: float | str | None) -> str:
    if isinstance(value, str):
        return value
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else f"{value:,}"


def _values(values: list[float]) -> str:
    return wording.listed([f"{value:.7g}" for value in values], VALUES_SHOWN)


def question(claim: dict[str, Any]) -> str:
    own = claim["question"]
    if claim["mode"] == "property":
        return f"Does the property in {own['file']} hold?"
    if claim["mode"] == "global":
        near = f"Do any two inputs within {max(own['radii']):g} of each other"
        return f"{near} have outputs within {own['tolerance']:g}?"
    if claim["mode"] == "lipschitz":
        return f"How fast can the scores change, in {wording.NORMS[own['norm']]}?"
    if claim["mode"] == "probability":
        inputs = "inputs like the data" if own["bins"] > 1 else "uniform inputs"
        return f"How likely is each decision, for {inputs}?"
    what = "keeps its label" if own["target"] is None else f"does not prefer class {own['target']}"
    return f"How far around each cluster of the data is it sure that the model {what}?"
