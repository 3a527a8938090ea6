from contextlib import ExitStack
from unittest.mock import patch

import pytest
from transformers import AutoModelForImageTextToText

from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.processing.text_replies import ARGUMENTS, CALLS, CALLS_END
from tests.processing.relatives.folders import K25_TOKENS, write_whole
from tests.serving.scripted import scripted
from tests.serving.servers import serving, serving_here, starting_with


@pytest.fixture(scope="session")
def server():
    options = "--max-body", "200KB", "--max-queue", 40, "--max-media", 12, "--prefix-cache", "2MB"
    # On a CPU, torch keeps oneDNN's kernels for the last 1,024 shapes in bfloat16. Timing decides which batches form,
    # so that cache would grow by tens of megabytes at any time, and hide a leak.
    uncached = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
    with serving(MODEL_FOLDER, *options, environment=starting_with("measured") | uncached) as running:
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


@pytest.fixture(scope="session")
def models(folders):
    return {family: AutoModelForImageTextToText.from_pretrained(x, dtype="float32") for family, x in folders.items()}


@pytest.fixture(scope="module")
def here(models, requests_of):
    with ExitStack() as stack:
        yield {family: stack.enter_context(serving_here(models[family], requests_of[family])) for family in models}


@pytest.fixture(params=["k3", "k25", "dots"])
def family(request):
    return request.param


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def stage(requests_of):
    """A server of K3's whose replies the test writes."""
    with scripted(requests_of["k3"]) as running:
        yield running
