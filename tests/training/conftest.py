import pytest

from kimi_hf import KimiK3Processor
from kimi_hf.demo.pictures import MODEL_FOLDER


@pytest.fixture(scope="session")
def processor():
    return KimiK3Processor.from_pretrained(MODEL_FOLDER)


@pytest.fixture(scope="package", autouse=True)
def offline():
    """TRL reports each trainer that is made to the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
            patch.setattr(f"huggingface_hub.constants.{name}", True)
        yield
