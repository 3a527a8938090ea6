"""Downloads a file within limits on its size and on the time that it takes."""

import threading
import time
from concurrent.futures import Future

from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

_MAX_REDIRECTS = 10


def download(url: str, max_bytes: int, timeout: float) -> bytes:
    # A socket's timeout restarts with each byte, so only a wait from outside bounds the whole exchange.
    result: Future[bytes] = Future()

    def work() -> None:
        try:
            result.set_result(_get(url, max_bytes, timeout))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(timeout)
    except (TimeoutError, httpx.TimeoutException):
        raise TimeoutError(f"{url:.200} took more than {timeout} s to download (`download_timeout`).") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{url:.200} could not be downloaded: {error}") from error


def _get(url: str, max_bytes: int, timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    # No compression, and redirects by hand: either would let the client read a body of any size.
    with httpx.Client(timeout=timeout, headers={"Accept-Encoding": "identity"}) as client:
        location = url
        for _ in range(_MAX_REDIRECTS + 1):
            with client.stream("GET", location) as response:
                if response.next_request is not None:
                    location = str(response.next_request.url)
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
