"""What a stranger's message may name, in every family. Every connection goes to a server of the test's own."""

import os
import socket
import ssl

import pytest
from transformers import AutoProcessor, pipeline

from tests.processing.conftest import server  # noqa: F401 - a fixture
from tests.processing.relatives.folders import part, user
from tests.processing.samples import TRANSPARENT

PUBLIC = "93.184.216.34"
PRIVATE = ["127.0.0.1", "10.1.2.3", "192.168.0.9", "169.254.1.1", "100.64.0.1", "0.0.0.0", "::1", "fe80::1", "fd00::1"]
PRIVATE += ["::ffff:10.1.2.3", "64:ff9b::a01:203", "2002:a01:203::"]


@pytest.fixture
def network(server, monkeypatch):  # noqa: F811
    """`names` is what the resolver knows. `dialled` has the addresses asked for, each of which reaches `server`."""
    server.names, server.dialled = {"public.example": [PUBLIC]}, []

    def resolve(host, port, *_, **__):
        if server.names.get(host) == []:
            raise socket.gaierror("Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (x, port)) for x in server.names.get(host, [host])]

    def connect(address, *_, **__):
        server.dialled.append(address[0])
        (connection := socket.socket()).connect(server.server_address)
        return connection

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_connection", connect)
    return server


def from_client(url, kind="image"):
    return user({"type": f"{kind}_url", f"{kind}_url": {"url": str(url)}})


def test_a_clients_part_names_no_local_file(folder, processor):
    for kind in getattr(processor, "media_kinds", ["image"]):
        for path in (TRANSPARENT, TRANSPARENT.as_uri(), "missing.png"):
            with pytest.raises(ValueError, match="no local path"):
                processor(messages=from_client(path, kind))
    allowed = AutoProcessor.from_pretrained(folder, allow_paths_in_urls=True)(messages=from_client(TRANSPARENT))
    assert allowed["pixel_values"].equal(processor(messages=user(part("image", str(TRANSPARENT))))["pixel_values"])


def test_a_private_address_is_never_dialled(processor, network):
    for address in PRIVATE:
        network.names["inside.example"] = [PUBLIC, address]
        for host in ("inside.example", f"[{address}]" if ":" in address else address):
            with pytest.raises(ValueError, match="allow_private_urls"):
                processor(messages=from_client(f"http://{host}/image"))
    assert network.dialled == []


def test_a_public_url_is_fetched_from_the_address_that_was_checked_and_cannot_lead_inside(processor, network):
    assert "pixel_values" in processor(messages=from_client("http://public.example/moved"))
    assert (network.requests, network.dialled) == (["/moved", "/image"], [PUBLIC] * 2)
    with pytest.raises(ValueError, match="allow_private_urls"):
        processor(messages=from_client("http://public.example/inside"))
    assert (network.requests[2:], network.dialled[2:]) == (["/inside"], [PUBLIC])


@pytest.fixture
def proxied(network, monkeypatch):
    """The test's server is the proxy too."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("all_proxy", "http://proxy.example:3128")
    network.files[f"http://{PUBLIC}/image"] = network.files["/image"]
    return network


def test_a_proxy_is_given_the_address_that_was_checked(processor, proxied, monkeypatch):
    assert "pixel_values" in processor(messages=from_client("http://public.example/image"))
    assert (proxied.requests, proxied.dialled) == ([f"http://{PUBLIC}/image"], ["proxy.example"])

    def shake_hands(_, __, server_hostname, **___):
        raise ssl.SSLError(f"A certificate for {server_hostname}")

    monkeypatch.setattr(ssl.SSLContext, "wrap_socket", shake_hands)
    with pytest.raises(OSError, match=r"A certificate for public\.example"):
        processor(messages=from_client("https://public.example/image"))
    assert proxied.requests[1:] == [f"{PUBLIC}:443"]

    monkeypatch.setenv("no_proxy", "public.example")
    assert "pixel_values" in processor(messages=from_client("http://public.example/image"))
    assert proxied.dialled[2:] == [PUBLIC]


def test_a_name_that_only_the_proxy_knows_is_not_asked_for(processor, proxied):
    proxied.names["wiki.inside.example"] = []
    with pytest.raises(OSError, match="cannot be checked"):
        processor(messages=from_client("http://wiki.inside.example/image"))
    assert proxied.dialled == []


def test_a_switch_is_obeyed_or_refused(folder, model, network):
    messages, processor = from_client("http://public.example/image"), AutoProcessor.from_pretrained(folder)
    processor.allow_urls = False
    with pytest.raises(ValueError, match="switched off"):
        processor(messages=messages)
    with pytest.raises(ValueError, match="switched off"):
        pipeline("image-text-to-text", str(folder), device="cpu", allow_urls=False)(messages, max_new_tokens=1)
    pipe = pipeline("image-text-to-text", str(folder), device="cpu")
    for attempt in (
        lambda: pipe(messages, allow_urls=False),
        lambda: pipe.processor(messages=messages, allow_urls=False),
        lambda: pipeline("image-text-to-text", str(folder), device="cpu", allow_url=False),
        lambda: AutoProcessor.from_pretrained(folder, allow_url=False),
        lambda: setattr(processor, "allow_url", False),
        lambda: setattr(processor.image_processor, "allow_local_files", False),
    ):
        with pytest.raises(ValueError, match=r"cannot set|Did you mean"):
            attempt()
    assert network.dialled == []


def test_an_image_beside_raw_text_follows_the_same_rules(folder, model, network):
    processor = AutoProcessor.from_pretrained(folder)
    pipe, text = pipeline("image-text-to-text", model, processor=processor, device="cpu"), f"{processor.image_token}?"
    assert pipe(str(TRANSPARENT), text=text, max_new_tokens=1)
    with pytest.raises(ValueError, match="allow_private_urls"):
        pipe(f"{network.url}/image", text=text, max_new_tokens=1)
    processor.allow_urls = processor.allow_paths = False
    for source in (str(TRANSPARENT), "http://public.example/image"):
        with pytest.raises(ValueError, match="switched off"):
            pipe(source, text=text, max_new_tokens=1)
    assert network.dialled == []
