"""Turns a sound, from wherever a caller has it, into mono samples at the model's rate."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from transformers.utils import to_numpy

from .limits import MediaLimits
from .sources import FileSource, open_source
from .video import first_stream, import_av, stated_seconds


def flatten_audio(audio: Any) -> list[Any]:
    """Gives one sound, or nested lists of them, as a flat list. A list of numbers is one sound."""
    if isinstance(audio, list | tuple) and not (audio and np.isscalar(audio[0]) and np.isreal(audio[0])):
        return [sound for item in audio for sound in flatten_audio(item)]
    return [] if audio is None else [audio]


def load_sounds(sources: Sequence[Any], rate: int, limits: MediaLimits) -> list[np.ndarray]:
    sounds, seconds = [], 0.0
    for source in sources:
        sounds.append(load_audio(source, rate, limits))
        seconds += len(sounds[-1]) / rate
        limits.check_total("max_total_audio_seconds", seconds, "seconds in the sounds")
    return sounds


def load_audio(source: Any, rate: int, limits: MediaLimits) -> np.ndarray:
    """Gives a sound as float32 [samples].

    An array is taken to be at `rate`, unless it comes as {"array": ..., "sampling_rate": ...}.
    """
    if isinstance(source, FileSource):
        file, name = open_source(source, "audio", limits)
        with file, first_stream(file, name, "audio", limits.max_image_pixels) as stream:
            _check_length(stated_seconds(stream), name, limits)
            samples = _resampled(stream.container.decode(stream), rate, name, limits)
    else:
        name = "The audio array"
        given = source if isinstance(source, Mapping) else {"array": source}
        samples, given_rate = _to_floats(given.get("array")), given.get("sampling_rate", rate)
        if not isinstance(given_rate, int | float | np.integer) or not 0 < given_rate < 2**31 or given_rate % 1:
            raise ValueError(f"`sampling_rate` must be a positive whole number, not {given_rate!r:.60}.")
        _check_length(len(samples) / given_rate, name, limits)
        if given_rate != rate and len(samples):
            frame = import_av().AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
            frame.sample_rate = int(given_rate)
            samples = _resampled([frame], rate, name, limits)
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError(f"{name} is empty, or has samples that are not finite.")
    return samples


def _resampled(frames: Iterable[Any], rate: int, name: str, limits: MediaLimits) -> np.ndarray:
    pieces, length = [np.zeros(0, np.float32)], 0
    for frame in _at_rate(frames, rate):
        length += frame.samples
        _check_length(length / rate, name, limits)  # the header may be wrong
        pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
    return np.concatenate(pieces)


def _at_rate(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    # Joined recordings change their rate or channels on the way, and a resampler takes only one kind.
    for _, run in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = import_av().AudioResampler(format="flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)


def _to_floats(values: Any) -> np.ndarray:
    array = np.asarray(to_numpy(values))
    if array.ndim != 1 or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise ValueError(
            "Audio must be bytes, a path, a URL, a data URL, or one channel of float or int16 samples, "
            f"not {type(values).__name__} of shape {array.shape} and type {array.dtype}."
        )
    return np.ascontiguousarray(array / 32768 if array.dtype == np.int16 else array, dtype=np.float32)


def _check_length(seconds: float, name: str, limits: MediaLimits) -> None:
    if seconds > limits.max_audio_seconds:
        raise ValueError(f"{name} is longer than {limits.max_audio_seconds:g} s (`max_audio_seconds`).")
