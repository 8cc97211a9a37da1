"""Stored cases as cards: with pictures, or with the features that changed."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from deepwitness.core.answers import answer_text
from deepwitness.core.arrays import Array
from deepwitness.core.source_rows import source_row
from deepwitness.core.text import TEXT, decode
from deepwitness.data.columns import Column, feature_names, spans, stored_columns
from deepwitness.reports import media, pictures
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict

MOST_FAILURES = 200
MOST_BYTES = 4_000_000
"""Of the failures' pictures. Each other gallery may have a quarter of that."""
OTHERS_SHOWN = 12
FEATURES_SHOWN = 6


@dataclass(frozen=True)
class Card:
    """A case in a gallery: pictures by caption, or else the features that changed most,
    each with its name, its values before and after, and their difference."""

    case: Case
    row: int | None
    first_to_cover: int
    pictures: dict[str, str] = field(default_factory=dict)
    features: list[tuple[str, str, str, str]] = field(default_factory=list)
    passages: list[tuple[str, str]] = field(default_factory=list)
    """Of a text, each with its HTML tag."""
    sounds: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Filter:
    key: str
    title: str
    options: list[str]
    chosen: list[int]
    """Each card's option."""


@dataclass(frozen=True)
class Galleries:
    failures: list[Card]
    filters: list[Filter]
    covering: list[Card]
    misclassified: list[Card]
    importance: list[Card]

    @classmethod
    def of(cls, suite: Suite) -> "Galleries":
        gains: Counter[int] = Counter()
        for witness in suite.witnesses:
            gains[witness.case] += len(witness.requirements)

        def cards(cases: Iterable[Case], most: int, room: float) -> list[Card]:
            made = []
            for case, _ in zip(cases, range(most), strict=False):
                made.append(card_of(suite, case, gains[case.id]))
                if (
                    room := room - sum(map(len, (made[-1].pictures | made[-1].sounds).values()))
                ) < 0:
                    break
            return made

        failures = cards([] if suite.claim else _varied(suite), MOST_FAILURES, MOST_BYTES)
        by_gain = (suite.cases[id_] for id_, _ in gains.most_common())
        covering = (c for c in by_gain if c.id != c.seed and c.verdict is not Verdict.FAILED)
        wrong = (s for s in suite.seeds if s.verdict is Verdict.MISCLASSIFIED and s.region)
        others = (cards(own, OTHERS_SHOWN, MOST_BYTES / 4) for own in (covering, wrong))
        return cls(
            failures, _filters(suite, failures), next(others), next(others), _importance(suite)
        )


def _filters(suite: Suite, cards: list[Card]) -> list[Filter]:
    def by(key: str, name: Callable[[Case], str]) -> Filter:
        counts = Counter(map(name, suite.failures))
        shown = sorted({name(card.case) for card in cards}, key=lambda own: (-counts[own], own))
        options = [f"{own} ({counts[own]:,})" for own in shown]
        return Filter(key, key.title(), options, [shown.index(name(card.case)) for card in cards])

    names, classifies = suite.model.get("classes", []), suite.has_classes
    filters = [by("class", lambda case: answer_text(case.expected, names))] * classifies
    return [*filters, by("method", lambda case: case.generator)]


def _varied(suite: Suite) -> list[Case]:
    """The nearest failure of each seed and outcome. Each class and method takes its turn, and
    within those every seed's first comes before any second."""
    nearest: dict[tuple[int, int], Case] = {}
    for case in sorted(suite.failures, key=lambda case: round(case.distance, 6)):
        nearest.setdefault(suite.kind(case), case)
    labelled = suite.has_classes
    by_seed = _in_turns(nearest.values(), lambda case: case.seed)
    return _in_turns(by_seed, lambda case: (labelled and case.expected, case.generator))


def _in_turns(cases: Iterable[Case], group: Callable[[Case], Hashable]) -> list[Case]:
    turns, order = Counter[Hashable](), {}
    for case in cases:
        turns[group(case)] += 1
        order[case] = turns[group(case)]
    return sorted(order, key=order.__getitem__)


def card_of(suite: Suite, case: Case, gain: int) -> Card:
    seed, test = suite.inputs([case.seed, case.id])
    place = suite.cases[case.seed].data_row
    card = Card(case, None if place is None else source_row(suite.data, place), gain)
    before, after = pictures.as_image(seed), pictures.as_image(test)
    if rate := suite.data.get("rate"):
        both = {"seed": seed, "test": test} if case.id != case.seed else {"seed": seed}
        card.sounds.update({name: media.sound(own, rate) for name, own in both.items()})
    elif suite.data.get("medium") == TEXT:
        card.passages.extend(media.passages(*decode(np.stack([seed, test]))))
    elif before is not None and after is not None and not stored_columns(suite.data):
        card.pictures["input" if suite.risk and case.id == case.seed else "seed"] = (
            pictures.picture(before, suite.data["range"])
        )
        if case.id != case.seed:
            card.pictures["test"] = pictures.picture(after, suite.data["range"])
            card.pictures["difference"] = pictures.difference(before, after)
    else:
        changes = _changes(
            suite, seed.ravel(), test.ravel(), bool(suite.risk) and case.id == case.seed
        )
        card.features.extend(changes[:FEATURES_SHOWN])
    return card


def _importance(suite: Suite) -> list[Card]:
    seeds, cards = {seed.data_row: seed for seed in suite.seeds}, []
    for row, percents in [*suite.findings.get("importance", {}).items()][:OTHERS_SHOWN]:
        cards.append(card := card_of(suite, seeds[int(row)], 0))
        weights = np.reshape(percents, suite.data["shape"])
        if card.pictures and (image := pictures.as_image(weights)) is not None:
            card.pictures["importance"] = pictures.difference(0 * image, image)
        else:
            names = feature_names(stored_columns(suite.data)) or [*map(str, range(weights.size))]
            for index in np.argsort(-np.abs(percents))[:FEATURES_SHOWN]:
                card.features.append((names[index], "", "", f"{percents[index] / 100:+.2f}"))
    return cards


def _changes(
    suite: Suite, seed: Array, test: Array, alone: bool
) -> list[tuple[str, str, str, str]]:
    """The columns that differ, those that moved through most of their range first."""
    columns = stored_columns(suite.data) or tuple(
        Column(str(index), index) for index in range(len(seed))
    )
    low, high = suite.data["range"] or (0, 1)
    shares = np.abs(test - seed) / np.maximum(np.subtract(high, low), 1e-30)
    changes = []
    for column, span in zip(columns, spans(columns), strict=True):
        before, after = seed[span], test[span]
        if column.gaps and before[1] and after[1]:
            continue  # The model is given a missing value for both.
        if column.categories:
            cells = column.categories[before.argmax()], column.categories[after.argmax()], ""
        else:
            cells = f"{before[0]:.7g}", f"{after[0]:.7g}", f"{after[0] - before[0]:+.4g}"
        # An input that stands alone is shown by its values.
        changes.append((shares[span].max() + alone, (column.name, *cells)))
    return [row for share, row in sorted(changes, key=lambda change: -change[0]) if share]
