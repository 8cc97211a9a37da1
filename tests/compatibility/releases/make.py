"""Write the suites of one commit. Run it in this folder, with that commit's source on the path:

    PYTHONPATH=OLD/src python make.py COMMIT

Each suite is stored beside the JSON that the same commit gave for it.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import subject

import deepwitness

IMAGES = "model.onnx", "images.npz"
TABLE = "subject.py:one_output", "rows.csv"
REGRESSION = {"label": "price", "tolerance": 0.1}

JOBS = {
    "26f9755": {
        "test": lambda **out: deepwitness.test(*IMAGES, 0.2, max_steps=4, **out),
        "test-module": lambda **out: deepwitness.test(
            subject.classifier(), "images.npz", 0.2, mean=0.1, neurons="channel", max_steps=4, **out
        ),
        "test-logit": lambda **out: deepwitness.test(
            subject.one_output(), "rows.npy", 0.3, max_steps=4, **out
        ),
        "cover": lambda **out: deepwitness.cover(*IMAGES, **out),
    },
    "c796f15": {
        "test": lambda **out: deepwitness.test(*IMAGES, 0.2, max_steps=4, **out),
        "cover": lambda **out: deepwitness.cover(*IMAGES, **out),
        "attack": lambda **out: deepwitness.attack(*IMAGES, 0.1, attack="pgd", **out),
        "audit": lambda **out: deepwitness.audit(*IMAGES, 0.05, max_steps=4, **out),
        "verify": lambda **out: deepwitness.verify(*IMAGES, 0.05, max_steps=20, **out),
        "radius": lambda **out: deepwitness.radius(*IMAGES, first=2, max_steps=3, **out),
        "relations": lambda **out: deepwitness.test(
            *IMAGES, relations="brightness,rotation", max_steps=3, **out
        ),
        "regression": lambda **out: deepwitness.attack(
            *TABLE, "10%", attack="pgd", **REGRESSION, **out
        ),
        "property": lambda **out: deepwitness.verify(
            "model.onnx", property="property.vnnlib", max_steps=20, **out
        ),
        "risk": lambda **out: deepwitness.risk(
            "safety", *TABLE, holds="subject.py:is_small", **REGRESSION, **out
        ),
        "code": lambda **out: deepwitness.code.test("subject.py:share", max_steps=30, **out),
    },
}


def main(commit: str) -> None:
    folder = Path(commit)
    folder.mkdir()
    for name, job in JOBS[commit].items():
        with tempfile.TemporaryDirectory() as out:
            result = job(out=out).to_dict()
            shutil.copy(Path(out, "suite.db"), folder / f"{name}.db")
            if name == "test":
                shutil.copy(Path(out, "report.html"), folder)
                deepwitness.export(out, folder / "export.npz")
        with closing(sqlite3.connect(folder / f"{name}.db")) as connection:
            connection.executescript("PRAGMA page_size = 512; VACUUM")  # Only to save space.
        (folder / f"{name}.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
