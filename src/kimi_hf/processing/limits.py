"""Where images, videos and sounds may come from, and how large they may be."""

import dataclasses
import difflib
import re
from typing import Any


@dataclasses.dataclass
class MediaLimits:
    """Each limit is for one file, or with `total` in its name for all the files of a call."""

    allow_urls: bool = True
    allow_paths: bool = True
    allow_private_urls: bool = False  # loopback, private and link-local addresses
    allow_paths_in_urls: bool = False  # local files in OpenAI's parts, such as `image_url`, which clients send
    max_download_bytes: int = 100_000_000
    download_timeout: float = 60.0
    max_image_pixels: int = 150_000_000  # of a video's frame too
    max_video_seconds: float = 7200.0
    max_video_patches: int = 2**22  # 1,024 of K2.5's largest frames, which fill its context
    max_audio_seconds: float = 7200.0
    max_total_pixels: int = 2_000_000_000  # of the images; and, apart from those, of the frames that videos give
    max_total_video_pixels: int = 2_000_000_000_000  # of all frames, since those between the sampled are decoded too
    max_total_audio_seconds: float = 86400.0

    def check_total(self, name: str, total: float, what: str) -> None:
        if total > (limit := getattr(self, name)):
            raise ValueError(f"There are more than {limit:,.0f} {what} together (`{name}`).")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("allow_"):
            if not isinstance(value, bool):  # "false", from an environment variable, would count as true
                raise ValueError(f"`{name}` must be True or False, not {value!r}.")
        elif not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"`{name}` must be a positive number, not {value!r}.")
        super().__setattr__(name, value)


_LIMIT_NAMES = frozenset(field.name for field in dataclasses.fields(MediaLimits))
_SWITCH = re.compile(
    r"(?i)(allow|disallow|enable|disable|block|deny|no)_?\w*(url|path|file|local|private|remote|http|net)"
)


class WithMediaLimits:
    """Gives an image or video processor the fields of `MediaLimits`, as keyword arguments and as attributes.

    They belong to a deployment: they are not saved, and neither a checkpoint nor the options of a call can set them.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._limits = MediaLimits(**pop_limits(kwargs))
        super().__init__(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._limits, name) if name in _LIMIT_NAMES else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LIMIT_NAMES:
            setattr(self._limits, name, value)
        else:
            _refuse_misspelling(name)
            super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, settings: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(without_limits(settings) | pop_limits(kwargs), **kwargs)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        unsaved = ("_limits", "auto_map")  # the one that was loaded may name code that is not saved along
        return {name: value for name, value in super().to_dict().items() if name not in unsaved}  # type: ignore[misc]


class SharesMediaLimits:
    """Gives a processor its image processor's limits as attributes."""

    image_processor: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.image_processor, name) if name in _LIMIT_NAMES else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LIMIT_NAMES:
            setattr(self.image_processor, name, value)
        else:
            _refuse_misspelling(name)
            super().__setattr__(name, value)


def _refuse_misspelling(name: str) -> None:
    """Refuses a misspelt limit. If it were ignored, it would leave open what the caller meant to close."""
    if name not in _LIMIT_NAMES and (_SWITCH.match(name) or difflib.get_close_matches(name, _LIMIT_NAMES, 1, 0.87)):
        (closest,) = difflib.get_close_matches(name, _LIMIT_NAMES, 1, 0)
        raise ValueError(f"There is no setting `{name}`. Did you mean `{closest}`?")


def without_limits(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _LIMIT_NAMES}


def pop_limits(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in kwargs:
        _refuse_misspelling(name)
    return {name: kwargs.pop(name) for name in _LIMIT_NAMES & kwargs.keys()}
