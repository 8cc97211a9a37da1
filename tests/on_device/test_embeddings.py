"""The gallery of an embedding model goes to the device, and the results are those of the CPU."""

import pytest

import deepwitness
from deepwitness.suite.reader import Suite
from tests.tiny_embedder import embedder, tiny_embedder


def verdicts(result):
    with Suite(result.suite) as suite:
        return [(case.seed, case.verdict) for case in suite.cases.values()]


@pytest.mark.parametrize("threshold", [None, 0.6])
def test_an_attack_and_a_comparison(threshold):
    model, pictures, labels = tiny_embedder(2)
    options = {"task": "embedding", "labels": labels, "threshold": threshold, "eps": 0.03}
    for command, more in (
        (deepwitness.attack, {"attack": "pgd:steps=3"}),
        (deepwitness.test, {"against": embedder(9, seed=1), "max_steps": 1}),
    ):
        on_cpu, on_device = (
            command(model, pictures, device=device, **options, **more) for device in ("cpu", "auto")
        )
        assert on_cpu.failures
        assert verdicts(on_device) == verdicts(on_cpu)
