"""Running `verify --mode smoothing`, in a new suite or a resumed one."""

from functools import partial
from pathlib import Path
from typing import Any

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.engine.executor import open_pool
from deepwitness.engine.stages.smoothing import claim_of, count_votes, store_inputs
from deepwitness.options.proofs import SMOOTHING, VerifyOptions
from deepwitness.preparation.data_origin import add_origin, link_to_data
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.smoothing import check_smoothing_options, plan_smoothing
from deepwitness.preparation.time_limits import within_budget
from deepwitness.replays.smoothing import votes_to_resume
from deepwitness.reports import wording
from deepwitness.reports.destinations import out_folder
from deepwitness.reports.duration import ReportDuration
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.folders import resumed_folder
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, package_versions, writing
from deepwitness.verification.smoothing.certify import Votes


def smooth(options: VerifyOptions, terminal: Terminal) -> Path:
    """Count the votes around each input, and return the suite's folder.

    The work is fixed by the number of draws, so there is no time limit unless one is given.
    """
    check_smoothing_options(options)
    with open_pool(options) as pool:
        setup = prepare(options)
        setup = within_budget(setup, options, resumed_folder(options), pool, keeps_sample=True)
        setup.time_limit.reserve = partial(ReportDuration(values=0).seconds, len(setup.data), 0, 0)
        plan = plan_smoothing(options, setup)
        answers = setup.predictions()
        expected, description = setup.expected(answers), _description(setup, answers, plan.notes)
        add_origin(description, options, setup.data)
        folder, seconds = out_folder(options.out), options.seconds(None)
        with exclusive(folder):
            votes: dict[int, Votes] = {}
            referred = frozenset[int]()
            if resumed := resumed_folder(options) is not None:
                with Suite(folder) as suite:
                    votes, expected = votes_to_resume(suite, plan.certify, setup, expected)
                    referred = suite.referred
            terminal.setup(description)
            inputs = wording.count(len(expected), "input")
            terminal.line("Draws", f"{plan.certify.draws:,} for each of {inputs}")
            settings = options.recorded() | package_versions() | {"mode": SMOOTHING}
            settings["radius_text"] = options.required_radius().text or None
            with writing(folder, "verify", settings, resumed) as writer:
                link_to_data(writer, description, setup.data)
                with writer.batch():
                    writer.describe(claim=claim_of(plan, votes))
                    if not resumed:
                        writer.describe(**description)
                        store_inputs(setup, answers, expected, writer)
                    elif options.store_seeds:
                        writer.keep_inputs(referred)
                with terminal.progress("inputs") as bar:
                    count_votes(
                        plan,
                        setup,
                        expected,
                        votes,
                        budget=Budget(seconds, options.max_steps, limit=setup.time_limit),
                        writer=writer,
                        pool=pool,
                        progress_bar=bar,
                    )
    return folder


def _description(setup: Setup, answers: Array, notes: list[str]) -> dict[str, Any]:
    description = setup.describe(answers)
    description["notes"] += notes
    description["data"]["outputs"] = setup.model.outputs
    return description
