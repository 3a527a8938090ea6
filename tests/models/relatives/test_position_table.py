"""K2.5's table of positions, resized on the host as it is for an NPU."""

import copy

import pytest
import torch
from transformers import Kimi_K25VisionConfig

from kimi_hf.models.kimi_k25 import vision_kimi_k25
from kimi_hf.models.kimi_k25 import vision_kimi_k25 as position_table
from tests.support import OUTPUT_TOLERANCE, error

GRIDS = torch.tensor([[1, 4, 6], [3, 2, 4], [1, 4, 6]])


@pytest.fixture
def embedding(monkeypatch):
    monkeypatch.setattr(vision_kimi_k25, "resizes_on_host", lambda table: True)
    module = vision_kimi_k25.PositionEmbeddings(Kimi_K25VisionConfig(hidden_size=8, pos_emb_height=5, pos_emb_width=5))
    torch.nn.init.normal_(module.position_embeddings)
    return module


@pytest.fixture
def resizes(monkeypatch):
    """The type and size of each."""
    calls, interpolate = [], position_table.F.interpolate

    def watched(table, size, **options):
        calls.append((table.dtype, size))
        return interpolate(table, size, **options)

    monkeypatch.setattr(position_table.F, "interpolate", watched)
    return calls


@torch.no_grad()
def test_each_size_is_made_once_in_float32(embedding, resizes):
    x = torch.zeros(72, 8, dtype=torch.bfloat16)
    assert torch.equal(embedding.bfloat16()(x, GRIDS), embedding(x, GRIDS))
    assert resizes == [(torch.float32, (4, 6)), (torch.float32, (2, 4))]


@torch.no_grad()
def test_a_changed_table_is_resized_again(embedding):
    x = torch.zeros(72, 8)
    embedding(x, GRIDS)
    for module in (embedding, copy.deepcopy(embedding)):
        module.position_embeddings.data.mul_(2)
        native = vision_kimi_k25.Kimi_K25VisionPositionEmbeddings.forward(module, x, GRIDS)
        assert error(module(x, GRIDS), native) < OUTPUT_TOLERANCE
