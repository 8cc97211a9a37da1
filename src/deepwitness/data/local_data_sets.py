"""Finding the local copy of a well-known data set by its name. Nothing is downloaded."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError, first_line

VARIABLES = ("DC_DATADIR", "DEEPWITNESS_DATA")
"""These environment variables name further folders to search."""
_PATTERNS = {
    "test": ("t10k-images*", "test*.npz", "test*.csv", "test"),
    "train": ("train-images*", "train*.npz", "train*.csv", "train"),
}


def find_data_set(name: str) -> tuple[Any, Any]:
    """Return the test data, and the training data or None. `name` may also be a path."""
    folders = [Path(), *(Path(os.environ[key]) for key in VARIABLES if os.environ.get(key))]
    folders += [Path.home() / ".keras" / "datasets", Path("/usr/share/datasets")]
    stem = name.rpartition(":")[2] if name.startswith("OpenML:") else name
    for folder in folders:
        for spelling in dict.fromkeys([stem, stem.replace("_", "-")]):
            for path in (folder / f"{spelling}.npz", folder / spelling):
                if path.exists() and (splits := _find_splits(path)):
                    return splits
    if Path(name).is_dir():
        return Path(name), None
    raise InputError(
        f"there is no local copy of the data set {name!r}, and nothing is downloaded.\n"
        f"Put {stem}.npz (with x_test, y_test, x_train and y_train), or a folder {stem} with IDX "
        f"files or test.npz and train.npz, into one of: {', '.join(map(str, folders))}. "
        f"${VARIABLES[0]} names a further place."
    )


def _find_splits(path: Path) -> tuple[Any, Any] | None:
    if path.is_dir():
        test, train = (
            next((file for pattern in patterns for file in sorted(path.glob(pattern))), None)
            for patterns in _PATTERNS.values()
        )
        return None if test is None else (test, train)
    if path.suffix != ".npz":
        return path, None
    try:
        with np.load(path) as arrays:
            if not {"x_test", "y_test"} <= arrays.keys():
                return path, None
            return (arrays["x_test"], arrays["y_test"].ravel()), arrays.get("x_train")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as arrays ({first_line(error)}).") from None
