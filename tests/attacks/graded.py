"""The tiny detector, segmenter and multi-label model, as the tests of the attacks run them."""

import numpy as np
import torch

import deepwitness
from deepwitness.reports.metrics import worst_cases
from deepwitness.suite.reader import Suite
from tests import tiny_detector, tiny_multilabel, tiny_segmenter


def detector(count=3):
    """Return the model, the data and the options for a command."""
    module, pictures, labels = tiny_detector.example(count)
    size = [tiny_detector.WIDTH, tiny_detector.HEIGHT] * 2
    objects = [{"boxes": label.boxes * size, "labels": label.classes} for label in labels]
    return module, (tiny_detector.as_inputs(pictures), objects), {"boxes": "yolov5"}


def segmenter(count=3):
    module, pictures, masks = tiny_segmenter.example(count)
    return module, (pictures, masks), {"task": "segmentation"}


def tagger(count=8):
    module, pictures, labels = tiny_multilabel.example(count)
    return module, (pictures, labels), {"task": "multilabel"}


def run(example, eps, command=deepwitness.attack, **options):
    module, data, own_options = example
    return command(module, data, eps, **own_options | options)


def worst(result):
    """Return each seed's most damaging stored case, and their inputs."""
    with Suite(result.suite) as suite:
        cases = worst_cases(suite)
        return cases, torch.from_numpy(np.array(suite.inputs(case.id for case in cases)))


def findings(result):
    with Suite(result.suite) as suite:
        return suite.findings
