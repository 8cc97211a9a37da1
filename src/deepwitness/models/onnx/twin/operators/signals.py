"""Fourier transforms. ONNX holds a complex number as a last axis of two values."""

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.registry import operator


@operator("DFT")
def fourier_transform(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    default = -2 if opset >= 20 else 1
    axis = (default if axis is None else axis) % x.dim()
    signal = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(signal, length, axis)
        return real[..., None]
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis)
    if onesided:
        spectrum = spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1)
    return torch.stack([spectrum.real, spectrum.imag], -1)


@operator("STFT")
def short_time_fourier_transform(
    signal: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal[..., None] if signal.dim() == 2 else signal
    length = length or (signal.shape[1] if window is None else len(window))
    frames = signal.unfold(1, length, step)
    frames = frames if window is None else frames * window
    return fourier_transform(frames.mT, axis=2, opset=20, onesided=onesided)
