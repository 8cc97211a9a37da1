"""Boxes and masks are read from each format, and labels that do not fit are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from deepwitness import InputError
from deepwitness.core.masks import IGNORED
from deepwitness.data.annotations.layouts import find_annotations
from deepwitness.data.labels import Labels
from deepwitness.data.pictures.pixels import Target
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data

WIDTH, HEIGHT = 200, 100
NAMES = ["cat", "dog", "café"]
OBJECTS = {"a": [(0, 20, 10, 60, 50), (2, 100, 50, 200, 100)], "b": [(1, 4, 4, 12, 8)], "c": []}
"""The class and the corners of each object, by picture."""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (WIDTH, HEIGHT))).save(path, **options)


@pytest.fixture(autouse=True)
def pictures():
    for name in OBJECTS:
        save(f"images/val/{name}.jpg")


def coco(change=lambda content: None):
    images = [
        {"id": 7 * number, "file_name": f"val\\{name}.jpg", "width": WIDTH, "height": HEIGHT}
        for number, name in enumerate([*OBJECTS, "elsewhere"])
    ]
    annotations = [
        {"image_id": 7 * number, "category_id": 5 * index + 1, "bbox": [x, y, x2 - x, y2 - y]}
        for number, objects in enumerate(OBJECTS.values())
        for index, x, y, x2, y2 in objects
    ]
    categories = [{"id": 5 * index + 1, "name": name} for index, name in enumerate(NAMES)]
    content = {"images": images[::-1], "annotations": annotations, "categories": categories[::-1]}
    change(content)
    return write("annotations/instances_val.json", json.dumps(content))


def yolo():
    for name in "ab":
        lines = [
            f"{index} {(x + x2) / 400} {(y + y2) / 200} {(x2 - x) / 200} {(y2 - y) / 100}\r\n"
            for index, x, y, x2, y2 in OBJECTS[name]
        ]
        write(f"labels/val/{name}.txt", "".join(lines))
    return "labels/val"


def voc_object(name, corners, extra=""):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{edge}>{value}</{edge}>" for edge, value in edges)
    return f"<object>{extra}<name>{name}</name><bndbox>{box}</bndbox></object>"


def voc_file(name, objects, width=WIDTH):
    size = f"<size><width>{width}</width><height>{HEIGHT}</height></size>"
    write(f"Annotations/{name}.xml", f"<annotation>{size}{''.join(objects)}</annotation>")


def voc():
    for name, objects in OBJECTS.items():
        voc_file(name, [voc_object(NAMES[i], (x + 1, y + 1, *end)) for i, x, y, *end in objects])
    return "Annotations"


def dictionaries():
    rows = (torch.tensor(objects).reshape(-1, 5) for objects in OBJECTS.values())
    return [{"boxes": row[:, 1:].float(), "labels": row[:, 0]} for row in rows]


def load(labels, data="images/val", first=None, **target):
    target = Target(**{"size": (32, 32), "spatial": True} | target)
    return load_data(data, Reading(labels=labels, first=first, target=target))


def objects(labels, data="images/val", **options):
    """Return each picture's objects as in `OBJECTS`."""
    read = load(labels, data, **options).labels.objects(3, NAMES).values
    tables = (np.column_stack([each.classes, each.boxes * ([WIDTH, HEIGHT] * 2)]) for each in read)
    return [list(map(tuple, table.round(6).tolist())) for table in tables]


@pytest.mark.parametrize("labels", [coco, yolo, voc, dictionaries])
def test_every_format_gives_the_same_boxes(labels):
    assert objects(labels()) == list(OBJECTS.values())
    assert objects(labels(), first=2) == list(OBJECTS.values())[:2]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_torchvision_data_set_gives_its_boxes(batch_size):
    inputs = [
        torch.zeros(3, HEIGHT, WIDTH) if batch_size else Image.new("RGB", (WIDTH, HEIGHT))
    ] * 3
    source = torch.utils.data.StackDataset(inputs, dictionaries())
    if batch_size:
        source = torch.utils.data.DataLoader(
            source, batch_size, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
        )
    read = load(None, source, spatial=False).labels.values[:, 0]
    assert [each.corners.tolist() for each in read] == [
        [list(row[1:]) for row in rows] for rows in OBJECTS.values()
    ]
    assert batch_size or read[0].placement.frame == (0, 0, 32, 32)


