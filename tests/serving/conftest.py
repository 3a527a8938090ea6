from unittest.mock import patch

import pytest

from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.serving.replies import ARGUMENTS, CALLS, CALLS_END
from tests.processing.relatives.folders import K25_TOKENS, write_whole
from tests.serving.servers import serving


@pytest.fixture(scope="session")
def server():
    with serving(MODEL_FOLDER, "--max-body", "200KB", "--max-queue", 20, "--max-media", 12) as running:
        yield running


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A whole model of each family. K2.5 has the tokens for calls."""
    with patch.dict(K25_TOKENS, {13: CALLS, 14: CALLS_END, 15: ARGUMENTS}):
        return {"k3": MODEL_FOLDER} | {
            x: write_whole(x, tmp_path_factory.mktemp(x), max_position_embeddings=32768) for x in ("k25", "dots")
        }


@pytest.fixture(scope="session")
def requests_of(folders):
    return {family: open_requests(str(folder), "toy", 2000, 64) for family, folder in folders.items()}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
