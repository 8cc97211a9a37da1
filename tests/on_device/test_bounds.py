"""Bounds are made and kept on the device of their box, and equal those made on the host."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.bounds import crown_ibp, graph_lowering, intervals
from deepwitness.bounds.robustness import prove_by_intervals
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.region import Ball
from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.goals import ReachabilityProver
from deepwitness.verification.robustness import robustness
from tests import networks, tiny_segmenter
from tests.transfers import HOST
from tests.verification import exact

PLACE = Device("auto").place


def ball(centres, radius, device, norm="linf"):
    return Ball(centres, radius, np.array(0.0), np.array(1.0), norm=norm).to(device)


def test_screenings_and_bisections_prove_the_same_goals(monkeypatch):
    torch.manual_seed(0)
    body = [nn.Conv2d(1, 6, 2), nn.ReLU(), nn.Conv2d(6, 2, 3), nn.ReLU(), nn.MaxPool2d(2)]
    end = [nn.Conv2d(2, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(2, 2)]
    module, seeds = nn.Sequential(*body, *end).eval(), torch.rand(2, 1, 7, 7)
    model, points = load_model(module, (1, 7, 7)), seeds + 0.3 * torch.randn(50, 2, 1, 7, 7).sign()
    layers, neurons = np.repeat([1, 2], 40), np.arange(80) % 2
    values = [module[:end](points.flatten(0, 1).clamp(0, 1)).flatten(1)[:, :2] for end in (3, 6)]
    found = torch.cat([each.detach().amax(0).repeat(20) for each in values]).numpy()
    ends = found + np.tile(np.linspace(-0.01, 0.2, 40), 2)
    goals = Goals(np.arange(80), layers, neurons, ends, np.full(80, np.inf))
    monkeypatch.setattr("deepwitness.verification.goal_schedule.LayerWork.job_price", np.inf)

    provers = [
        ReachabilityProver(model, ball(seeds, 0.3, at), goals, Budget()) for at in (HOST, PLACE)
    ]
    with torch.no_grad():
        assert not any(step for prover in provers for step in prover.search())
    assert provers[0]._layers[0].tight.bisections
    assert 0 < provers[0].proved.sum() < 80
    assert (provers[0].proved == provers[1].proved).all()


def test_intervals_send_back_only_their_verdicts(copied):
    model = load_model(module := networks.build("pooled"), networks.IMAGE)
    seeds = torch.rand(4, *networks.IMAGE, generator=torch.Generator().manual_seed(0))
    labels, neurons = module(seeds).argmax(1).numpy(), np.arange(0, 200, 10)
    goals = Goals(neurons, 0 * neurons, neurons, np.zeros(20), np.full(20, np.inf))
    boxes = [ball(seeds, 1e-5, device).box(np.arange(4)) for device in (HOST, PLACE)]

    on_host, on_device = (intervals.excluded(model, box, goals) for box in boxes)
    assert 0 < on_host.sum() < on_host.size
    assert (on_device == on_host).all()
    assert prove_by_intervals(model, boxes[1], labels).all()
    assert not prove_by_intervals(model, boxes[1], (labels + 1) % model.classes).any()
    assert copied.total() == on_host.size + 2 * 2 * len(seeds)


@pytest.mark.parametrize("name", ["pooled", "smooth"])
def test_one_relaxation_stays_on_the_device(name, copied):
    model = load_model(networks.build(name), networks.IMAGE)
    seed = torch.full((1, *networks.IMAGE), 0.5)
    bounds = []
    for device in (HOST, PLACE):
        problem = robustness(model, ball(seed, 0.01, device).box(np.arange(1)), np.array(0))
        bounds.append(crown_ibp.upper_bounds(model.graph, problem.box, problem.rows, 2, Budget()))
    assert (bounds[1].device, copied.total()) == (PLACE, 0)
    assert bounds[0].isfinite().all()
    torch.testing.assert_close(bounds[1].cpu(), bounds[0])


@pytest.mark.parametrize(("inputs", "norm", "radius"), [(2, "linf", 0.5), (120, "l2", 3.0)])
def test_branch_and_bound_keeps_its_sub_domains_on_the_device(inputs, norm, radius, copied):
    model = load_model(module := exact.network(inputs, 6, 6, 2, seed=1), (inputs,))
    seed = torch.full((1, inputs), 0.5)
    attempts = []
    for device in (HOST, PLACE):
        box = ball(seed, radius, device, norm).box(np.arange(1))
        attempt = Attempt(robustness(model, box, module(seed).argmax().numpy()), attack=False)
        attempt._attack_work = np.inf
        for candidates in attempt.run(Budget(max_steps=3)):
            assert candidates.points.device == device
        attempts.append(attempt)
    on_host, on_device = attempts
    assert on_device.rounds == on_host.rounds > 1
    assert on_device.proved.tolist() == on_host.proved.tolist()
    torch.testing.assert_close(on_device.root_bounds, on_host.root_bounds)
    assert copied.total() < 10 * on_device.rounds


def test_cutting_planes_give_the_same_bounds_on_the_device(monkeypatch):
    monkeypatch.setattr(graph_lowering, "SPARSE_WEIGHTS", 0)
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 2, 3, 2), nn.ReLU(), nn.Conv2d(2, 2, 3), nn.ReLU()
    module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(18, 2)).requires_grad_(False)
    model, seed, bounds = load_model(module, (1, 11, 11)), torch.rand(1, 1, 11, 11), []
    for device in (HOST, PLACE):
        box = ball(seed, 0.5, device).box(np.arange(1))
        attempt = Attempt(robustness(model, box, module(seed).argmax().numpy()), attack=False)
        attempt._attack_work, attempt.root.cut_level = np.inf, 1
        list(attempt.run(Budget(max_steps=3)))
        assert attempt.rounds == 2
        bounds.append(attempt.root_bounds)
    torch.testing.assert_close(*bounds, rtol=0, atol=1e-3)


def test_verify_gives_the_same_verdicts_and_the_provers_send_little_back(copied, tmp_path):
    module = exact.network(2, 6, 2, seed=2)
    seeds = torch.rand(4, 2, generator=torch.Generator().manual_seed(0))
    module[-1].bias -= module(seeds).mean(0)
    on_host, on_device = (
        deepwitness.verify(module, seeds, 0.1, device=device, out=tmp_path / device)
        for device in ("cpu", "auto")
    )
    assert on_device.verdicts == on_host.verdicts
    assert {"proved", "falsified"} == set(on_host.verdicts)
    by_provers = [count for name, count in copied.items() if name.startswith(("bounds", "verif"))]
    assert 0 < sum(by_provers) < 10 * len(seeds)


def test_pixels_are_proved_on_the_device_as_on_the_host(copied):
    network, pictures, _ = tiny_segmenter.example(1, stride=2)
    options = {"task": "segmentation", "tolerance": 0.2}
    host, device = (
        deepwitness.verify(network, pictures[..., :8, :8], 2 / 255, device=device, **options)
        for device in ("cpu", "auto")
    )
    assert 0 < host.certified_pixel_accuracy == device.certified_pixel_accuracy < 1
