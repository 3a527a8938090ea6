"""Finds the bytes of an image, a video or a sound. Every URL and path in a message is opened here."""

import base64
import io
import os
import re
import socket
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import IO, Any
from urllib.request import getproxies, proxy_bypass

from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from .limits import MediaLimits

_MAX_REDIRECTS = 10
_LONGEST_WAIT = 10**6  # seconds. Locks and sockets take no infinite time-out.
_EMBEDDING = ip_network("64:ff9b::/96"), ip_network("::/96")


def download(url: str, limits: MediaLimits) -> bytes:
    timeout = min(limits.download_timeout, _LONGEST_WAIT)
    # A socket's timeout restarts with each byte, so only a wait from outside bounds the whole exchange.
    result: Future[bytes] = Future()

    def work() -> None:
        try:
            result.set_result(_get(url, limits))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(timeout)
    except (TimeoutError, httpx.TimeoutException):
        raise TimeoutError(f"{url:.200} took more than {timeout} s to download (`download_timeout`).") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{url:.200} could not be downloaded: {error}") from error


def _get(url: str, limits: MediaLimits) -> bytes:
    max_bytes, deadline = limits.max_download_bytes, time.monotonic() + limits.download_timeout
    location = httpx.URL(url)
    for _ in range(_MAX_REDIRECTS + 1):
        with _requested(location, limits) as response:
            if response.has_redirect_location:
                location = location.join(response.headers["Location"])
                continue
            if not response.is_success:
                raise OSError(f"{url:.200} could not be downloaded: HTTP status {response.status_code}.")
            body = bytearray()
            announced = int(response.headers.get("Content-Length", 0))
            for chunk in response.iter_raw():
                body += chunk
                if max(len(body), announced) > max_bytes:
                    raise ValueError(f"{url:.200} is larger than {max_bytes:,} bytes (`max_download_bytes`).")
                if time.monotonic() > deadline:
                    raise TimeoutError
            return bytes(body)
    raise OSError(f"{url:.200} could not be downloaded: more than {_MAX_REDIRECTS} redirects.")


@contextmanager
def _requested(url: Any, limits: MediaLimits) -> Iterator[Any]:
    """Yields the response from the very address that was checked.

    A name that is looked up again, or by a proxy, may lead elsewhere.
    """
    host, proxies = url.raw_host.decode(), getproxies()
    proxy = None if proxy_bypass(url.netloc.decode()) else proxies.get(url.scheme, proxies.get("all"))
    *others, last = [host] if limits.allow_private_urls else _public_addresses(url, host, proxy is not None)
    # Given a transport, the client does not choose a proxy again, by the address.
    transport = httpx.HTTPTransport(proxy=proxy if proxy is None or "://" in proxy else f"http://{proxy}")
    with httpx.Client(transport=transport, timeout=min(limits.download_timeout, _LONGEST_WAIT)) as client:
        # No compression, and redirects by hand: either would let the client read a body of any size.
        headers, extensions = {"Accept-Encoding": "identity"}, {"sni_hostname": host}
        request = client.build_request("GET", url, headers=headers, extensions=extensions)

        def send(address: str) -> Any:
            request.url = url.copy_with(host=address)
            return client.send(request, stream=True)

        for address in others:
            with suppress(httpx.ConnectError, httpx.ProxyError):
                response = send(address)
                break
        else:
            response = send(last)
        yield response


def _public_addresses(url: Any, host: str, proxied: bool) -> list[str]:
    """Gives a host's addresses, if all are public. IPv4 comes first, since a proxy does not say that it lacks IPv6."""
    try:
        found = socket.getaddrinfo(host, url.port or url.scheme, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        advice = ". Where only a proxy knows the name, its address cannot be checked: send the file as data" * proxied
        raise OSError(f"{url!s:.200} could not be downloaded: {error}{advice}") from error
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(map(_is_public, addresses)):
        raise ValueError(
            f"{url!s:.200} leads to a loopback, private or link-local address. To allow those, set "
            "`allow_private_urls=True` on the processor."
        )
    return sorted(addresses, key=lambda address: ":" in address)


def _is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # it may stand for an IPv4 address
        embedded = address in _EMBEDDING[0] or address in _EMBEDDING[1]
        address = (
            address.ipv4_mapped or address.sixtofour or (IPv4Address(address.packed[-4:]) if embedded else address)
        )
    return address.is_global and not (address.is_multicast or getattr(address, "is_site_local", False))


FileSource = str | bytes | bytearray | memoryview | os.PathLike

_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{32,}+={0,2}\s*")


class _FromClient(str):
    """A string from one of OpenAI's parts. A server's clients write those, so it may not name a local file."""


def source_in(part: Mapping[str, Any], kind: str) -> Any:
    """Gives what a message's content part holds, in transformers' spellings or OpenAI's, or else None."""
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
    """Gives an open file, and a name for it in error messages. `kind` is "image", "video" or "audio"."""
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
