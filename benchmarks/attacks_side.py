"""The peers' side of the attack benchmarks, which runs in their environment without our code.

Each line of its input names a folder with `job.json` and `job.npz`. It writes the inputs that each
peer made into `peers.npz` there, and answers with a line of their versions, settings and times.

docs/benchmarks.md says when and why a peer departs from its defaults.
"""

import json
import random
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

sys.modules.update(visdom=MagicMock(), torchvision=MagicMock())  # adv-lib imports them unasked.
warnings.simplefilter("ignore")

import adv_lib.attacks as adv  # noqa: E402
import art.attacks.evasion as art  # noqa: E402
import foolbox  # noqa: E402
import pyautoattack  # noqa: E402
import torchattacks  # noqa: E402
from art.estimators.classification import PyTorchClassifier  # noqa: E402

INF = float("inf")
ART = "adversarial-robustness-toolbox"
CROSS_ENTROPY = "cross-entropy loss"
OUR_LEAD = 10
"""deepwitness's attacks scale the scores so that the best leads by this on average."""


class Plain(nn.Module):
    """An ONNX file of the few operators that the benchmark's networks have."""

    def __init__(self, path, mean, std):
        super().__init__()
        self.graph = onnx.load(path).graph
        arrays = {w.name: onnx.numpy_helper.to_array(w) for w in self.graph.initializer}
        self.names = [*arrays]
        self.weights = nn.ParameterList(map(torch.tensor, arrays.values())).requires_grad_(False)
        self.mean, self.std = (torch.tensor(side).view(-1, 1, 1) for side in (mean, std))
        self.entry = next(entry.name for entry in self.graph.input if entry.name not in arrays)
        self.nodes = [
            (n.op_type, [*n.input], n.output[0], {a.name: list(a.ints) or a.i for a in n.attribute})
            for n in self.graph.node
        ]

    def forward(self, x):
        values = dict(zip(self.names, self.weights, strict=True))
        values[self.entry] = (x - self.mean) / self.std
        for op, inputs, output, given in self.nodes:
            operands = [values.get(name) for name in inputs]
            if op == "Conv":
                result = functional.conv2d(
                    *operands, stride=given["strides"], padding=given["pads"][:2]
                )
            elif op == "Gemm":
                result = functional.linear(
                    operands[0], operands[1] if given.get("transB") else operands[1].T, operands[2]
                )
            elif op == "MaxPool":
                result = functional.max_pool2d(operands[0], given["kernel_shape"], given["strides"])
            elif op == "Relu":
                result = operands[0].relu()
            elif op == "Add":
                result = operands[0] + operands[1]
            elif op in ("Flatten", "Reshape"):
                result = operands[0].flatten(1)
            else:  # It only works out a shape.
                continue
            values[output] = result
        return result


class Rescaled(nn.Module):
    """The same classifier, with scores whose best leads the second by `lead` on average on `x`."""

    def __init__(self, net, x, lead):
        super().__init__()
        best = net(x).topk(2).values
        self.net, self.scale = net, lead / float((best[:, 0] - best[:, 1]).mean())
        self.eval()

    def forward(self, x):
        return self.scale * self.net(x)


class Clipped(nn.Module):
    """Some of ART's attacks clip only their final result, which may then no longer fail."""

    def forward(self, x):
        return x.clamp(0, 1)


class LogOdds(nn.Module):
    """deepwitness's loss: the log-odds against the label."""

    def forward(self, scores, one_hot):
        is_label = one_hot > 0
        return (scores.masked_fill(is_label, -INF).logsumexp(1) - scores[is_label]).sum()


class BatchedClassifier(PyTorchClassifier):
    """ART's ZOO asks for batches of one. Larger batches give it the same answers sooner."""

    def predict(self, x, **_):
        with torch.no_grad():
            return self.model(torch.as_tensor(x, dtype=torch.float32)).numpy()


@dataclass(frozen=True)
class Peer:
    """One call of a peer. The table shows the very `settings` that the call receives."""

    package: str
    method: Callable
    settings: dict
    run: Callable
    remark: str = ""

    def description(self):
        hidden = ("verbose", "batch_size") if self.package == ART else ()
        shown = [
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value!r}"
            for key, value in self.settings.items()
            if key not in hidden
        ]
        call = f"`{self.method.__name__}({', '.join(shown)})`"
        name = "ART" if self.package == ART else self.package
        return {
            "tool": f"{name} {version(self.package)}",
            "settings": f"{call}, {self.remark}" if self.remark else call,
        }


