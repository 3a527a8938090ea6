"""Who may call the server: API keys, web origins, and the names under which it may be reached."""

import ipaddress
import logging
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from starlette.exceptions import HTTPException

logger = logging.getLogger("kimi_hf.serving")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Caller(NamedTuple):
    name: str | None = None  # for the log
    key: str = ""


@dataclass(frozen=True)
class Access:
    key: str | None = None
    key_file: Path | None = None  # which is read for each request, so that a change holds at once
    origins: Collection[str] = ()  # of the web pages that may call; "*" is any

    @property
    def needs_key(self) -> bool:
        return self.key is not None or self.key_file is not None

    def callers(self) -> list[Caller]:
        """Gives all callers, or raises OSError or ValueError if the key file cannot be read. No error holds a key."""
        callers = [] if self.key is None else [Caller(None, self.key)]
        lines = [] if self.key_file is None else self.key_file.read_text("utf-8-sig").splitlines()
        for number, line in enumerate(lines, 1):
            match line.split():
                case []:
                    pass
                case [first, *_] if first.startswith("#"):
                    pass
                case [name, key] if name.isprintable() and key.isascii() and key.isprintable() and key[0] != "#":
                    callers.append(Caller(name, key))
                case _:
                    raise ValueError(f"Line {number} of {self.key_file} must be a name, a space and a key in ASCII")
        return callers

    def check_source(self, headers: Mapping[str, str]) -> None:
        """Refuses web pages that are not allowed, and, if no key is needed, any `Host` but a loopback address.

        Browsers say where a request comes from. A name that was rebound to loopback shows in `Host`.
        """
        is_allowed = "origin" in headers and (headers["origin"] in self.origins or "*" in self.origins)
        if not is_allowed and ("origin" in headers or headers.get("sec-fetch-site", "none") != "none"):
            raise HTTPException(403, "This server does not answer web pages, but for those of --allow-origin")
        host = headers.get("host", "")
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not self.needs_key and not is_loopback(host):
            raise HTTPException(403, "Without an API key, this server answers only to a loopback address")

    def identify(self, headers: Mapping[str, str]) -> Caller:
        """Finds the caller by its key. OpenAI's clients send that as a bearer token, and Anthropic's in `x-api-key`."""
        self.check_source(headers)
        if not self.needs_key:
            return Caller()
        try:
            callers = self.callers()
        except (OSError, ValueError) as problem:  # the keys that it had may be the ones that were to be withdrawn
            logger.error("The API keys cannot be read: %s", problem)
            raise HTTPException(503, "The server cannot read its API keys", {"Retry-After": "10"}) from None
        for caller in callers:
            for header, expected in (("authorization", f"Bearer {caller.key}"), ("x-api-key", caller.key)):
                if secrets.compare_digest(headers.get(header, "").encode(), expected.encode()):
                    return caller
        raise HTTPException(401, "The API key is missing or wrong")
