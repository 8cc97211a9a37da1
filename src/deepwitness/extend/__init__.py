"""The public types for writing a criterion, attack, generator, oracle or task of your own.

Name your class or function as `FILE.py:NAME` wherever an option takes a method. An installed
package can instead register it under a name, in a module that it lists in the entry-point group
`deepwitness`. `deepwitness.extend.contracts` has the checks that every method should pass.
"""

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.answers import Reference
from deepwitness.core.batch import Batch
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Criterion, Hits
from deepwitness.core.detections import Detections
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.goals import Goals
from deepwitness.core.masks import Mask
from deepwitness.core.model import Access, Layer, Model
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.task import (
    DescribedTask,
    GradedTask,
    LinearTask,
    MeasuredTask,
    MultiOutputTask,
    RelativeTask,
    SpatialTask,
    Task,
)
from deepwitness.core.task_fitting import Fit, FittedTask, LabelSource, ModelFacts
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.generators import GENERATORS
from deepwitness.oracles import ORACLES
from deepwitness.tasks import TASKS
from deepwitness.tasks.base import OutputTask

register_criterion = CRITERIA.register
register_generator = GENERATORS.register
register_oracle = ORACLES.register
register_task = TASKS.register

__all__ = [
    "Access",
    "Batch",
    "Bits",
    "Criterion",
    "DescribedTask",
    "Detections",
    "Fit",
    "FittedTask",
    "Generator",
    "Goals",
    "GradedTask",
    "Hits",
    "LabelSource",
    "Layer",
    "LinearTask",
    "Mask",
    "MeasuredTask",
    "Model",
    "ModelFacts",
    "MultiOutputTask",
    "Oracle",
    "OracleContext",
    "OutputTask",
    "Proposal",
    "Reference",
    "RelativeTask",
    "Search",
    "Setting",
    "SpatialTask",
    "Task",
    "Trace",
    "Trial",
    "Verdicts",
    "attack",
    "register_criterion",
    "register_generator",
    "register_oracle",
    "register_task",
]