def test_crowds_and_difficult_objects_need_not_be_found():
    crowded = coco(lambda content: content["annotations"][1].update(iscrowd=1))
    hand = voc_object("hand", (2, 2, 3, 3)).replace("object", "part")
    voc()
    difficult = voc_object("dog", (5, 5, 9, 9), "<difficult>1</difficult>")
    voc_file("a", [voc_object("cat", (21, 11, 60, 50), hand), difficult])
    for labels in crowded, "Annotations":
        read = load(labels).labels.objects(3, NAMES).values[0]
        assert read.ignored.tolist() == [False, True]
        assert read.boxes[0].tolist() == pytest.approx([0.1, 0.1, 0.3, 0.5])


def test_voc_files_with_a_zero_count_from_zero():
    voc()
    voc_file("c", [voc_object("dog", (0, 5, 9.5, 9))])
    assert objects("Annotations")[1:] == [[(1, 5, 5, 12, 8)], [(1, 0, 5, 9.5, 9)]]
    assert objects("Annotations", first=2)[1] == [(1, 5, 5, 12, 8)]


def test_yolo_lines_may_hold_polygons_confidences_or_keypoints():
    write(f"{yolo()}/c.txt", "1 .1 .2 .4 .1 .3 .6\n\n0.0 .5 .5 .2 .2 .93\n")
    assert objects("labels")[2] == [(1, 20, 10, 80, 60), (0, 80, 40, 120, 60)]
    write("data.yaml", "names: [cat, dog, café]\nkpt_shape: [1, 2]")
    write("labels/val/c.txt", "1 .5 .5 .2 .2 .45 .45")
    assert objects("labels")[2] == [(1, 80, 40, 120, 60)]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("labels/val/classes.txt", "café\ndog\ncat\n"),
        ("data.yaml", "names: [café, dog, cat]"),
        ("labels/set.yml", "names:\n  2: cat\n  0: café\n  1: dog"),
    ],
)
def test_names_beside_yolo_labels_are_matched_to_the_models(path, text):
    write(path, text)
    assert [row[0] for row in objects(yolo())[0]] == [2, 0]


def test_a_list_of_pictures_is_no_label_file_unless_a_picture_has_its_name():
    write(f"{yolo()}/val.txt", "images/val/a.jpg")
    save("images/val/train.jpg")
    write("labels/val/train.txt", "1 .5 .5 1 1")
    assert objects("labels") == [*OBJECTS.values(), [(1, 0, 0, 200, 100)]]


def test_one_picture_may_have_its_own_file():
    for file in f"{yolo()}/a.txt", f"{voc()}/a.xml":
        assert objects(file, "images/val/a.jpg") == [OBJECTS["a"]]


def test_a_box_that_overshoots_a_little_is_cut_off():
    overshooting = coco(lambda content: content["annotations"][1].update(bbox=[100, 50, 101.5, 51]))
    assert objects(overshooting) == list(OBJECTS.values())


def test_folders_tell_pictures_of_one_name_apart():
    for camera, index in ("left", 0), ("right", 1):
        save(f"rig/images/{camera}/1.png")
        write(f"rig/labels/{camera}/1.txt", f"{index} .5 .5 1 1")
    save("rig/images/rear/1.png")
    assert objects("rig/labels", "rig") == [[(0, 0, 0, 200, 100)], [], [(1, 0, 0, 200, 100)]]


def test_labels_are_found_in_their_usual_places():
    assert find_annotations(Path("images/val"), "boxes") is None
    assert Path(coco()) == find_annotations(Path("images/val"), "boxes")
    assert Path(yolo()) == find_annotations(Path("images/val"), "boxes")
    write("data.yaml", "path: /elsewhere\nval: images/val")
    assert find_annotations(Path("data.yaml"), "boxes") == Path("labels/val")
    assert objects("labels", "data.yaml") == list(OBJECTS.values())
    Path("images/val").rename("JPEGImages")
    assert Path(voc()) == find_annotations(Path("JPEGImages"), "boxes")
    assert find_annotations(Path("JPEGImages"), "masks") is None


