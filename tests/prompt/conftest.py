import os
from pathlib import Path

import pytest

from kimi_hf.models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from kimi_hf.models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.prompt.samples import write_vocabulary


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
