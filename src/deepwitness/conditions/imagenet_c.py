"""ImageNet-C's corruptions (Hendrycks and Dietterich, 2019), from `imagecorruptions-imaug`.

That library has only the severities 1 to 5. Between them, a corruption that is one formula with one
parameter is computed by that formula, and any other is a mix of the library's two nearest pictures.
A picture has shape (height, width, channels), with one channel or three in RGB order, and values
from 0 to 255.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.random import RandomState
from PIL import Image

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.camera import eight_bits
from deepwitness.conditions.condition import (
    SEVERITIES,
    Condition,
    UnsuitedError,
)
from deepwitness.conditions.corruptions import CORRUPTIONS, Corruption
from deepwitness.conditions.input_form import InputForm
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, extra, first_line

SHORTEST_SIDE = 4
"""The library's `pixelate` leaves nothing of a shorter side, so such a picture is extended."""
_TAKE_A_SEED = ("impulse_noise", "glass_blur")
"""These draw from scikit-image's and numba's random numbers. The rest draw from NumPy's own."""
_NOT_RANDOM = frozenset(
    {"defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast", "saturate"}
    | {"pixelate", "jpeg_compression"}
)
_TAKE_AN_ARRAY = ("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise", "contrast")
"""These fast ones only turn their image into an array, which would take much of their time."""
_GLOBAL_STATE = threading.Lock()
_BITS = np.random.MT19937(0)
"""This stands in for the bit generator of NumPy's global functions, which a user may have set."""


def _corrupted(name: str, picture: Array, severity: float, rng: RandomState) -> Array:
    """Return a corrupted picture. A grey one is corrupted as RGB, of which red is kept."""
    corruption, (height, width, channels) = CORRUPTIONS[name], picture.shape
    pixels = eight_bits(picture).repeat(3 // channels, axis=2)
    if min(height, width) < SHORTEST_SIDE:
        missing = [(0, max(SHORTEST_SIDE - side, 0)) for side in (height, width)]
        pixels = np.pad(pixels, [*missing, (0, 0)], mode="edge")
    if not (share := severity % 1):
        result = _from_library(name, pixels, int(severity), rng)
    elif corruption.formula:
        parameter = corruption.parameter(severity)
        result = eight_bits(corruption.formula(pixels.astype(float), parameter, rng))
    else:
        milder, stronger = (
            _from_library(name, pixels, whole, rng) if whole else pixels
            for whole in (math.floor(severity), math.ceil(severity))
        )
        result = eight_bits((1 - share) * milder + share * stronger)
    return result[:height, :width, :channels]


def corrupt_all(name: str, pictures: Array, seeds: Sequence[int]) -> Iterator[Array]:
    """Yield 8-bit RGB pictures at each severity, each with the random numbers of its own seed."""
    images = [_for_library(name, pixels) for pixels in pictures]
    for severity in SEVERITIES:
        results = np.empty_like(pictures)
        with _as_global_state(None):
            for result, image, seed in zip(results, images, seeds, strict=True):
                if name not in _NOT_RANDOM:
                    np.random.seed(seed)
                result[...] = _call_library(name, image, severity)
        yield results


def _from_library(name: str, pixels: Array, severity: int, rng: RandomState) -> Array:
    with _as_global_state(rng):
        return _call_library(name, _for_library(name, pixels), severity)


def _for_library(name: str, pixels: Array) -> Image.Image | Array:
    return pixels if name in _TAKE_AN_ARRAY else Image.fromarray(pixels)


def _call_library(name: str, image: Image.Image | Array, severity: int) -> Array:
    """Do what the library's `corrupt` does, which itself refuses pictures under 32 pixels."""
    from imagecorruptions import corruption_dict

    seed = {"seed": np.random.randint(2**31)} if name in _TAKE_A_SEED else {}
    result = np.asarray(corruption_dict[name](image, severity, **seed))
    # Where no drop of `spatter` lands, it divides 0 by 0, which would make the picture black.
    if name == "spatter" and np.isnan(result).any():
        return np.asarray(image)
    return result.astype(np.uint8)


@contextmanager
def _as_global_state(rng: RandomState | None) -> Iterator[None]:
    """Let NumPy's global functions draw what any `rng` would draw next, and then restore them."""
    with _GLOBAL_STATE, np.errstate(invalid="ignore"):
        before = np.random.get_state(legacy=False)
        own = np.random.get_bit_generator()  # type: ignore[attr-defined]
        try:
            np.random.set_bit_generator(_BITS)  # type: ignore[attr-defined]
            if rng is not None:
                np.random.set_state(rng.get_state())
            yield
        finally:
            np.random.set_bit_generator(own)  # type: ignore[attr-defined]
            np.random.set_state(before)


def _require_library() -> None:
    try:
        with extra("corruptions", "is one of ImageNet-C's corruptions, and"):
            import imagecorruptions  # noqa: F401
    except InputError as error:
        raise UnsuitedError(str(error)) from None
    except ImportError as error:  # OpenCV needs system libraries that a slim container lacks.
        raise UnsuitedError(
            f"needs imagecorruptions, which does not load ({first_line(error)}).\n"
            "On a machine without a screen, run: pip install --force-reinstall "
            "opencv-python-headless"
        ) from None


def _register(name: str, corruption: Corruption) -> None:
    def condition(form: InputForm) -> Condition:
        form.require_pixels()
        if form.layout.channels == 2:
            raise UnsuitedError("is for grey or colour pictures, and these have 2 channels.")
        # Its strength is the severity itself, which is what the library takes.
        change = partial(_corrupted, name)
        stage, words = corruption.stage, corruption.text
        return Condition(stage, (0, *SEVERITIES), words, change, check_installed=_require_library)

    condition.__doc__ = f"ImageNet-C: {corruption.summary[0].lower()}{corruption.summary[1:]}"
    CONDITIONS.register(name)(condition)


for _name, _corruption in CORRUPTIONS.items():
    _register(_name, _corruption)
