"""The boxes and masks that are expected of stored tests whose picture was moved."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deepwitness.conditions import chosen
from deepwitness.core.answers import as_answer, object_array
from deepwitness.core.arrays import Array
from deepwitness.core.images import image_layout
from deepwitness.core.task import SpatialTask
from deepwitness.regions import relations
from deepwitness.suite.reader import Suite


def moved_labels(suite: Suite, of_seeds: Mapping[int, Any]) -> dict[int, Array]:
    """Return what is expected of each test that may have been moved, by its id.

    It is worked out anew from the test's parameters and from what is expected of its seed, by the
    seed's id. So it also serves for another model.
    """
    task, moved = suite.task, dict[int, Array]()
    if not isinstance(task, SpatialTask) or not suite.oracle.get("keeps_labels", True):
        return moved
    for region_id, region in suite.regions.items():
        tests = [c for c in suite.cases.values() if c.region == region_id and c.id != c.seed]
        if not tests or region["kind"] not in (chosen.KIND, relations.KIND):
            continue
        expected = object_array(as_answer(of_seeds[test.seed]) for test in tests)
        parameters = torch.tensor([test.details["parameters"] for test in tests])
        if region["kind"] == chosen.KIND:
            conditions = chosen.Conditions.from_description(region)
            axes = len(conditions.limits[0])
            codes, severities = parameters[:, :-axes], parameters[:, -axes:]
            expected = conditions.moved_labels(task, expected, codes, severities)
        else:
            # The built-in transformations have the first amounts, so no user's code is needed.
            layout = image_layout(tuple(suite.data["shape"]))
            valid_range = np.array(region["low"]), np.array(region["high"])
            built_in = relations.Relations(region["built_in"], (), layout, valid_range)
            expected = built_in.moved_labels(task, expected, parameters[:, :0], parameters)
        moved |= {test.id: np.asarray(label) for test, label in zip(tests, expected, strict=True)}
    return moved