def first_annotation(**fields):
    return lambda: coco(lambda content: content["annotations"][0].update(fields))


def yolo_with(name, text):
    return lambda: write(f"{yolo()}/{name}.txt", text) and "labels/val"


def voc_with(text):
    return lambda: write(f"{voc()}/a.xml", text) and "Annotations"


FAULTS = {
    "no entry among its images for .*a.jpg": lambda: coco(
        lambda content: content["images"][3].update(file_name="z.jpg")
    ),
    "picture of 50x200, but .*a.jpg is 100x200": lambda: coco(
        lambda content: content["images"][3].update(height=50)
    ),
    "labels .*train/a.jpg, which is in another split": lambda: (
        save("images/train/a.jpg") or (write("labels/train/a.txt", "") and "labels")
    ),
    "two images with the id 0": lambda: coco(lambda content: content["images"][0].update(id=0)),
    r"\(20, 10\) to \(220, 50\) in pixels, which lies outside": first_annotation(
        bbox=[20, 10, 200, 40]
    ),
    "negative width": first_annotation(bbox=[20, 10, -5, 40]),
    "not finite": first_annotation(bbox=[20, 10, None, 40]),
    "not four numbers": first_annotation(bbox=[]),
    "category_id 4, which the file does not list": first_annotation(category_id=4),
    "image_id 1, which the file does not list": first_annotation(image_id=1),
    "has no list of images": lambda: write("results.json", "[]"),
    "not valid JSON": lambda: write("cut.json", '{"images": ['),
    "no label file for c.jpg, and no picture for c_.txt": yolo_with("c_", ""),
    "no label file for .*a.jpg and 2 more": lambda: write("other/z.txt", "") and "other",
    "line 2 of .*a.txt is 'cat": yolo_with("a", "\ncat .5 .5 .1 .1"),
    "(?s)lies outside.*in fractions": yolo_with("a", "0 40 30 20 20"),
    "has the class 3, but the model has 3": yolo_with("a", "3 .5 .5 .1 .1"),
    "data.yaml is not valid YAML": lambda: write("data.yaml", "names:\n\t0: cat") and yolo(),
    "no XML file for .*c.jpg": lambda: Path(voc(), "c.xml").unlink() or "Annotations",
    "declares XML entities": voc_with('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'),
    "not valid XML": voc_with("<annotation>"),
    "'1,5' in bndbox/xmin": voc_with(
        f"<annotation>{voc_object('cat', ('1,5', 2, 3, 4))}</annotation>"
    ),
    "not among the model's.*'cow'": voc_with(
        f"<annotation>{voc_object('cow', (1, 2, 3, 4))}</annotation>"
    ),
    "seem to be fractions": lambda: [{"boxes": [[0.1, 0.1, 0.9, 0.9]], "labels": [0]}] * 3,
    "boxes of shape 1x4 and labels of shape 2": lambda: (
        [{"boxes": [[1, 1, 9, 9]], "labels": [0, 1]}] * 3
    ),
    "3 inputs, but .* 2 labels": lambda: dictionaries()[:2],
    "classes or numbers, but a detector needs boxes": lambda: [0, 1, 2],
}


@pytest.mark.parametrize("message", FAULTS)
def test_boxes_that_do_not_fit_are_refused(message):
    with pytest.raises(InputError, match=message):
        objects(FAULTS[message]())


def turn_picture_a():
    """Store the picture on its side, with the EXIF data that turns it upright again."""
    exif = Image.Exif()
    exif[274] = 6
    save("images/val/a.jpg", Image.new("RGB", (HEIGHT, WIDTH)), exif=exif)


def test_boxes_are_for_the_upright_picture():
    turn_picture_a()
    assert objects(coco()) == list(OBJECTS.values())
    sideways = coco(lambda content: content["images"][3].update(width=HEIGHT, height=WIDTH))
    with pytest.raises(InputError, match="EXIF"):
        objects(sideways)


