"""The K2.5 benchmark's code, at a toy size and with a clock that only counts."""

from itertools import count
from types import SimpleNamespace

import torch

from benchmarks import k25_slice, whole_slice
from benchmarks.measuring import Ceilings
from tests.models.relatives.tiny import k25_settings


def test_the_slice_and_its_stock_twin_are_one_model(monkeypatch):
    ticks = count()
    memory = {"reset_peak_memory_stats": lambda: None, "memory_allocated": lambda: 0, "max_memory_allocated": lambda: 0}
    monkeypatch.setattr(k25_slice, "device", lambda: torch.device("cpu"))
    monkeypatch.setattr(k25_slice, "backend", lambda: SimpleNamespace(**memory))
    monkeypatch.setattr(k25_slice, "median_gap", lambda marks: marks[1] - marks[0])
    monkeypatch.setattr(k25_slice, "_NEW_TOKENS", 10)
    monkeypatch.setattr(whole_slice, "mark", lambda: next(ticks))
    left_out = ("rope_", "max_position", "model_type", "pad_token")
    tiny = {key: value for key, value in k25_settings()["text_config"].items() if not key.startswith(left_out)}
    torch.manual_seed(0)
    with torch.no_grad():
        speed, peak = k25_slice.measure(Ceilings(1e12, 1e15), k25_slice.SIZES | tiny | {"initializer_range": 0.1}, 16)
    assert speed.correct
    assert speed.details["error against the peer"] < 4 * speed.torch_error
    assert (speed.limit, peak.limit) == (speed.peer_value / 2, 0.4 * peak.peer_value)
    assert peak.value < peak.peer_value  # with no allocator to ask, these are the weights alone
