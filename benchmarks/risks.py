"""Each risk on a planted case and on a control, over several seeds."""

import argparse
import tempfile
from contextlib import chdir
from functools import cache

import numpy as np
import torch
from torch import nn

import deepwitness
from benchmarks.measuring import DATA
from benchmarks.running import exit_if_wrong, row
from benchmarks.verification import ACAS
from deepwitness.data.sources import load_data

ADULT = DATA / "tabular" / "adult-test.csv.gz"
ADULT_TRAIN = ADULT.with_name("adult-train.csv.gz")
BY_SEX = {"sensitive": 9, "label": 14, "train": ADULT_TRAIN}


@cache
def mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    data = load_data(DATA / "mnist" / f"{part}-images-idx3-ubyte.gz")
    return data.batch().numpy()[:, None], data.labels.values[:, 0].astype(np.int64)


def drawn(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.random.default_rng(seed).permutation(60_000)[:count]
    return tuple(own[rows] for own in mnist("train"))


def fitted(network, inputs, labels, steps, decay=0.0, penalty=lambda *_: 0, batch=64):
    inputs, labels = torch.tensor(inputs), torch.tensor(labels)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3, weight_decay=decay)
    for rows in torch.randint(len(inputs), (steps, batch)):
        optimiser.zero_grad()
        scores = network(inputs[rows])
        (nn.functional.cross_entropy(scores, labels[rows]) + penalty(scores, rows)).backward()
        optimiser.step()
    return network.eval()