MASK = np.zeros((HEIGHT, WIDTH), np.uint8)
MASK[10:50, 20:60], MASK[50:, 100:], MASK[0] = 1, 2, 255


def masks(image=None, classes=3, ignore_index=255, ending=""):
    for name in OBJECTS:
        save(f"masks/{name}{ending}.png", image or Image.fromarray(MASK))
    read = load("masks", size=None).labels.masks(classes, [], ignore_index)
    return read.values[0].classes


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


@pytest.mark.parametrize(
    ("image", "ignore_index"),
    [
        (Image.fromarray(MASK), 255),
        (with_palette(MASK), 255),
        (Image.fromarray(MASK).convert("RGB"), 255),
        (Image.fromarray(MASK).convert("RGBA"), 255),
        (Image.fromarray(np.where(MASK == 255, np.uint16(65535), MASK)), 65535),
    ],
)
def test_every_kind_of_png_gives_the_same_mask(image, ignore_index):
    expected = np.where(MASK == 255, IGNORED, MASK.astype(int))
    assert np.array_equal(masks(image, ignore_index=ignore_index, ending="_mask"), expected)


@pytest.mark.parametrize("mode", ["1", "L"])
def test_white_is_the_second_of_two_classes(mode):
    assert np.array_equal(masks(Image.fromarray(MASK == 1).convert(mode), classes=2), MASK == 1)


def test_a_mask_of_the_stored_pixels_turns_with_its_picture():
    upright = masks()
    turn_picture_a()
    save("masks/a.png", Image.fromarray(np.rot90(MASK)))
    read = load("masks", size=None).labels.masks(3, [], 255)
    assert np.array_equal(read.values[0].classes, upright)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (with_palette(MASK).convert("RGB"), {}, "is in colour"),
        (Image.fromarray(MASK[::2, ::2]), {}, "is 50x100, but .*a.jpg is 100x200"),
        (None, {"classes": 2}, "has the class 2, but the model has 2"),
        (None, {"ignore_index": 0}, "(?s)has the class 255.*--ignore-index"),
        (Image.new("L", (WIDTH, HEIGHT), 255), {}, "every pixel of the masks is 255"),
    ],
)
def test_masks_that_do_not_fit_are_refused(image, options, message):
    with pytest.raises(InputError, match=message):
        masks(image, **options)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 3, 4), (2, 3, 4, 1)])
def test_masks_in_a_file_stay_there_until_they_are_needed(shape):
    values = np.arange(24).reshape(shape) % 4 - 1
    np.savez_compressed("data.npz", x=np.zeros((2, 3, 4, 3), np.uint8), y=values)
    labels = load_data("data.npz").labels
    assert labels.values.nbytes < values.nbytes / 10
    read = labels.masks(3, [], -1).values
    assert np.array_equal([mask.classes for mask in read], values.reshape(2, 3, 4))


@pytest.mark.parametrize("as_pictures", [True, False])
def test_a_loader_gives_its_masks(as_pictures):
    items = [(torch.zeros(3, HEIGHT, WIDTH), torch.tensor(MASK).long())] * 3
    if as_pictures:
        items = [(Image.new("RGB", (WIDTH, HEIGHT)), with_palette(MASK))] * 3
    source = torch.utils.data.DataLoader(items, None if as_pictures else 2)
    labels = load(None, source, size=(50, 50), spatial=False).labels
    expected = MASK[1::2, 2::4] if as_pictures else np.where(MASK == 255, IGNORED, MASK.astype(int))
    assert np.array_equal(labels.masks(3, [], 255).values[2].classes, expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.full((2, 3, 4), 0.5), "0.5, which is not a class index"),
        (np.full((2, 3, 4), -100), "(?s)-100.*--ignore-index"),
        (np.full((2, 3, 4), 2**16 + 1), "65537, which is not a class index"),
        (np.ones((2, 3, 4, 5)), "several values for each pixel"),
    ],
)
def test_arrays_that_are_no_masks_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        Labels.of(values, 2, "y").masks(3, [], 255)
