"""Every generator on a detector, a segmenter, a multi-label classifier and an embedding model."""

from itertools import cycle

import pytest

import deepwitness
from deepwitness.generators import GENERATORS
from tests import tiny_detector, tiny_embedder, tiny_multilabel, tiny_segmenter
from tests.generators.test_contract import specified
from tests.small_batches import small_batches  # noqa: F401


def detection():
    module, pictures, _ = tiny_detector.example(2)
    return module, pictures, {"boxes": "yolov5"}


def segmentation():
    module, pictures, masks = tiny_segmenter.example(2)
    return module, (pictures, masks), {}


def multilabel():
    module, pictures, labels = tiny_multilabel.example(3, hidden=True, wrong=1)
    return module, (pictures, labels), {}


def embedding():
    module, pictures, labels = tiny_embedder.tiny_embedder(2)
    return module, (pictures, labels), {}


EXAMPLES = multilabel, segmentation, embedding, detection
LINEAR_PROGRAMS = "activation-tree", "concolic-lp", "same-path"
OTHERS = sorted({*GENERATORS.names()} - {"auto", "deepxplore", *LINEAR_PROGRAMS})
# The whole product would take minutes, so the other generators take the tasks in turn.
PAIRS = [
    *(("auto", example) for example in EXAMPLES),
    *zip(LINEAR_PROGRAMS, EXAMPLES, strict=False),
    *zip(OTHERS, cycle(EXAMPLES[:3])),
]


@pytest.mark.parametrize(("generator", "example"), PAIRS)
def test_a_generator_stores_tests_whose_record_holds(generator, example):
    module, data, options = example()
    options |= {"task": example.__name__, "criterion": "nc:threshold=0.4", "max_steps": 2}
    result = deepwitness.test(module, data, 0.2, generator=specified(generator), **options)
    assert result.steps
    assert result.failures or generator != "auto"
    assert deepwitness.replay(result.suite, model=module).problems == []


@pytest.mark.parametrize("generator", LINEAR_PROGRAMS)
def test_linear_programs_refuse_a_detector_that_is_not_piecewise_linear(generator):
    module, data, options = detection()
    with pytest.raises(deepwitness.InputError, match="piecewise linear"):
        deepwitness.test(module, data, 0.2, generator=generator, **options)
