"""The command `verify`, which proves or falsifies robustness or a property.

Local robustness and smoothing get a verdict for each seed. Every other mode poses one *question*
about the model as a whole, such as whether a VNN-LIB property holds.
"""

from pathlib import Path

from deepwitness.commands.parts.conclusion import conclude
from deepwitness.commands.parts.proof_jobs import proof_job
from deepwitness.commands.parts.smoothing_jobs import smooth
from deepwitness.core.budget import Budget
from deepwitness.core.precision import plain_torch
from deepwitness.core.results.proofs import VerifyResult
from deepwitness.core.time_limit import TimeLimit
from deepwitness.engine.executor import open_pool
from deepwitness.engine.job import DEFAULT_SECONDS
from deepwitness.engine.lifecycle import open_session
from deepwitness.engine.stages.question import answer_question
from deepwitness.engine.stages.verification import verify_seeds
from deepwitness.options.declaration import command
from deepwitness.options.proofs import LOCAL_ROBUSTNESS, SMOOTHING, VerifyOptions
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.patches import patches_on
from deepwitness.preparation.questions import choose_mode, pose
from deepwitness.preparation.time_limits import within_budget
from deepwitness.replays.claims import is_same_question
from deepwitness.replays.resume_check import check_same_job
from deepwitness.reports.destinations import check_out, out_folder
from deepwitness.reports.files import RESULT, check_destination
from deepwitness.reports.proofs import summarise_verify, write_result
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.folders import resumed_folder
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, package_versions, writing
from deepwitness.verification.robustness import require_seed_proofs


@command(VerifyOptions)
@plain_torch()
def verify(options: VerifyOptions) -> VerifyResult:
    """Prove or falsify that each input is robust within `eps` or against a `patch`, or that a
    `property` file holds.

    `model` and `data` are as for `test`. Without `budget` or `max_steps`, it takes up to a minute.
    The `mode` "smoothing" certifies the smoothed model instead, and runs until all draws are made.
    """
    mode = choose_mode(options)
    check_out(options)
    if options.result is not None:
        check_destination(Path(options.result), RESULT)
    if mode == SMOOTHING:
        terminal = Terminal(options.verbose)
        return conclude(smooth(options, terminal), summarise_verify, terminal)
    if mode != LOCAL_ROBUSTNESS:
        folder = _answer_one_question(options, mode)
        return conclude(folder, summarise_verify, Terminal(options.verbose))
    with open_pool(options) as pool:
        setup = prepare(options)
        require_seed_proofs(setup.model, "verify", options.norm, or_search=True)
        setup = within_budget(setup, options, resumed_folder(options), pool, workers_run="a part")
        if options.patch is not None:
            ball, notes = patches_on(setup.data, options.patch)
        else:
            ball, notes = ball_around(setup.data, options.required_radius(), options.norm)
        job = proof_job("verify", options, setup, ball, notes, {"mode": mode}, pool)
        with open_session(job, pool) as session:
            session.run(verify_seeds)
    return conclude(job.folder, summarise_verify, job.terminal)


def _answer_one_question(options: VerifyOptions, mode: str) -> Path:
    """Store the answer, and return the suite's folder. A resumed run keeps a complete answer."""
    question, model, description = pose(mode, options)
    if options.uses_workers:
        description["notes"].append("One question is not split, so no workers were used.")
    folder, seconds = out_folder(options.out), options.seconds(DEFAULT_SECONDS)
    with exclusive(folder):
        Terminal(options.verbose).line("Model", description["model"]["name"])
        resumed, is_answered = resumed_folder(options) is not None, False
        earlier_work = None
        if resumed:
            with Suite(folder) as suite:
                same = {"question": is_same_question(suite, question)}
                check_same_job(suite, "verify", {"mode": mode}, model, same)
                is_answered = suite.runs[-1].stop_reason == "complete"
                earlier_work = suite.claim["work"] if suite.claim else 0
        if not is_answered:
            settings = options.recorded() | {"budget": seconds, "mode": mode} | package_versions()
            with writing(folder, "verify", settings, resumed) as writer:
                writer.describe(**description)
                budget = Budget(seconds, options.max_steps, limit=TimeLimit(options.budget))
                answer_question(question, model, budget, writer, earlier_work)
        if options.result is not None:
            with Suite(folder) as suite:
                write_result(suite, Path(options.result))
    return folder
