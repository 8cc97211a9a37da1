"""The command `attack`, which measures robust accuracy.

It plans a *job*, which holds the checked model, data and options. A *session* then runs the job,
on the `pool` of workers if there is one, and writes its suite.
"""

from functools import partial

from deepwitness.commands.parts.attack_jobs import choose_attacks, plan_attacks
from deepwitness.commands.parts.conclusion import conclude
from deepwitness.core.precision import plain_torch
from deepwitness.core.results.attack import AttackResult
from deepwitness.engine.executor import open_pool
from deepwitness.engine.lifecycle import open_session
from deepwitness.engine.stages.attack import attack_seeds
from deepwitness.options.commands import AttackOptions
from deepwitness.options.declaration import command
from deepwitness.options.search import DEFAULT_CRITERION
from deepwitness.preparation.inputs import prepare, with_earlier_training
from deepwitness.preparation.time_limits import WorkersRun, within_budget
from deepwitness.reports.attacks import summarise_attack
from deepwitness.reports.destinations import check_out
from deepwitness.suite.folders import resumed_folder


@command(AttackOptions)
@plain_torch()
def attack(options: AttackOptions) -> AttackResult:
    """Try to break each input within `eps`, and count those that withstand it.

    `model` and `data` are as for `test`. Several attacks run in turn, each on the inputs that are
    left. Without `budget`, `max_steps` or `queries`, every attack runs to its own end.
    """
    attacks = choose_attacks(options)
    check_out(options)
    with open_pool(options) as pool:
        setup = prepare(with_earlier_training(options))
        # Some criteria make the coordinator run all seeds, which shows only once they are built.
        seeds: WorkersRun = "a part" if options.criterion == DEFAULT_CRITERION else "none"
        setup = within_budget(setup, options, resumed_folder(options), pool, workers_run=seeds)
        job, plan = plan_attacks(options, attacks, setup, pool=pool)
        with open_session(job, pool) as session:
            session.run(partial(attack_seeds, plan=plan))
    return conclude(job.folder, summarise_attack, job.terminal)