class Libraries:
    """Adapts each library's way of calling an attack to one model and one batch."""

    def __init__(self, net, x, y, target):
        self.net, self.x, self.y = net, x, y
        self.targeted = target is not None
        self.goal = torch.full_like(y, target) if self.targeted else y

    def adv_lib(self, method, remark="", **settings):
        def run():
            return method(self.net, self.x, self.y, **settings)

        return Peer("adv-lib", method, settings, run, remark)

    def foolbox(self, method, radius=None, remark="", net=None, **settings):
        def run():
            model = foolbox.PyTorchModel(net or self.net, (0, 1))
            goal = foolbox.TargetedMisclassification(self.goal) if self.targeted else self.y
            limit = {} if method is foolbox.attacks.SpatialAttack else {"epsilons": radius}
            return method(**settings)(model, self.x, goal, **limit)[1]

        return Peer("foolbox", method, settings, run, remark)

    def torchattacks(self, method, remark="", **settings):
        def run():
            attack = method(self.net, **settings)
            if self.targeted:
                attack.set_mode_targeted_by_label(quiet=True)
            return attack(self.x, self.goal)

        return Peer("torchattacks", method, settings, run, remark)

    def autoattack(self, **settings):
        def run():
            attack = pyautoattack.AutoAttack(self.net, **settings)
            return attack.run_standard_evaluation(self.x, self.y)[0]

        return Peer("pyautoattack", pyautoattack.AutoAttack, settings, run)

    def classifier(self, net=None, loss=None, shape=None, kind=PyTorchClassifier):
        loss, shape = loss or nn.CrossEntropyLoss(), shape or self.x.shape[1:]
        return kind(net or self.net, loss, shape, 10, clip_values=(0, 1))

    def art(self, method, remark="", classifier=None, generate=None, **settings):
        """`generate` replaces the plain call of the attack's method of that name."""
        classifier = classifier or self.classifier()
        x = self.x.numpy().reshape(-1, *classifier.input_shape)
        if method not in (art.ShadowAttack, art.ZooAttack):
            settings["batch_size"] = len(x)
        if method is not art.FastGradientMethod:
            settings["verbose"] = False

        def run():
            attack = method(classifier, **settings)
            if generate:
                return generate(attack, x)
            return attack.generate(x, np.eye(10, dtype=np.float32)[self.goal.numpy()])

        return Peer(ART, method, settings, run, remark)

    def art_with_both_losses(self, method, **settings):
        ours = self.classifier(Rescaled(self.net, self.x, OUR_LEAD), LogOdds())
        return [
            self.art(method, CROSS_ENTROPY, **settings),
            self.art(method, "given our log-odds loss", ours, **settings),
        ]


def one_by_one(attack, x):
    """ART's shadow attack takes one input at a time, and would take a label for a target."""
    return np.concatenate([attack.generate(image[None]) for image in x])


def learning_from_even_rows(attack, x):
    attack.generate(x[::2])
    return (x + attack.noise).clip(0, 1)


def fixed_radius_peers(use, eps):
    fb, ta, step, loss = foolbox.attacks, torchattacks, 0.1 * eps, CROSS_ENTROPY
    summed = use.classifier(loss=nn.CrossEntropyLoss(reduction="sum"))
    with_steps = {"eps": eps, "eps_step": step}
    return {
        "auto": [use.autoattack(eps=eps, version="standard", seed=0)],
        "fgsm": [
            use.torchattacks(ta.FGSM, loss, eps=eps),
            use.foolbox(fb.FGSM, eps, loss),
            *use.art_with_both_losses(art.FastGradientMethod, eps=eps),
        ],
        "bim": [
            use.torchattacks(ta.BIM, loss, eps=eps, alpha=step, steps=40),
            use.foolbox(fb.LinfBasicIterativeAttack, eps, loss, rel_stepsize=0.1, steps=40),
            *use.art_with_both_losses(art.BasicIterativeMethod, **with_steps, max_iter=40),
        ],
        "pgd": [
            use.torchattacks(ta.PGD, loss, eps=eps, alpha=step, steps=40),
            use.foolbox(fb.LinfPGD, eps, loss, rel_stepsize=0.1),
            use.adv_lib(adv.pgd_linf, loss, ε=eps, relative_step_size=0.1),
            *use.art_with_both_losses(
                art.ProjectedGradientDescent, **with_steps, max_iter=40, num_random_init=1
            ),
        ],
        "momentum": [
            use.torchattacks(ta.MIFGSM, loss, eps=eps, alpha=step, steps=20),
            *use.art_with_both_losses(art.MomentumIterativeMethod, **with_steps, max_iter=20),
        ],
        "diverse-inputs": [
            use.torchattacks(ta.DIFGSM, loss, eps=eps, alpha=step, steps=20, decay=1.0)
        ],
        "apgd": [
            use.torchattacks(ta.APGD, loss, eps=eps, steps=100),
            use.adv_lib(adv.apgd, "DLR loss", eps=eps, norm=INF),
        ],
        "rotate-translate": [use.foolbox(fb.SpatialAttack, num_rotations=31)],
        "shadow": [
            use.art(art.ShadowAttack, generate=one_by_one),
            use.art(art.ShadowAttack, "given a summed loss", summed, one_by_one),
        ],
        "universal": [
            use.art(
                art.UniversalPerturbation,
                generate=learning_from_even_rows,
                eps=eps,
                attacker_params={"epsilon": 0.02, "verbose": False},
            )
        ],
        "square": [
            use.torchattacks(ta.Square, eps=eps),
            use.art(art.SquareAttack, eps=eps, max_iter=5000),
        ],
        "spsa": [use.torchattacks(ta.SPSA, eps=eps, nb_iter=100)],
        "genattack": [use.foolbox(fb.GenAttack, eps)],
    }


