"""The segmentation task, against naive loops and PyTorch's own upsampling."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import deepwitness
from deepwitness.core.answers import NO_LABEL, Reference, object_array
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.tasks.choice import choose_task, with_parameters
from tests import tiny_segmenter as tiny

TASK = {"task": "segmentation"}


def naive_metrics(predicted, labels, ignore=255):
    confusion = np.zeros((8, 8))
    for guess, label in zip(predicted.ravel(), labels.ravel(), strict=True):
        if label != ignore:
            confusion[label, guess] += 1
    ious = []
    for index in range(8):
        if union := confusion[index].sum() + confusion[:, index].sum() - confusion[index, index]:
            ious.append(confusion[index, index] / union)
    return {"miou": np.mean(ious), "pixel_accuracy": np.trace(confusion) / confusion.sum()}


def upsampled(logits, size):
    return functional.interpolate(logits, size, mode="bilinear", align_corners=False)


def fitted(channels, size, mask_size, tolerance=0.0, kind="logits"):
    layout = {"kind": kind, "channels": channels, "channels_last": False}
    layout |= {"size": size, "mask_size": mask_size}
    return with_parameters(choose_task("segmentation", tolerance), {"layout": layout})


def masks(*arrays):
    return object_array(Mask.of(np.array(array)) for array in arrays)


class Ending(nn.Module):
    def __init__(self, network, ending):
        super().__init__()
        self.network, self.ending = network, ending

    def forward(self, pictures):
        return self.ending(self.network(pictures))


FORMS = {
    "logits": lambda z: z,
    "channels last": lambda z: z.permute(0, 2, 3, 1),
    "flattened": lambda z: z.flatten(2).mT,
    "dictionary": lambda z: {"aux": -z, "out": z},
    "probabilities": lambda z: upsampled(z, (16, 24)).softmax(1).permute(0, 2, 3, 1),
    "mask": lambda z: upsampled(z, (16, 24)).argmax(1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_output_gives_the_metrics_of_a_naive_loop(form):
    network, pictures, labels = tiny.example(3, stride=2)
    predicted = upsampled(network(torch.tensor(pictures)), (16, 24)).argmax(1).numpy()
    result = deepwitness.inspect(Ending(network, FORMS[form]).eval(), {"x": pictures, "y": labels})
    assert result.task == "segmentation"
    assert result.metrics == pytest.approx(naive_metrics(predicted, labels))
    assert 0.5 < result.metrics["miou"] < 0.99


@pytest.mark.parametrize(
    ("ending", "threshold"),
    [(lambda z: z, None), (lambda z: z[:, 0].sigmoid(), 0.8), (lambda z: z > 0, None)],
)
@pytest.mark.parametrize("is_black_box", [False, True])
def test_one_channel_is_class_one_against_the_background(ending, threshold, is_black_box):
    network, pictures, labels = tiny.example(3)
    labels = np.where(labels == 255, 7, labels == 1)
    crop = Ending(network, lambda z: z[:, 1:2] - z[:, :1]).eval()
    predicted = crop(torch.tensor(pictures)).sigmoid().numpy() > (threshold or 0.5)
    model = Ending(crop, ending).eval()
    result = deepwitness.inspect(
        (lambda x: model(torch.as_tensor(x))) if is_black_box else model,
        {"x": pictures, "y": labels},
        threshold=threshold,
        ignore_index=7,
    )
    assert result.metrics == pytest.approx(naive_metrics(predicted.astype(int), labels, 7))


def test_a_class_counts_if_it_is_labelled_or_predicted_on_a_labelled_pixel():
    task, labels = fitted(6, (1, 4), (1, 4)), masks([[0, 0, 1, IGNORED]], [[1, 1, 1, 1]])
    answers = masks([[0, 2, 1, 5]], [[1, 1, 1, 1]])
    assert task.metrics(answers, labels) == {"miou": (1 / 2 + 1 + 0) / 3, "pixel_accuracy": 6 / 7}
    assert task.class_metrics(answers, labels) == {0: (0.5, 1), 1: (1.0, 2)}
    answers[1] = NO_LABEL
    assert task.metrics(answers, labels)["pixel_accuracy"] == 2 / 7
    assert task.damage(answers, labels).tolist() == [1 - (2 / 3 + 3 / 4) / 2, 1]


@pytest.mark.parametrize(("tolerance", "allowed"), [(0.0, 0), (0.29, 29), (0.295, 29)])
def test_a_test_fails_once_it_loses_more_than_the_tolerated_share(tolerance, allowed):
    label = np.zeros((11, 10), dtype=int)
    label[10] = [1] * 5 + [IGNORED] * 5  # The seed has the other 100 pixels right.
    task = fitted(2, (11, 10), (11, 10), tolerance)
    expected = task.expected(masks(np.zeros_like(label)), masks(label))
    for lost in (allowed, allowed + 1):
        answer = (np.arange(110) < lost) | (np.arange(110) >= 100)
        assert task.differs(masks(answer.reshape(11, 10)), expected) == (lost > allowed)


def test_a_seed_is_misclassified_only_if_no_labelled_pixel_is_right():
    task, answers = fitted(2, (1, 2), (1, 2)), masks(*[[[0, 0]]] * 3)
    expected = task.expected(answers, masks([[1, 0]], [[1, IGNORED]], [[IGNORED, IGNORED]]))
    assert task.differs(answers, expected).tolist() == [False, True, False]
    scores, _ = task.outcome_scores(torch.tensor([[1.0, 1, 0, 0]] * 3), expected)
    assert scores.argmax(1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_the_margin_agrees_with_the_verdict_and_its_gradient_leads_to_a_failure(channels, kind):
    task = fitted(channels, (5, 7), (13, 20), 0.2, kind)
    logits = torch.randn(1, channels, 5, 7).repeat(40, 1, 1, 1)
    changes = torch.randn_like(logits) * torch.linspace(0, 1.5, 40).view(-1, 1, 1, 1)

    def scores(changes):
        is_softmax = kind == "probabilities" and channels > 1
        return ((logits + changes).softmax(1) if is_softmax else logits + changes).flatten(1)

    def margins(changes):
        return task.outcome_scores(scores(changes), expected)[0][:, 1]

    expected = task.expected(task.answers(scores(0).numpy()), None)
    fails = task.differs(task.answers(scores(changes).numpy()), expected)
    assert 5 < fails.sum() < 35
    assert ((margins(changes) > 0).numpy() == fails).all()
    tracked = margins(changes.requires_grad_())
    assert torch.equal(tracked.detach(), margins(changes.detach()))
    (gradient,) = torch.autograd.grad(tracked.sum(), changes)
    assert gradient.count_nonzero((1, 2, 3)).min() > 8  # One pixel reads at most eight values.
    assert (margins(changes.detach() + 0.2 * gradient.sign()) > tracked).all()


def test_labels_move_with_the_picture():
    label = Mask.of(np.array([[0, 1, 2, 3], [4, 5, 6, 7]]))
    shift_right = np.array([[[1, 0, 0.25], [0, 1, 0]]])
    task = fitted(8, (2, 4), (2, 4))
    (moved,) = task.moved(object_array([Reference(label, label)]), shift_right)
    assert moved.label.classes.tolist() == [[IGNORED, 0, 1, 2], [IGNORED, 4, 5, 6]]
    assert moved.on_seed == moved.label


def test_a_drawing_tints_each_class_and_leaves_unlabelled_pixels():
    picture = Image.new("RGB", (90, 30), "grey")
    (mask,) = masks([[IGNORED, 1, 2]])
    drawn = np.asarray(fitted(3, (1, 3), (1, 3)).draw(picture, mask, ["a", "b", "c"]))
    assert (drawn[:, :30] == 128).all()
    assert len({tuple(drawn[0, column]) for column in (0, 45, 89)}) == 3


def test_a_saturated_sigmoid_does_not_stop_the_attack():
    network, pictures, _ = tiny.example(2)
    model = Ending(network, lambda z: (z[:, 1:2] + 10 * z[:, :1] + 20).sigmoid()).eval()
    pictures = np.full_like(pictures[:1], 0.55)
    assert (model(torch.tensor(pictures)) == 1).all()
    result = deepwitness.attack(model, pictures, 0.25, attack="pgd", **TASK)
    assert result.attacked_metrics["pixel_accuracy"] == 0
    assert deepwitness.replay(result.suite, model=model).problems == []


@pytest.mark.parametrize(
    ("ending", "options", "message"),
    [
        (lambda z: z.mean((2, 3)), {}, "a map for each class"),
        (lambda z: z[:, :, 0, :15], {}, "no map of a picture"),
        (lambda z: z[:, :, :3, :3], {}, "channels=first"),
        (lambda z: z, {"classes": ["a", "b"]}, "2 class names"),
        (lambda z: z, {"threshold": 0.3}, "one channel"),
        (lambda z: z, {"tolerance": 5}, "share from 0"),
    ],
)
def test_what_does_not_fit_is_refused(ending, options, message):
    network, pictures, _ = tiny.example(2)
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(Ending(network, ending), pictures[..., :16], **TASK, **options)


def save_segformer(folder):
    """Save a small random SegFormer of two classes, and return it with its processor."""
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 2, "sr_ratios": [2, 1], "hidden_sizes": [4, 8], "strides": [4, 2]}
    sizes |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 1], "mlp_ratios": [1, 1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=8, num_labels=2, initializer_range=1.0, **sizes
    )
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(
        size={"height": 16, "width": 24}, do_reduce_labels=True
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def test_a_segformer_with_reduced_labels_gives_the_metrics_of_its_own_processor(tmp_path):
    model, processor = save_segformer("segformer")
    _, images, labels, _ = tiny.write_files(tmp_path, 2)
    opened = [[Image.open(file).copy() for file in sorted(f.iterdir())] for f in (images, labels)]
    batch = processor(opened[0], segmentation_maps=opened[1], return_tensors="pt")
    with torch.no_grad():
        predicted = upsampled(model(batch.pixel_values).logits, (16, 24)).argmax(1).numpy()
    assert len(np.unique(predicted)) == 2
    result = deepwitness.inspect("segformer", images, labels=labels)
    assert result.metrics == pytest.approx(naive_metrics(predicted, batch.labels.numpy()))


@pytest.mark.parametrize("white", [1, 255])
def test_a_model_that_gives_a_binary_mask_is_measured_on_black_and_white_labels(white):
    _, pictures, masks = tiny.example(2)
    labels, found = (masks == 1).astype(int), (pictures.argmax(1) == 1).astype(int)
    result = deepwitness.inspect(lambda x: (x.argmax(1) == 1) * white, (pictures, labels * 255))
    assert result.metrics == naive_metrics(found, labels)


def test_masks_whose_only_class_is_hidden_by_the_ignore_index_get_a_warning():
    network, pictures, masks = tiny.example(2)
    result = deepwitness.inspect(network, (pictures, np.where(masks, 255, 0)))
    assert any("all labelled pixels have the class 0" in note for note in result.notes)


def test_pixels_without_any_label_have_no_metrics():
    answers, labels = (object_array([Mask.of(np.full((2, 2), fill))]) for fill in (0, IGNORED))
    assert np.isnan(list(choose_task("segmentation").metrics(answers, labels).values())).all()


def test_a_class_of_a_few_pixels_is_not_shown_as_none():
    mask = Mask.of(np.arange(400).reshape(20, 20) == 0)
    assert mask.text(["road", "cone"]) == "road >99%, cone <1%"
