"""What a model's outputs can mean, with one file per task. `core.task` has the protocol."""

from deepwitness.core.registry import Registry
from deepwitness.core.task import Task

TASKS = Registry[Task]("task", __name__)
