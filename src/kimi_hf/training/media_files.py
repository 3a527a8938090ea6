"""Finds the images, videos and sounds that a file's records name, and keeps them to the folder that they may lie in."""

import hashlib
import os
import re
import tempfile
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..processing.limits import MediaLimits
from ..processing.sources import open_source
from .records import MEDIA_KINDS, MOVED_COLUMNS, is_plain_text, messages_of, parts_of

_SOURCE_KEY = re.compile(r"(input_)?(image|video|audio)(_url)?|url|path|bytes")

Locate = Callable[[str], str | bytes]


@dataclass
class MediaFiles:
    root: Path | None  # that paths must lie in
    limits: MediaLimits | None  # of the processor
    follows_links: bool = True
    refreshes: bool = False  # whether a URL is fetched even if there is a copy of it

    def in_record(self, record: Any, folder: Path | None) -> dict[str, Any]:
        """Returns the record with its media in its messages, as full paths or as bytes. Paths start from `folder`."""
        if record == {}:
            raise ValueError("A record needs a list of `messages`.")
        if is_plain_text(record):
            return dict(record)
        messages = messages_of(record)
        for part in (part for message in messages for part in parts_of(message)):
            part.update(_located(part, lambda source: self._locate(source, folder or self.root)))
            kind = str(part.get("type")).removesuffix("_url")
            if kind in MEDIA_KINDS:  # its path has been checked, so it counts as the caller's own
                part.update({"type": kind} | ({kind: part.pop(f"{kind}_url")} if f"{kind}_url" in part else {}))
        return {key: item for key, item in record.items() if key not in MOVED_COLUMNS} | {"messages": messages}

    def _locate(self, source: str, folder: Path | None) -> str | bytes:
        if source.lower().startswith(("http://", "https://")):
            return source if self.limits is None else self._fetched(source, self.limits)
        if source.lower().startswith("data:"):
            return source
        if folder is None or self.root is None:
            raise ValueError(f"{source!r:.200} is a path. Set `image_root` to the folder that it starts from.")
        is_uri = source.lower().startswith("file://")
        name = urllib.request.url2pathname(source[len("file://") :]) if is_uri else source
        if not os.path.exists(folder / name):  # the file may have been written on Windows
            name = name.replace("\\", "/")
        if not self._holds(path := Path(os.path.abspath(folder / name)), self.root):
            raise ValueError(
                f"{source!r:.200} lies outside {self.root}, or is a link that leads there. To allow it, set "
                "`image_root` to a folder above it."
            )
        return str(path)

    def _holds(self, path: Path, root: Path) -> bool:
        if not self.follows_links:
            return path.is_relative_to(root)
        # The Hub's cache keeps a data set's files as links out of datasets--org--name/snapshots/.
        caches = [x.parent for x in root.parents if x.name.startswith("datasets--") and path.is_relative_to(root)]
        return any(Path(os.path.realpath(path)).is_relative_to(folder.resolve()) for folder in (root, *caches))

    def _fetched(self, url: str, limits: MediaLimits) -> bytes:
        """Gives a URL's bytes from a local copy, so that a server that fails or changes cannot end or alter the run."""
        import datasets

        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()
        copy = Path(datasets.config.HF_DATASETS_CACHE, "kimi-hf-media", name)
        if copy.is_file() and limits.allow_urls and not self.refreshes:
            return copy.read_bytes()
        try:
            data = open_source(url, "image", limits)[0].read()
        except OSError:
            if not copy.is_file():
                raise
            return copy.read_bytes()
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as file:
            file.write(data)
        os.replace(file.name, copy)
        return data


def _located(fields: Mapping[str, Any], locate: Locate) -> dict[str, Any]:
    located = dict(fields)
    for key, source in fields.items():
        if key in ("base64", "data") and source is not None:
            # Without the prefix it would first be tried as a path.
            located[key] = source if str(source).startswith("data:") else f"data:;base64,{source}"
        elif _SOURCE_KEY.fullmatch(key) and source is not None:
            located[key] = _located_source(source, locate)
    return located


def _located_source(source: Any, locate: Locate) -> Any:
    if isinstance(source, list):  # a video's frames
        return [_located_source(frame, locate) for frame in source]
    if isinstance(data := source.get("bytes") if isinstance(source, Mapping) else source, bytes):  # from a table
        return data
    if not isinstance(source, str | Mapping):
        raise ValueError(f"An image, video or sound must be a path, a URL or a data URL, not {type(source).__name__}.")
    return locate(source) if isinstance(source, str) else _located(source, locate)
