import pytest

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import serving


@pytest.fixture(scope="session")
def server():
    with serving(MODEL_FOLDER, "--max-body", "200KB", "--max-queue", 20, "--max-media", 12) as running:
        yield running


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
