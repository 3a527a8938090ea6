import pytest
import torch

from kimi_hf.experts import link
from tests.experts.late_streams import Device


@pytest.fixture
def simulated(monkeypatch):
    device = Device()
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(link, "can_pin", lambda _: True)
    with device:
        yield device