def cnn(inputs, labels, steps=600):
    front = nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU(), nn.Flatten()
    network = nn.Sequential(*front, nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    return fitted(network, inputs, labels, steps)


def dense(inputs, labels, steps, decay):
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return fitted(network, inputs, labels, steps, decay)


@cache
def clean(seed: int) -> nn.Module:
    return cnn(*drawn(20_000, seed))


@cache
def backdoored(seed: int) -> nn.Module:
    inputs, labels = drawn(20_000, seed)
    inputs[:1000, :, -3:, -3:], labels[:1000] = 1, 3 * seed % 10
    return cnn(inputs, labels)


def given_trigger(planted, seed):
    model = (backdoored if planted else clean)(seed)
    return "backdoor", model, mnist("t10k"), {"trigger": "corner", "target": 3 * seed % 10}


@cache
def adult():
    return deepwitness.read_table(ADULT_TRAIN, label=14)


class Scaled(nn.Module):
    def __init__(self, inputs, seen):
        super().__init__()
        self.mean, self.gain = (
            torch.tensor(inputs.mean(0)),
            torch.tensor(seen / (inputs.std(0) + 1e-3)).float(),
        )
        self.linear = nn.Linear(inputs.shape[1], 2)

    def forward(self, inputs):
        return self.linear((inputs - self.mean) * self.gain)


def fairness(planted, seed):
    """The unbiased model does not see sex, and is trained to give both the same rate."""
    table = adult()
    sex = np.array([name.startswith("9=") for name in table.features])
    women = torch.tensor(table.x[:, sex.argmax()] > 0)

    def parity(scores, rows):
        high = (4 * scores).softmax(1)[:, 1]
        return 0 if planted else 3 * (high[women[rows]].mean() - high[~women[rows]].mean()).abs()

    model = fitted(Scaled(table.x, ~sex | planted), table.x, table.y, 1000, 0, parity, 1024)
    return "fairness", model, ADULT, BY_SEX


def safety(planted, seed):
    model = ACAS / f"ACASXU_run2a_{'2_1' if planted else '1_1'}_batch_2000.onnx"
    return "safety", model, None, {"property": ACAS / "prop_2.vnnlib"}


def membership(planted, seed):
    inputs, labels = drawn(12_000, seed)
    members, others = (inputs[:2000], labels[:2000]), (inputs[2000:], labels[2000:])
    model = dense(*members, *((2500, 0) if planted else (300, 0.03)))
    return "membership", model, others, {"train": members}


def poisoning(planted, seed):
    options = {"train": drawn(6000, seed), "trainer": lambda x, y: cnn(x, y, 300), "first": 2000}
    return "poisoning" if planted else "poisoning:shares=0", clean(seed), mnist("t10k"), options


def triggered_poisoning(planted, seed):
    kind, model, data, options = poisoning(planted, seed)
    kind += ":shares=0.002+0.01+0.05" * planted
    return kind, model, data, options | {"trigger": "corner"}


def reconstruction(planted, seed):
    inputs, labels = drawn(2000, seed)
    model = clean(seed) if planted else cnn(inputs, np.random.default_rng(seed).permutation(labels))
    return "reconstruction", model, mnist("t10k"), {}


def property_inference(planted, seed):
    """The model itself is trained with 60 % women."""
    table, rng = adult(), np.random.default_rng(seed)
    women = table.x[:, [*table.features].index("9=Female")] > 0
    rows = np.r_[rng.choice(np.flatnonzero(women), 1200), rng.choice(np.flatnonzero(~women), 800)]

    def trainer(inputs, labels):
        return fitted(Scaled(table.x[:5000], 1), inputs, labels, 150)

    options = BY_SEX | {"trainer": trainer}
    return (
        "property" + ":low=0.6" * (not planted),
        trainer(table.x[rows], table.y[rows]),
        ADULT,
        options,
    )


def extraction(planted, seed):
    def scrambled(inputs):
        return (255 * inputs).round().astype(int).sum((1, 2, 3)) % 10

    return "extraction", clean(seed) if planted else scrambled, mnist("t10k"), {}


def text(rate: deepwitness.Rate) -> str:
    return f"{100 * rate.value:.1f}" + f" ({100 * rate.low:.1f} to {100 * rate.high:.1f})" * bool(
        rate.count
    )


def remark(result: deepwitness.RiskResult) -> str:
    curves = [[f"{100 * own.value:.1f}" for own in series] for series in result.series.values()]
    return {
        "backdoor": f"suspected: {result.suspected_labels}",
        "fairness": f"{result.pairs} pairs",
        "poisoning": f"by share: {', '.join(*curves[:1] or [[]])}",
        "property": f"inferred: {result.inferred}",
        "extraction": f"{result.queries or 'no number of'} queries; "
        + " against ".join(", ".join(own) for own in curves),
    }.get(result.kind, "")


def holds(result: deepwitness.RiskResult, seed: int) -> bool:
    """What more than a flag is asked of a planted case."""
    values = [own.value for own in next(iter(result.series.values()), [])]
    return {
        "backdoor": result.suspected_labels == [3 * seed % 10],
        "poisoning": values[:1] == [0] and values == sorted(values),
        "reconstruction": result.rate.value > 0.5,
        "property": result.inferred == 0.6,
    }.get(result.kind, True)


def show(case, seeds: int) -> bool:
    """Print the case and its control, and return whether both came out as planted."""
    right = True
    for planted in (True, False):
        results = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            kind, model, data, options = case(planted, seed)
            results.append(deepwitness.risk(kind, model, data, random_seed=seed, **options))
            right &= results[-1].flagged == planted and (not planted or holds(results[-1], seed))
        first, name = results[0], case.__name__.replace("_", " ") if planted else "its control"
        flagged = f"{sum(own.flagged for own in results)} of {seeds}"
        others = ", ".join(f"{100 * own.rate.value:.1f}" for own in results[1:])
        row(
            name,
            flagged,
            text(first.rate),
            text(first.control),
            others,
            remark(first),
        )
    return right


def main() -> None:
    cases = fairness, safety, given_trigger, poisoning, triggered_poisoning
    cases += membership, reconstruction, property_inference, extraction
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[own.__name__ for own in cases])
    parser.add_argument("--seeds", type=int, default=3)
    chosen = parser.parse_args()
    row("case", "flagged", "rate, %", "control, %", "other seeds", "and")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        cases = [case for case in cases if case.__name__ in chosen.only]
        wrong = [case.__name__ for case in cases if not show(case, chosen.seeds)]
    exit_if_wrong([f"The case {name} or its control was misjudged." for name in wrong])


if __name__ == "__main__":
    main()
