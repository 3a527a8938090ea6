"""Finds the bytes of an image, a video or a sound. Every URL and path in a message is opened here."""

import base64
import io
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from .downloading import download
from .media_limits import MediaLimits

FileSource = str | bytes | bytearray | memoryview | os.PathLike

_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{32,}+={0,2}\s*")


class _FromClient(str):
    """What stood in one of OpenAI's parts. A server's clients write those, so it may not name a local file."""


def source_in(part: Mapping[str, Any], kind: str) -> Any:
    """What a message's content part holds, in transformers' spellings or OpenAI's. None if it holds nothing."""
    source = _first_of(part, kind, f"{kind}_url", f"input_{kind}", "url", "path", "base64", "bytes")
    if isinstance(source, Mapping) and "array" not in source:  # OpenAI's, or an undecoded file of the datasets library
        source = _first_of(source, "url", "data", "bytes", "path")
    if kind == "image" and isinstance(source, list | tuple):
        raise ValueError("An image part holds one image, not a list. Give each image a part of its own.")
    if part.get("type") == kind and _first_of(part, f"{kind}_url", f"input_{kind}") is None:
        return source
    return [_marked(frame) for frame in source] if isinstance(source, list | tuple) else _marked(source)


def _marked(source: Any) -> Any:
    return _FromClient(source) if isinstance(source, str) else source


def open_source(source: FileSource, kind: str, limits: MediaLimits) -> tuple[IO[bytes], str]:
    """An open file, and a name for it in error messages. `kind` is "image", "video" or "audio"."""
    if isinstance(source, os.PathLike):
        return _open_path(Path(source), kind, limits)
    if not isinstance(source, str):
        return io.BytesIO(source), f"The {kind} data"
    scheme = source[:8].lower()
    if scheme.startswith(("http://", "https://")):
        if not limits.allow_urls:
            raise ValueError("Fetching from URLs is switched off (`allow_urls=False`).")
        return io.BytesIO(download(source, limits)), f"{source:.200}"
    if scheme.startswith("data:"):
        header, _, payload = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise ValueError(f"A data URL must have the form data:{kind}/...;base64,...")
        return _open_base64(urllib.parse.unquote(payload), "The data URL")
    if isinstance(source, _FromClient) and not limits.allow_paths_in_urls:
        if _BASE64.fullmatch(source):
            return _open_base64(source, f"{source[:80]!r}, taken as base64 since this part takes no path,")
        raise ValueError(
            f"An `{kind}_url` part takes a URL or a data URL, and no local path. For a file of your own, write "
            f"{{'type': '{kind}', '{kind}': path}}, or set `allow_paths_in_urls=True`."
        )
    if scheme.startswith("file://"):
        return _open_path(Path(urllib.request.url2pathname(source[len("file://") :])), kind, limits)
    if _BASE64.fullmatch(source) and not (limits.allow_paths and os.path.exists(source)):
        return _open_base64(source, f"{source[:80]!r}, taken as base64 since it names no readable file,")
    return _open_path(Path(source), kind, limits)


def _open_path(path: Path, kind: str, limits: MediaLimits) -> tuple[IO[bytes], str]:
    if not limits.allow_paths:
        raise ValueError("Reading from local paths is switched off (`allow_paths=False`).")
    if not os.path.isfile(path):  # nor a pipe or a device, which could be read for ever
        raise FileNotFoundError(f"There is no {kind} file at {path!s:.200}")
    return path.open("rb"), str(path)


def _open_base64(text: str, name: str) -> tuple[IO[bytes], str]:
    try:
        return io.BytesIO(base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars=b"-_")), name
    except ValueError as error:
        raise ValueError(f"{name} is not valid base64.") from error


def _first_of(mapping: Mapping[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)
