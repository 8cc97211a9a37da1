import csv
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deepwitness.core.errors import InputError
from deepwitness.data.folders.label_file import IMAGES
from deepwitness.data.folders.listing import list_files
from deepwitness.data.pictures.image_files import Target, is_image, open_images

RGB = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]
SUFFIXES = ["png", "jpg", "bmp", "gif", "tif", "webp", "ppm"]


def save(name, image=RGB, **options):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def folder(*names, table=None):
    for name in names:
        save(name)
    if table is not None:
        Path("set/labels.csv").write_text(table)


def read(path="set", labels=None, label=None, first=None, **target):
    labels, target = labels and Path(labels), {"method": "stretch"} | target
    listing = list_files(Path(path), labels, [] if label is None else [label], IMAGES)
    return open_images(listing, Target(**target), first)


def by_hand(path, mode="RGB", size=None):
    with Image.open(path) as image:
        image = image.convert(mode)
    return np.atleast_3d(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


def test_the_photos(published):
    photos = published / "photos"
    table = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))
    images = read(photos, size=(48, 64))
    assert images.files == [row["file"] for row in table]
    assert images.labels.tolist() == [row["imagenet_index"] for row in table]
    assert np.array_equal(
        images.rows[:], [by_hand(photos / f, size=(48, 64)) for f in images.files]
    )
    assert images.notes == [
        "The labels come from labels.csv.",
        "The label column is imagenet_index; --label chooses another.",
        "The size of 12 of 12 images is changed to 48x64 (bilinear).",
        images.notes[-1],
    ]
    assert "each is stretched" in images.notes[-1]
    one = read(photos / "dog.jpg", labels=photos / "labels.csv", label="ImageNet name")
    assert (one.files, one.labels.tolist()) == (["dog.jpg"], ["beagle"])
    with pytest.raises(InputError, match=r"elephants.*burger.*\nPass --size HEIGHT WIDTH"):
        read(photos)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_is_known_by_its_content(suffix):
    path = save(f"a.{suffix.upper()}")
    assert np.array_equal(read().rows[:], [by_hand(path)])
    assert is_image(renamed := path.rename("anything"))
    assert np.array_equal(read(renamed).rows[:], [by_hand(renamed)])


def test_what_is_not_an_image():
    Path("a.csv").write_text("BMI,age,height,weight\n1,2,3,4\n")
    Path("b.tsv").write_text("P1\t2\t2\n1\t0\t1\n")
    Path("empty.png").touch()
    assert not any(is_image(Path(n)) for n in ["a.csv", "b.tsv", "empty.png", ".", "no", "\0"])


@pytest.mark.parametrize(("channels", "wanted"), [(1, "L"), (3, "RGB"), (4, "RGBA"), (None, None)])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_modes_are_converted_as_pillow_does(mode, channels, wanted):
    source = Image.fromarray(np.dstack([RGB, GREY]) if "A" in mode else RGB)
    path = save("a.tif" if mode == "CMYK" else "a.png", source.convert(mode))
    images, grey = read(channels=channels), mode in ("1", "L", "LA")
    assert np.array_equal(images.rows[:], [by_hand(path, wanted or ("L" if grey else "RGB"))])
    assert ("Transparency" in str(images.notes)) == ("A" in mode and channels != 4)
    assert ("Colour" in str(images.notes)) == (not grey and channels == 1)


def test_palettes_may_be_transparent_or_grey():
    image, palette = Image.fromarray(GREY % 3), np.array([[9, 8, 7], [0, 99, 0], [255, 1, 2]])
    image.putpalette(palette.ravel().tolist())
    images = read(save("a.png", image, transparency=bytes([0, 128, 255])))
    assert np.array_equal(images.rows[:], [palette[GREY % 3]])
    assert images.notes == ["Transparency is dropped from the image."]
    image.putpalette([0] * 3 + [50] * 3 + [100] * 3)
    assert np.array_equal(read(save("a.png", image)).rows[:], [GREY[..., None] % 3 * 50])


def test_one_colour_image_makes_all_colour():
    save("a.png", GREY), save("b.png")
    assert np.array_equal(read().rows[:], [np.dstack([GREY] * 3), RGB])


@pytest.mark.parametrize(
    ("suffix", "order"), [("png", "<"), ("tif", "<"), ("tif", ">"), ("pgm", "<")]
)
def test_16_bits_are_scaled_and_not_clipped(suffix, order):
    deep = np.array([[0, 128, 129, 255, 30_000, 65_535]], f"{order}u2")
    images = read(save(f"a.{suffix}", deep))
    assert images.rows[:].ravel().tolist() == [0, 0, 1, 1, 117, 255]
    assert "16-bit" in images.notes[0]


