"""Downloads a file from a public address, within limits on its size and on the time that it takes."""

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.request import getproxies, proxy_bypass

from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from .media_limits import MediaLimits

_MAX_REDIRECTS = 10
_EMBEDDING = ip_network("64:ff9b::/96"), ip_network("::/96")


def download(url: str, limits: MediaLimits) -> bytes:
    timeout = limits.download_timeout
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
    # No compression, and redirects by hand: either would let the client read a body of any size.
    with httpx.Client(timeout=limits.download_timeout, headers={"Accept-Encoding": "identity"}) as client:
        location = httpx.URL(url)
        for _ in range(_MAX_REDIRECTS + 1):
            with closing(_send(client, location, limits.allow_private_urls)) as response:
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


def _send(client: Any, url: Any, anywhere: bool) -> Any:
    """Connects to the very address that was checked, since a name may resolve otherwise the second time."""
    host, request = url.raw_host.decode(), client.build_request("GET", url)
    proxied = bool({url.scheme, "all"} & getproxies().keys()) and not proxy_bypass(host)
    if anywhere or not (addresses := _public_addresses(url, host, proxied)) or proxied:
        return client.send(request, stream=True)
    request.extensions["sni_hostname"], request.headers["Connection"] = host, "close"
    for address in addresses[:-1]:
        request.url = url.copy_with(host=address)
        with suppress(httpx.ConnectError):
            return client.send(request, stream=True)
    request.url = url.copy_with(host=addresses[-1])
    return client.send(request, stream=True)


def _public_addresses(url: Any, host: str, proxied: bool) -> list[str]:
    """Empty only where a proxy is the one to know the name."""
    try:
        found = socket.getaddrinfo(host, url.port or url.scheme, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if proxied and "." in host.rstrip("."):
            return []
        raise OSError(f"{url!s:.200} could not be downloaded: {error}") from error
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(map(_is_public, addresses)):
        raise ValueError(
            f"{url!s:.200} leads to a loopback, private or link-local address. To allow those, set "
            "`allow_private_urls=True` on the processor."
        )
    return addresses


def _is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # it may stand for an IPv4 address
        embedded = address in _EMBEDDING[0] or address in _EMBEDDING[1]
        address = (
            address.ipv4_mapped or address.sixtofour or (IPv4Address(address.packed[-4:]) if embedded else address)
        )
    return address.is_global and not (address.is_multicast or getattr(address, "is_site_local", False))
