"""Replaying the stored answer to a question of `verify` that is not about seeds.

A suite's *claim* holds the question, such as a VNN-LIB property, and its answer. The *witnesses*
are the inputs that support the answer. Proofs need the model as a graph of known operators.
"""

import json
from dataclasses import asdict

import numpy as np
import torch

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.results import ReplayResult
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict
from deepwitness.verification.questions import Answer, Question
from deepwitness.verification.questions.modes import QUESTIONS


def is_same_question(suite: Suite, question: Question) -> bool:
    current = json.loads(json.dumps(asdict(question)))
    return suite.claim is not None and suite.claim["question"] == current


def replay_claim(suite: Suite, model: LoadedModel, same: bool) -> ReplayResult:
    """Run the stored witnesses again. If it is the `same` model, also make the proofs again."""
    assert suite.claim is not None
    question = QUESTIONS[suite.claim["mode"]](**suite.claim["question"])
    witnesses = torch.from_numpy(suite.inputs(suite.cases))
    if model.outputs != suite.data["outputs"]:
        raise InputError(
            f"{model.source.name} has {model.outputs} outputs, and the suite's model had "
            f"{suite.data['outputs']}.\nPass a model for the same task."
        )
    before = np.array([case.verdict is Verdict.FAILED for case in suite.cases.values()], dtype=bool)
    now = question.failing(model, witnesses) if len(witnesses) else before
    problems = []
    if same and question.needs_graph and not isinstance(model, GraphModel):
        problems = ["the model does not fit the graph, so its proofs cannot be made again"]
    elif same:
        stored = Answer(**suite.claim["answer"], witnesses=list(witnesses))
        problems = list(question.faults(model, stored, Budget.to_repeat(suite.claim["work"])))
    return ReplayResult(
        passed=not problems if same else not now.any(),
        same_model=same,
        tests=len(witnesses),
        failures=int(now.sum()),
        fixed=int((before & ~now).sum()),
        newly_failing=int((now & ~before).sum()),
        problems=problems,
        still_failing=int((now & before).sum()),
    )
