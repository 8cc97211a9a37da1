"""The natural faults of audio. Each takes a recording's samples, and keeps their number.

Those that tables and series have too are registered in `measurements`.
"""

import math

import numpy as np
from numpy.random import RandomState

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.condition import EITHER_WAY, Condition, Stage, percent
from deepwitness.conditions.input_form import InputForm
from deepwitness.core.arrays import Array
from deepwitness.core.text import AUDIO

PACKET_SECONDS = 0.02
MAINS_HERTZ = 50
FILTER_ORDER = 6


def _amplitudes(*decibels: float) -> tuple[float, ...]:
    """Return 0, and then the amplitudes that lie these many decibels below the signal."""
    return 0, *(10 ** (-level / 20) for level in decibels)


def _snr_words(amplitude: float) -> str:
    return f"SNR {20 * math.log10(1 / amplitude):.3g} dB"


def _rms(samples: Array) -> float:
    return float(np.sqrt(np.square(samples).mean()))


def _mixed(samples: Array, sound: Array, amplitude: float) -> Array:
    """Add a sound, whose root mean square becomes this share of the recording's."""
    return samples + sound * (amplitude * _rms(samples) / (_rms(sound) or 1))


def white_noise() -> Condition:
    def noisy(samples: Array, amplitude: float, rng: RandomState) -> Array:
        return _mixed(samples, rng.normal(size=len(samples)), amplitude)

    return Condition(Stage.SENSOR, _amplitudes(30, 20, 10, 5, 0), _snr_words, noisy)


def drifting_offset() -> Condition:
    def drifted(samples: Array, size: float, rng: RandomState) -> Array:
        ramp = np.linspace(0, rng.choice([-1, 1]), len(samples))
        return np.asarray(samples + size * _rms(samples) * ramp)

    sizes = 0, 0.1, 0.2, 0.4, 0.7, 1
    return Condition(Stage.SENSOR, sizes, "{:.3g} RMS".format, drifted, directions=EITHER_WAY)


def clipped_peaks() -> Condition:
    def clipped(samples: Array, share: float, _: RandomState) -> Array:
        limit = share * np.abs(samples).max()
        return samples.clip(-limit, limit)

    shares = 1, 0.7, 0.5, 0.3, 0.15, 0.05
    return Condition(Stage.SENSOR, shares, lambda s: f"at {percent(s)} of the peak", clipped)


def lost_packets(form: InputForm) -> Condition:
    size = max(round(PACKET_SECONDS * _rate(form)), 1)

    def with_gaps(samples: Array, share: float, rng: RandomState) -> Array:
        lost = rng.random_sample(math.ceil(len(samples) / size)) < share
        return np.where(lost.repeat(size)[: len(samples)], 0, samples)

    shares = 0, 0.02, 0.05, 0.1, 0.2, 0.3
    return Condition(Stage.STORAGE, shares, lambda s: f"{percent(s)} of packets", with_gaps)


@CONDITIONS.register("hum")
def hum(form: InputForm) -> Condition:
    """Adds the hum of 50 Hz mains and its first two overtones to audio."""
    rate = _rate(form)

    def humming(samples: Array, amplitude: float, rng: RandomState) -> Array:
        cycles = MAINS_HERTZ * np.arange(len(samples)) / rate + rng.random_sample()
        multiples = np.arange(1, 4)[:, None]
        return _mixed(
            samples, (np.sin(2 * np.pi * multiples * cycles) / multiples).sum(0), amplitude
        )

    return Condition(Stage.SENSOR, _amplitudes(30, 20, 10, 5, 0), _snr_words, humming)


@CONDITIONS.register("reverberation")
def reverberation(form: InputForm) -> Condition:
    """Adds a room's echoes to audio. They fade by 60 dB within the time RT60."""
    rate = _rate(form)

    def echoing(samples: Array, seconds: float, rng: RandomState) -> Array:
        times = np.arange(min(math.ceil(seconds * rate), len(samples))) / rate
        # With this factor, the echoes of an RT60 of 0.5 s are as loud as the direct sound.
        loudness = math.sqrt(12 * math.log(10) / rate)
        response = loudness * rng.normal(size=len(times)) * 10 ** (-3 * times / seconds)
        response[0], size = 1, len(samples) + len(response)
        spectrum = np.fft.rfft(samples, size) * np.fft.rfft(response, size)
        heard = np.fft.irfft(spectrum, size)[: len(samples)]
        return heard * (_rms(samples) / (_rms(heard) or 1))

    return Condition(Stage.SCENE, (0, 0.1, 0.2, 0.4, 0.7, 1), "RT60 {:.3g} s".format, echoing)


@CONDITIONS.register("muffling")
def muffling(form: InputForm) -> Condition:
    """Removes the high frequencies of audio, as a covered microphone or a telephone does."""
    rate = _rate(form)

    def muffled(samples: Array, period: float, _: RandomState) -> Array:
        size = 2 * len(samples)  # This keeps the end from leaking into the start.
        gains = (1 + (np.fft.rfftfreq(size, 1 / rate) * period) ** (2 * FILTER_ORDER)) ** -0.5
        return np.fft.irfft(np.fft.rfft(samples, size) * gains, size)[: len(samples)]

    # The strength is one over the cut-off, since the cut-off at severity 0 is infinite.
    periods = tuple(1 / hertz for hertz in (math.inf, 4000, 3000, 2000, 1000, 500))
    return Condition(Stage.SCENE, periods, lambda p: f"above {1 / p:,.0f} Hz", muffled)


@CONDITIONS.register("low_volume")
def low_volume(form: InputForm) -> Condition:
    """Makes audio quieter."""
    form.require(AUDIO)

    def quieter(samples: Array, decibels: float, _: RandomState) -> Array:
        return np.asarray(samples * 10 ** (-decibels / 20))

    return Condition(Stage.SCENE, (0, 6, 12, 20, 30, 40), "-{:.3g} dB".format, quieter)


def _rate(form: InputForm) -> int:
    form.require(AUDIO)
    assert form.rate is not None
    return form.rate
