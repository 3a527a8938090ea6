import http.server
import os
import threading
from pathlib import Path

import pytest

from kimi_hf.models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from kimi_hf.models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import TRANSPARENT, write_vocabulary


@pytest.fixture(scope="session")
def vocab_file(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "tiktoken.model")


@pytest.fixture
def tokenizer(vocab_file):
    return KimiK3Tokenizer(vocab_file=vocab_file)


@pytest.fixture
def processor(vocab_file):
    return KimiK3Processor(image_processor=KimiK3ImageProcessor(), tokenizer=KimiK3Tokenizer(vocab_file=vocab_file))


@pytest.fixture(scope="session")
def release_folder():
    if not os.environ.get("KIMI_K3_RELEASE"):
        pytest.skip("needs the release's vocabulary and settings: set KIMI_K3_RELEASE to their folder")
    return Path(os.environ["KIMI_K3_RELEASE"]).resolve()


@pytest.fixture(scope="session")
def release_processor(release_folder):
    return KimiK3Processor.from_pretrained(release_folder)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        redirects = {"/moved": "/image", "/loop": "/loop", "/inside": f"{self.server.url}/image"}
        self.send_response(302 if self.path in redirects else 404 if self.path == "/missing" else 200)
        if self.path in redirects:
            self.send_header("Location", redirects[self.path])
        self.end_headers()
        try:
            self.wfile.write(self.server.files.get(self.path, b""))
            while self.path in ("/endless", "/slow") and not self.server.stopping.wait(0.01):
                self.wfile.write(b"x" * (1 if self.path == "/slow" else 65536))
        except ConnectionError:
            pass

    def do_CONNECT(self):
        self.server.requests.append(self.path)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.stopping = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        server.files = {"/image": TRANSPARENT.read_bytes(), "/page": b"<html></html>"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.stopping.set()
        server.shutdown()
