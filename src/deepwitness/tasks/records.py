"""Comparing the tasks of two suites, or of a suite and the job that resumes it."""

from collections.abc import Mapping
from typing import Any

from deepwitness.core.gallery_task import GALLERY, GalleryTask
from deepwitness.tasks.choice import stored_task, task_record


def same_task(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, bool]:
    """Compare the tasks in two records of a model.

    Each result stands under the words that complete "was made with another ...".
    """
    records = task_record(first), task_record(second)
    same_options = _without_gallery(records[0]) == _without_gallery(records[1])
    same_gallery = True
    if same_options and records[0] != records[1]:
        ours, theirs = stored_task(first), stored_task(second)
        assert isinstance(ours, GalleryTask)
        assert isinstance(theirs, GalleryTask)
        same_gallery = ours.has_gallery_of(theirs)
    return {
        "--task or --tolerance, or other options of the task": same_options,
        "set of inputs or labels (each embedding is judged among all the others)": same_gallery,
    }


def _without_gallery(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's record without the embeddings of the data, as a report shows it."""
    parameters = {key: value for key, value in record["parameters"].items() if key != GALLERY}
    return {**record, "parameters": parameters}
