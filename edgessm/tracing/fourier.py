"""Fourier transforms within a frame as matrix products, and the STFT as frames of a stream."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgessm.tracing.complex_pairs import FFT_NAMES, ComplexPairs, Pair, polar
from edgessm.tracing.operators import UnsupportedError
from edgessm.tracing.recorder import Recorder
from edgessm.tracing.sliding import overlap_add
from edgessm.tracing.timed import AcrossTimeError, Timed

MIN_SPLIT_POINTS = 128  # from here on, a transform is cheaper as two smaller ones
MAX_FACTOR = 4096  # of its length; a larger one would need a matrix of over 100 MB
MIN_WINDOW_POWER = 1e-11  # below this, torch.istft refuses to divide

_OVER_TIME = (
    "each frequency depends on the whole sequence. A product with a fixed kernel between rfft and "
    "irfft can stream, and so can torch.stft"
)


class Transforms(ComplexPairs):
    """Complex operators, with the three that all of `torch.fft` comes down to."""

    def _compute(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in FFT_NAMES:
            return super()._compute(name, args, kwargs)
        x, (*others, last), norm, option = args
        z = self._pair(x)
        for value in map(self.recorder.value, filter(self.recorder.follows, z)):
            if isinstance(value, Timed) and value.dim in (*others, last):
                raise AcrossTimeError(_OVER_TIME)
        sign = 1 if name == "_fft_c2r" or (name == "_fft_c2c" and not option) else -1
        for dim in others:
            z = self._along(z, dim, x.shape[dim], sign, norm)
        if name == "_fft_c2r":  # `option` is the length of the signal
            z = z.map(lambda part: _two_sided(part.movedim(last, -1), option).movedim(-1, last))
            return self._along(z, last, option, sign, norm).re
        is_one_sided = name == "_fft_r2c" and option
        bins = x.shape[last] // 2 + 1 if is_one_sided else x.shape[last]
        return self._along(z, last, bins, sign, norm)

    def _along(self, z: Pair, dim: int, bins: int, sign: int, norm: int) -> Pair:
        """`norm` is ATen's code: 0 for none, 1 to divide by √points, and 2 by points."""
        scale = z.re.shape[dim] ** (-norm / 2)
        z = self._transform(z.map(lambda part: part.movedim(dim, -1)), bins, sign, scale)
        return z.map(lambda part: part.movedim(-1, dim))

    def _transform(self, z: Pair, bins: int, sign: int, scale: float) -> Pair:
        """The first bins over the last axis, with one step of Cooley and Tukey where it pays."""
        points = z.re.shape[-1]
        rows = max(n for n in range(1, math.isqrt(points) + 1) if points % n == 0)
        if points // rows > MAX_FACTOR:
            raise UnsupportedError(f"{points:,} is no product of two numbers up to {MAX_FACTOR:,}")
        if points < MIN_SPLIT_POINTS or rows == 1:
            return self._product(torch.matmul, z, _roots(points, bins, points, sign, scale))
        columns = points // rows
        z = z.map(lambda part: part.unflatten(-1, (rows, columns)).mT.contiguous())
        z = self._product(torch.matmul, z, _roots(rows, rows, rows, sign))
        z = self._product(torch.mul, z, _roots(columns, rows, points, sign, scale))
        second = _roots(columns, -(-bins // rows), columns, sign)
        z = self._product(torch.matmul, z.map(lambda part: part.mT.contiguous()), second)
        return z.map(lambda part: part.mT.flatten(-2)[..., :bins])


def _roots(rows: int, columns: int, points: int, sign: int, scale: float = 1) -> Pair:
    """`scale · exp(sign · 2πi · row · column / points)`, worked out in float64."""
    turns = (torch.outer(torch.arange(rows), torch.arange(columns)) % points).double() / points
    roots = polar(1, sign * math.tau * turns)
    # Exact zeros keep the first and the last bin real, so that their angles do not flip.
    return roots.map(lambda part: (scale * part.round(decimals=14)).float())


def _two_sided(bins: Tensor, points: int) -> Tensor:
    """Half a spectrum as a whole one with the same real signal: a mirrored bin counts twice."""
    weights = torch.ones(points // 2 + 1)
    weights[1 : (points + 1) // 2] = 2
    return F.pad(bins[..., : len(weights)] * weights, [0, points - len(weights)])


class ShortTimeTransforms(TorchFunctionMode):
    """torch cuts and joins the frames of an STFT with strides, which hide the time axis."""

    def __init__(self, follows: Callable[[object], bool]) -> None:
        super().__init__()
        self.follows = follows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DEFINITIONS and self.follows(args[0] if args else kwargs["input"]):
            func = _DEFINITIONS[func]
        return func(*args, **kwargs)


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        input = F.pad(input, [(n_fft - (win_length or n_fft)) // 2] * 2)
    if center:
        input = F.pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    frames = input.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft)
    transform = torch.fft.fft if onesided is False or frames.is_complex() else torch.fft.rfft
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    return torch.view_as_real(spectra) if return_complex is False else spectra


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    window, hop = _window(window, win_length, n_fft), hop_length or n_fft // 4
    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(input.mT, n_fft, norm="ortho" if normalized else None)
    # These ones follow the stream, so the sum of the windows is right at its two ends as well.
    ones = frames.real[..., :1].eq(math.inf).logical_not().to(window.dtype)
    power = overlap_add(ones * window**2, hop).clamp(min=MIN_WINDOW_POWER)
    signal = overlap_add(frames * window, hop) / power
    margin = n_fft // 2 * center
    excess = margin if length is None else signal.shape[-1] - margin - length
    return F.pad(signal, [-margin, -excess])


def _window(window: Tensor | None, length: int | None, points: int) -> Tensor:
    window = torch.ones(length or points) if window is None else window
    spare = points - len(window)
    return F.pad(window, [spare // 2, spare - spare // 2])


_DEFINITIONS: dict[Any, Callable[..., Tensor]] = {torch.stft: _stft, torch.istft: _istft}


@contextmanager
def as_real_operators(recorder: Recorder) -> Iterator[Transforms]:
    """Turn complex values and Fourier transforms into operators that the recorder knows."""
    with Transforms(recorder) as pairs, ShortTimeTransforms(pairs.follows):
        yield pairs
