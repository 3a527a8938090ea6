"""The benchmark of block checks, at toy size and with a stand-in for the device's clock."""

import types

import torch

from benchmarks import measuring, speculative, whole_slice
from tests.support import tiny_model


def test_it_times_steps_whose_results_are_right(monkeypatch):
    event = types.SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 1.0)
    backend = types.SimpleNamespace(Event=lambda **_: event, synchronize=lambda: None)
    monkeypatch.setattr(speculative, "device", lambda: torch.device("cpu"))
    for module in (measuring, whole_slice):
        monkeypatch.setattr(module, "backend", lambda: backend)
    model = tiny_model(vision=False).language_model
    monkeypatch.setattr(model, "get_compiled_call", lambda _: model)  # `test_blocks_compile_to_one_graph` compiles

    row = speculative.check_blocks(model, measuring.Ceilings(1e9, 1e12), 16, captured=True, rounds=1)
    assert row.error < measuring.FLOAT32_TOLERANCE
    assert row.limit == 2.2 * row.floor
    assert model.config.num_experts_per_token < row.details["experts used"] <= model.config.num_experts