@pytest.mark.parametrize(("dtype", "message"), [("f4", "float"), ("i4", "32-bit")])
def test_pixels_without_a_scale_are_refused(dtype, message):
    with pytest.raises(InputError, match=rf"a\.tif has {message}"):
        read(save("a.tif", GREY.astype(dtype)))


STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_every_exif_orientation_comes_out_upright(suffix):
    for orientation, store in STORED.items():
        save(
            f"{orientation}.{suffix}",
            store(GREY),
            exif=exif(orientation),
            lossless=True,
            quality=100,
        )
    error = read(channels=1).rows[:][..., 0].astype(int) - GREY
    assert abs(error).max() <= (2 if suffix == "jpg" else 0)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def test_a_rotation_behind_the_pixels_counts_too():
    save("a.png")
    content = (path := save("b.png", np.rot90(RGB))).read_bytes()
    path.write_bytes(content[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + content[-12:])
    assert np.array_equal(read().rows[:], [RGB, RGB])


@pytest.mark.parametrize("suffix", ["gif", "tif", "png"])
def test_further_frames_are_left_out_with_a_note(suffix):
    images = read(save(f"a.{suffix}", GREY, save_all=True, append_images=[Image.fromarray(~GREY)]))
    assert np.array_equal(images.rows[:][0, ..., 0], GREY)
    assert "Only the first frame is read from the image." in images.notes


def test_the_models_own_resizing_wins_and_is_lazy():
    seen = []

    def crop(image):
        seen.append(image.mode)
        return np.asarray(image)[:2, :3]

    save("a.png", GREY), save("b.png", RGB[1:]), save("c.png"), save("d.png", RGB[:1])
    images = read(size=(5, 5), resize=crop)
    assert (images.rows.shape, images.notes, seen) == ((4, 2, 3, 3), [], ["RGB"])
    assert np.array_equal(images.rows[1:3], [RGB[1:3, :3], RGB[:2, :3]])
    assert (len(seen), images.rows[9:].shape) == (3, (0, 2, 3, 3))
    with pytest.raises(InputError, match=r"d\.png comes out as 1x3x3"):
        images.rows[:]


@pytest.mark.parametrize(
    ("side", "message"), [(9_999, "damaged"), (10_001, "too large"), (60_000, "too large")]
)
def test_the_pixel_limit(side, message):
    header = chunk(b"IHDR", struct.pack(">2I5B", side, side, 1, 0, 0, 0, 0))
    Path("a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"?") + chunk(b"IEND", b"")
    )
    with pytest.raises(InputError, match=rf"a\.png is .*{message}"):
        read("a.png")


def test_a_format_outside_the_list_is_refused_under_any_name():
    save("a.png", format="EPS")
    with pytest.raises(InputError, match="not an image of a type"):
        read()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damaged_files_end_in_our_error_or_a_sound_read(suffix):
    path, rng = save(f"a.{suffix}", exif=exif(6)), np.random.default_rng(0)
    content, sound = path.read_bytes(), read(size=(4, 4), channels=3).rows[:]
    cases = [content[:length] for length in range(0, len(content), 3)]
    for place in rng.integers(len(content), size=200):
        cases.append(content[:place] + rng.bytes(1) + content[place + 1 :])
    for damaged in cases:
        path.write_bytes(damaged)
        try:
            values, message = read(size=(4, 4), channels=3).rows[:], path.name
        except InputError as error:
            values, message = sound, str(error)
        assert path.name in message
        assert values.shape == sound.shape
        if suffix == "png" or len(damaged) < len(content):
            assert np.array_equal(values, sound)


def test_class_folders_in_order_without_the_clutter():
    wanted = [
        "cat/b.png",
        "cat/z.JPG",
        "cat/more/a.png",
        "cat 2/10.png",
        "cat 2/9.png",
        "train/a.png",
    ]
    folder(*wanted, ".cache/a.png", "cat/._b.png", "__MACOSX/cat/b.png")
    Path("set/bird").mkdir()
    for name in ["Thumbs.db", "README.md", "cat/phone.HEIC"]:
        Path("set", name).touch()
    Path("set/labels.txt").write_text("bird\ncat\ncat 2\ntrain\n")
    images = read()
    assert images.files == wanted
    assert images.labels.tolist() == ["cat"] * 3 + ["cat 2"] * 2 + ["train"]
    assert images.notes == [
        "Images of a type that cannot be read are left out: cat/phone.HEIC.",
        "labels.txt names no image, so the subfolders give the labels.",
    ]
    few = read(first=2)
    assert (few.files, len(few.rows), len(few.labels)) == ([wanted[0], wanted[-1]], 2, 2)
    assert few.label_names == images.label_names == ("bird", "cat", "cat 2", "train")
    assert "sorted by label" in few.notes[-1]


@pytest.mark.skipif(os.name == "nt", reason="needs links and pipes")
def test_links_are_followed_once_and_nothing_hangs():
    folder("cat/a.png", "dog/a.png", "../elsewhere/a.png", "../unrelated/a.png")
    links = {
        "cat/up": "..",
        "cat/out": "../..",
        "cat/d": "../dog",
        "me": "me",
        "emu": "../elsewhere",
    }
    for name, place in links.items():
        Path("set", name).symlink_to(place)
    images = read()
    assert images.files == ["cat/a.png", "dog/a.png", "emu/a.png"]
    assert "cat/d and 2 more" in images.notes[0]
    os.mkfifo("set/cat/pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png .* not a file"):
        read()


def test_loose_images_have_no_labels():
    folder("b.png", "a.png")
    images = read()
    assert (images.labels, images.label_names, images.notes) == (None, (), [])
    with pytest.raises(InputError, match="has no label file"):
        read(label="kind")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "cat/b.png"], r"both in subfolders \(cat/b.png\) and beside them \(a.png\)"),
        (["train/cat/a.png", "Test/cat/a.png", "extra/a.png"], "not classes.\nGive one of them"),
        (["val/a.png"], "not classes"),
        ([".a.png"], "holds no images"),
        ([], "does not exist"),
    ],
)
def test_unusable_folders(names, message):
    folder(*names)
    with pytest.raises(InputError, match=message):
        read()


