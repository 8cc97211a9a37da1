import numpy as np
import pytest
import torch

from deepwitness.conditions.choice import choose_conditions
from deepwitness.conditions.corruptions import CORRUPTIONS
from deepwitness.conditions.sweep import sweep
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data

PIXELS = np.random.default_rng(0).integers(256, size=(2, 12, 10, 3), dtype=np.uint8)
FEW = ["gaussian_noise", "brightness", "rotation"]


@pytest.mark.parametrize(
    ("pictures", "options", "bgr", "names"),
    [
        # Compiling glass_blur takes seconds, and it is seeded as impulse_noise is.
        (PIXELS, {}, False, [name for name in CORRUPTIONS if name != "glass_blur"]),
        (PIXELS.transpose(0, 3, 1, 2), {"range": (0, 255)}, True, FEW),
        (PIXELS[..., 0], {}, False, FEW),
        (np.float32(PIXELS / 127.6 - 1), {"range": (-1, 1)}, False, FEW),
    ],
    ids=["colour", "raw BGR planes", "grey", "centred"],
)
def test_it_gives_what_applying_each_severity_gives(pictures, options, bgr, names):
    data = load_data(pictures, Reading(**options))
    conditions, inputs = choose_conditions(names, data, 3, bgr)[0], data.batch()
    for name in names:
        swept = list(sweep(conditions, name, inputs, None))
        assert [abs(severities).max() for severities, _ in swept] == [1, 2, 3, 4, 5]
        for severities, changed in swept:
            assert torch.equal(changed, conditions.apply(inputs, severities)), name
