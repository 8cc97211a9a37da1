import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deepwitness
from deepwitness.reports import pictures, wording
from tests import networks


def page(result):
    return result.report.read_text(encoding="utf-8")


def decode(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_the_report_shows_the_figures_both_curves_and_pictures(finished):
    html = page(finished)
    for name, layer in finished.criteria["nc"].layers.items():
        cells = name, layer.total, layer.covered, layer.unreachable, layer.open
        assert re.search(r"\s*".join(f"<td>{cell}</td>" for cell in cells), html)
    assert "the step limit was reached" in html
    assert re.findall(r'<g class="(\w+)"><path', html) == ["random", "search"]
    assert {"original", "changed", "difference"} <= set(re.findall(r"<figcaption>(\w+)", html))


def test_the_report_loads_nothing(finished):
    urls = re.findall(r'(?:src|href)="([^"]*)', page(finished))
    assert all(url.startswith(("data:", "#")) for url in urls)
    assert not re.search(r"<script|url\(|@import", page(finished))


def test_the_report_is_written_again_from_the_suite_alone(finished):
    shutil.copy(finished.suite / "suite.db", ".")
    assert page(deepwitness.report(".")) == page(finished)


def test_names_from_files_stay_text(small, capsys):
    model = shutil.copy(small[0], "<img onerror=x>[red].onnx")
    result = deepwitness.cover(model, small[1], verbose=True)
    assert "<img onerror" not in page(result)
    assert "&lt;img onerror=x&gt;" in page(result)
    assert str(model) in capsys.readouterr().out


def test_a_table_shows_its_changed_features():
    model = networks.dense(([[1, 0]], [0]), ([[0], [1]], [55, 0]))
    result = deepwitness.test(model, [[50.0, 3], [0, 3], [100, 3]], 10, first=1)
    assert re.search(r"<td>0</td><td>50</td><td>55\.\d+</td>", page(result))


def test_pictures_show_the_pixels_and_the_sign_of_the_change():
    seed = np.array([[0.0, 0.2, 1.0]] * 2)
    assert decode(pictures.picture(seed, [0, 1]))[0].tolist() == [0, 51, 255]
    lower, same, higher = decode(pictures.difference(seed, seed + np.array([-0.1, 0, 0.1])))[0]
    assert lower[2] > lower[0]
    assert higher[0] > higher[2]
    assert len(set(same)) == 1


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((1, 8, 9), (8, 9)),
        ((3, 8, 9), (8, 9, 3)),
        ((8, 9, 3), (8, 9, 3)),
        ((784, 1), (28, 28)),
        ((1, 1, 9), None),
    ],
)
def test_what_is_drawn_as_a_picture(shape, image):
    assert getattr(pictures.as_image(np.zeros(shape)), "shape", None) == image


def test_partial_coverage_never_rounds_to_none_or_all():
    shares = [wording.percent(part, 10**6) for part in (0, 1, 10**6 - 1, 10**6)]
    assert shares == ["0.00 %", "0.01 %", "99.99 %", "100.00 %"]


def test_an_export_is_a_data_file_with_the_same_coverage(small, finished):
    again = deepwitness.cover(small[0], deepwitness.export(finished.suite, Path("e.npz")).file)
    assert again.criteria["nc"].covered == finished.criteria["nc"].covered
    assert again.correct == finished.tests - finished.failures
