import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.processing.relatives.folders import write_whole


@pytest.fixture(scope="module", params=["k3", "k25", "dots"])
def folder(request, tmp_path_factory):
    """A whole model of each family."""
    return MODEL_FOLDER if request.param == "k3" else write_whole(request.param, tmp_path_factory.mktemp("模 型"))


@pytest.fixture(scope="module")
def processor(folder):
    return AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
