"""The command `test`, which generates tests for coverage and for failures.

It checks the options and gathers a `Job`: the model, the seeds, the *region* of allowed changes,
and the *oracle* that decides whether a test fails. A *session* runs the job, and writes its suite.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from deepwitness.commands.parts.conclusion import conclude
from deepwitness.commands.parts.gates import check_accuracy_gate, check_coverage_gate
from deepwitness.core.batch import Batch
from deepwitness.core.criterion import Criterion
from deepwitness.core.errors import InputError
from deepwitness.core.oracle import Oracle
from deepwitness.core.precision import plain_torch
from deepwitness.core.registry import Choice
from deepwitness.core.results.generation import TestResult
from deepwitness.criteria import CRITERIA
from deepwitness.engine.data_shards import predict
from deepwitness.engine.executor import open_pool
from deepwitness.engine.job import Job
from deepwitness.engine.lifecycle import open_session
from deepwitness.engine.stages.search import generate_tests
from deepwitness.engine.stages.until import read_until
from deepwitness.generators import GENERATORS, check_supported
from deepwitness.options.commands import TestOptions
from deepwitness.options.declaration import command
from deepwitness.options.values import parse_names
from deepwitness.oracles import ORACLES
from deepwitness.preparation.criteria import MOST_SEARCHED, prepare_criteria
from deepwitness.preparation.inputs import prepare, with_any_task, with_earlier_training
from deepwitness.preparation.oracles import METAMORPHIC, ConfiguredOracle, Seeds, choose_oracle
from deepwitness.preparation.regions import Relations, check_region_options, region_for_test
from deepwitness.preparation.scene_learning import learn_scene
from deepwitness.preparation.time_limits import within_budget
from deepwitness.preparation.user_objects import several
from deepwitness.preparation.validity_filters import Filters
from deepwitness.reports.destinations import check_out
from deepwitness.reports.summary import summarise_test
from deepwitness.suite.folders import resumed_folder
from deepwitness.validity import FILTERS

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

TRANSFORMING_GENERATORS = ("deeptest", "homrs")
"""These need no region to be named, since they bring their own transformations."""


@command(TestOptions)
@plain_torch()
def test(options: TestOptions) -> TestResult:
    """Generate tests within `eps` of each input, to close coverage and to find failures.

    In place of `eps`, `conditions` such as "fog,defocus" asks for each input's mildest failure
    under those, alone or combined.

    `model` is a file, `file.py:factory`, a Hugging Face name, a PyTorch or Keras model, an
    estimator, or a function of a batch. `data` is a file, a folder of images, an array, a tensor, a
    data frame, a PyTorch data set or loader, or an (inputs, labels) pair. `against` also takes a
    list of models, and `holds`, `relations` and `decoder` take Python objects.

    Without `budget` or `max_steps`, the first round of attack finishes, and the search then takes
    up to a minute. Anything that cannot be used raises `InputError` before a file is written.
    Ctrl-C, or an exception in a function of yours, is raised once the suite and its report are
    finished.
    """
    generator = GENERATORS.choose(options.generator)
    is_metamorphic = ORACLES.choose(options.oracle).name == METAMORPHIC
    transforms_seeds = is_metamorphic or generator.name in TRANSFORMING_GENERATORS
    relations = check_region_options(options, transforms_seeds)
    is_transformed = relations is not None or options.conditions is not None
    if is_metamorphic and not is_transformed:
        raise InputError(
            "the metamorphic oracle judges transformed seeds.\n"
            "Pass --relations or --conditions in place of --eps, --patch or --latent."
        )
    oracle = choose_oracle(options.oracle, options.against, options.holds, relations is not None)
    criteria = CRITERIA.choose_all(options.criterion_names)
    check_out(options)

    with open_pool(options) as pool:
        job = _prepare_job(options, relations, oracle, criteria, pool)
        model, stored_criteria = job.criteria_set.model, job.criteria_set.stored
        until = read_until(options.until, model, job.region, stored_criteria, oracle.name)
        job.other_settings["until_radius"] = until and until.radius
        if job.setting.moves_labels and oracle.name == "statistical":
            raise InputError(
                "the statistical oracle cannot move boxes or masks with a picture.\n"
                "Leave out the geometric changes, or use the default oracle."
            )
        check_supported(generator, job.setting)
        with open_session(job, pool) as session:
            session.run(partial(generate_tests, generator=generator, until=until))
    return conclude(job.folder, summarise_test, job.terminal)


# Without this, pytest would collect the function from any test module that imports it.
test.__test__ = False  # type: ignore[attr-defined]


def _prepare_job(
    options: TestOptions,
    relations: Relations | None,
    oracle_choice: Choice[Oracle],
    criteria: list[Choice[Criterion]],
    pool: "WorkerPool | None",
) -> Job:
    filter_choice = None if options.validity is None else FILTERS.choose(options.validity)
    validity_filter = filter_choice.build() if filter_choice else None
    judges_raw_outputs = options.holds is not None or oracle_choice.name == "nan"
    setup_options = with_earlier_training(options)
    setup = prepare(with_any_task(setup_options) if judges_raw_outputs else setup_options)
    # A scene is learned from all seeds, as a part of loading.
    scene = None if relations is None or options.scene is None else learn_scene(options, setup)
    # The oracle runs other models, or many draws, on the seeds too.
    further_passes = 3 * len(several(options.against)) + oracle_choice.parameters.get("draws", 0)
    setup = within_budget(
        setup, options, resumed_folder(options), pool, further_passes, workers_run="all"
    )

    filters = Filters(setup, resumed_folder(options))
    scene_notes = []
    if relations is not None and scene is not None:
        relations, scene_notes = (relations[0], [scene.relation, *relations[1]]), scene.notes
        filters.learned |= scene.learned
    region, notes = region_for_test(options, relations, setup, filters)
    notes += scene_notes
    if not setup.model.layers and not options.asks_for_coverage:
        criteria = []
        notes.append("This run looks for failures, and measures no coverage.")
    with setup.time_limit.paused():
        criteria_set = prepare_criteria(criteria, setup, lambda: region, MOST_SEARCHED)
    check_coverage_gate(options, criteria_set.stored)
    check_accuracy_gate(options, setup)

    prediction = predict(setup, pool)
    seeds = Seeds.of(region, setup.expected(prediction.answers), setup.data.context_of())
    oracle = ConfiguredOracle.build(
        oracle_choice,
        criteria_set.model,
        seeds,
        against=options.against,
        holds=options.holds,
        trust=options.trust,
    )
    validity = None
    if filter_choice and validity_filter:
        filters.fit(validity_filter, "--validity")
        validity = {"name": validity_filter.name, "parameters": filter_choice.parameters}
    return Job(
        command="test",
        options=options,
        setup=setup,
        prediction=prediction,
        region=region,
        oracle=oracle,
        criteria_set=replace(criteria_set, learned=criteria_set.learned | filters.learned),
        notes=[*oracle.accuracy_notes(Batch(seeds.inputs, seeds.context), seeds.expected), *notes],
        validity_filter=validity_filter,
        generates_tests=True,
        may_grow=True,
        other_settings={
            "oracle": oracle_choice.text,
            "until": ",".join(parse_names(options.until)) or None,
        },
        other_records={"validity": validity},
    )