def minimal_distance_peers(use, eps):
    fb, ta = foolbox.attacks, torchattacks
    probabilities = use.classifier(nn.Sequential(use.net, nn.Softmax(1)))
    softened = use.classifier(nn.Sequential(Clipped(), Rescaled(use.net, use.x, 1), nn.Softmax(1)))
    # ART's L0 attack fixes one pixel a round, and has as many rounds as the input has channels.
    pixels = use.x[0].numel()
    unflattened = nn.Sequential(nn.Flatten(), nn.Unflatten(1, use.x.shape[1:]), use.net)
    as_channels = use.classifier(unflattened, shape=(pixels, 1, 1), kind=BatchedClassifier)
    return {
        "deepfool": [
            use.adv_lib(adv.df),
            use.foolbox(fb.L2DeepFoolAttack),
            use.torchattacks(ta.DeepFool),
            use.art(art.DeepFool, epsilon=0.02),
        ],
        "newtonfool": [
            use.foolbox(
                fb.NewtonFoolAttack, None, "on scores that lead by 3", Rescaled(use.net, use.x, 3)
            ),
            use.art(
                art.NewtonFool,
                "with clipped inputs, on the softmax of scores that lead by 1",
                softened,
            ),
        ],
        "fab": [use.adv_lib(adv.fab, norm=INF), use.torchattacks(ta.FAB, eps=eps, steps=100)],
        "ddn": [use.adv_lib(adv.ddn, steps=200, levels=None), use.foolbox(fb.DDNAttack, steps=200)],
        "sigma-zero": [use.adv_lib(adv.sigma_zero)],
        "pdpgd": [use.adv_lib(adv.pdpgd, norm=1)],
        "carlini-wagner l2": [use.adv_lib(adv.carlini_wagner_l2)],
        "carlini-wagner linf": [use.adv_lib(adv.carlini_wagner_linf)],
        "carlini-wagner l0": [
            use.art(art.CarliniL0Method),
            use.art(
                art.CarliniL0Method,
                "with each pixel as a channel",
                as_channels,
                learning_rate=0.1,
                binary_search_steps=1,
                initial_const=1.0,
                warm_start=False,
            ),
        ],
        "jsma": [
            use.torchattacks(ta.JSMA, gamma=eps / pixels),
            use.art(art.SaliencyMapMethod, theta=1.0),
            use.art(art.SaliencyMapMethod, "on probabilities", probabilities, theta=1.0),
        ],
        "zoo": [
            use.art(
                art.ZooAttack,
                "with clipped inputs",
                use.classifier(nn.Sequential(Clipped(), use.net), kind=BatchedClassifier),
                max_iter=300,
                binary_search_steps=9,
                use_resize=False,
                use_importance=False,
            )
        ],
        "boundary": [use.foolbox(fb.BoundaryAttack)],
    }


def run_job(folder):
    job = json.loads((folder / "job.json").read_text("utf-8"))
    torch.set_num_threads(job["threads"])
    net = Plain(job["model"], job["mean"], job["std"]).eval()
    with np.load(folder / "job.npz") as arrays:
        x, y = torch.tensor(arrays["x"]), torch.tensor(arrays["y"])
    if job["rescaled"]:
        net = Rescaled(net, x, OUR_LEAD)
    torch.autograd.grad(net(warm := x.clone().requires_grad_()).sum(), warm)
    use = Libraries(net, x, y, job["target"])
    peers = fixed_radius_peers(use, job["eps"]) | minimal_distance_peers(use, job["eps"])
    made, described = [], []
    for peer in peers[job["name"]]:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        started = time.perf_counter()
        made.append(torch.as_tensor(peer.run()).detach().float().reshape(x.shape).numpy())
        described.append(peer.description() | {"seconds": time.perf_counter() - started})
    np.savez(folder / "peers.npz", made=made)
    return described


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            answer = run_job(Path(json.loads(line)))
        print(json.dumps(answer), flush=True)
