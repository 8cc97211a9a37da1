import gzip
import io
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.data import rows
from deepwitness.data.array_files import labels_beside, read_inputs, read_labels

PIXELS = np.arange(60, dtype=np.uint8).reshape(3, 4, 5) * 4
IDX_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.name], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def save(kind, array):
    path = Path(f"data.{kind}")
    with path.open("wb") as file:
        if kind == "npy":
            np.save(file, array)
        elif kind in ("npz", "packed"):
            (np.savez if kind == "npz" else np.savez_compressed)(file, x=array)
        else:
            file.write(gzip.compress(idx(array), 1) if kind == "gz" else idx(array))
    return path


def npy_header(shape, descr="|u1"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"shape": shape, "descr": descr, "fortran_order": False}
    )
    return file.getvalue()


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


KINDS = ["npy", "npz", "packed", "idx", "gz"]
ARRAYS = {
    "plain": PIXELS,
    "fortran": np.asfortranarray(PIXELS / 7),
    "big-endian": (PIXELS / 7).astype(">f4"),
    "both": np.asfortranarray(PIXELS.astype(">i2") - 99),
    "0-d": np.array(2.5),
    "1-d": np.array([3, -1, 2], np.int32),
    "no rows": np.zeros((0, 4), np.int8),
    "no columns": np.zeros((4, 0), np.float32),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ARRAYS)
def test_every_array_comes_back_as_it_was_saved(kind, name):
    array = ARRAYS[name]
    inputs, labels = read_inputs(path := save(kind, array))
    assert (inputs.shape, inputs.dtype.name, labels) == (array.shape, array.dtype.name, None)
    assert np.array_equal(read_labels(path)[:] if array.ndim else read_labels(path), array)
    for part in [np.s_[:], np.s_[1:2], np.s_[2:99], np.s_[9:]] if array.ndim else [()]:
        assert np.array_equal(inputs[part], array[part])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy(version):
    with Path("data.npy").open("wb") as file:
        np.lib.format.write_array(file, PIXELS, version)
    assert np.array_equal(read_inputs(Path("data.npy"))[0][:], PIXELS)


def test_only_the_wanted_members_are_read():
    np.savez("data.npz", x=PIXELS, y=["a", "bc", "d"], other=np.array([{}]))
    inputs, labels = read_inputs(Path("data.npz"))
    assert np.array_equal(inputs[:], PIXELS)
    assert labels.tolist() == read_labels(Path("data.npz")).tolist() == ["a", "bc", "d"]


def test_mnist_has_its_published_label_counts(published):
    path = published / "mnist" / "t10k-images-idx3-ubyte.gz"
    assert read_inputs(path)[0][:].tobytes() == gzip.decompress(path.read_bytes())[16:]
    counts = np.bincount(read_labels(labels_beside(path))).tolist()
    assert counts == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]


@pytest.mark.parametrize("kind", KINDS)
def test_memory_does_not_grow_with_the_file(kind, monkeypatch):
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 2**20)
    monkeypatch.setattr(rows, "CHUNK_BYTES", 2**20)
    array = np.arange(192, dtype=np.uint8).repeat(2**18).reshape(192, -1)
    path = save(kind, array)

    def read():
        for start, part in rows.chunks(read_inputs(path)[0]):
            assert np.array_equal(part, array[start : start + len(part)])

    assert peak_memory(read) < array.nbytes / 6


@pytest.mark.parametrize("kind", ["packed", "gz"])
def test_a_file_that_unpacks_beyond_the_limit_is_refused(kind, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    path = save(kind, np.zeros((100, 10_000), np.uint8))
    with pytest.raises(InputError, match=r"would unpack to 1,000,\d+ .*\n.*without compression"):
        read_inputs(path)


@pytest.mark.parametrize("wrap", ["plain", "packed"])
@pytest.mark.parametrize(
    "content",
    [
        npy_header((2**15, 2**14)),
        npy_header((-3, -4)) + bytes(12),
        npy_header((2**30,), "<U0"),
        npy_header((1,) * 99) + bytes(1),
        b"\x93NUMPY\x02\0\xff\xff\xff\x7f{",
        struct.pack(">HBB2I", 0, 8, 2, 2**15, 2**14),
        idx(PIXELS) + bytes(2**23),
    ],
    ids=range(7),
)
def test_what_a_header_announces_is_not_believed(content, wrap):
    path = Path("data")
    if wrap == "packed" and content.startswith(b"\x93"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", content)
    else:
        path.write_bytes(gzip.compress(content) if wrap == "packed" else content)

    def read():
        with pytest.raises(InputError, match="truncated or damaged"):
            read_inputs(path)

    assert peak_memory(read) < 2**22


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_end_in_our_error_or_a_sound_read(kind):
    path, rng = save(kind, PIXELS), np.random.default_rng(0)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=path.name):
            read_inputs(path)
    for place in list(range(len(content))) * 3:
        path.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            inputs, _ = read_inputs(path)
        except InputError:
            continue
        assert inputs[:].nbytes == PIXELS.nbytes
        if kind not in ("npy", "idx"):  # The others have a checksum.
            assert np.array_equal(inputs[:], PIXELS)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "is empty"),
        (
            lambda file: file.write(b"%PDF"),
            "not a data file.*\n.*Parquet file, an image, or a folder",
        ),
        (lambda file: np.save(file, np.array([{}])), "could run code"),
        (lambda file: np.savez(file, x=PIXELS, y=np.array([{}])), "could run code"),
        (lambda file: np.savez(file, a=PIXELS, b=PIXELS), "holds a, b, but no array named x"),
        (lambda file: np.savez(file), "holds no arrays"),
        (lambda file: [np.save(file, PIXELS) for _ in "ab"], "announces 60 bytes, and 248 follow"),
    ],
)
def test_refusals_name_the_cause(write, message):
    with Path("data").open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message):
        read_inputs(Path("data"))


def test_paths_that_are_not_files():
    with pytest.raises(InputError, match="does not exist"):
        read_inputs(Path("absent.npy"))
    with pytest.raises(InputError, match="is a folder"):
        read_labels(Path())