@pytest.mark.parametrize(
    "table",
    [
        "file,label\ny/b.png,dog\nx/a.png,cat\n",
        "Class;note;picture\n cat ;1;x\\a.png\ndog;2;./y/b.png\ndog;3;b.png\n",
        "id,kind\na,cat\nb,dog\n",
        ",file,kind\n0,set/x/a.png,cat\n1,y/b,dog\n",
        "picture,animal\na.png,cat\nb.png,dog\n",
        "a.png,cat\nb.png,dog\n",
        "x/a.png cat\ny/b.png dog\n",
    ],
)
def test_forms_of_label_files(table):
    folder("x/a.png", "y/b.png", table=table)
    images = read(first=1)
    assert (images.labels.tolist(), images.label_names) == (["cat"], ("cat", "dog"))


@pytest.mark.parametrize(
    "table",
    [
        "label,picture\n0,2\n1,0\n2,1\n",
        ",id,kind\n0,2,0\n1,0,1\n2,1,2\n",
        "0,2.png\n1,0.png\n2,1.png\n",
    ],
)
def test_numbers_are_not_mistaken_for_the_names_of_numbered_images(table):
    folder("0.png", "1.png", "2.png", table=table)
    assert read().labels.tolist() == ["1", "2", "0"]


def test_a_label_that_equals_an_images_name_is_not_its_row():
    folder("3.png", table="file,digit\na.png,3\n")
    with pytest.raises(InputError, match=r"no label for 3\.png"):
        read("set/3.png", labels="set/labels.csv")


def test_a_given_label_file_wins_and_may_name_images_from_its_own_place():
    folder("x/a.png", "y/a.png", table="file,label\nx/a.png,0\ny/a.png,0\n")
    Path("other.csv").write_text("file,label,kind\nset/x/a.png,1,cat\nset/y/a.png,2,dog\n")
    assert read(labels="other.csv").labels.tolist() == ["1", "2"]
    one = read("set/y/a.png", labels="other.csv", label="kind")
    assert (one.labels.tolist(), one.label_names) == (["dog"], ("cat", "dog"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,0", r"no row for a\.jpg"),
        ("a.png,0\na.jpg,1\nc.png,1", r"row for 'c\.png', which is not an image"),
        ("a.png,0\na.jpg,1\na.png,2", r"labels a\.png as both 0 and 2"),
        ("a.png,0\na.jpg,", r"empty label for a\.jpg"),
        ("a,0", r"could mean a\.jpg or a\.png"),
        ("c.png,0", "Give a column of file names"),
    ],
)
def test_unusable_label_files(rows, message):
    folder("a.png", "a.jpg", table=f"file,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read()
