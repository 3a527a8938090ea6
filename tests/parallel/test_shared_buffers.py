"""Saving a model whose projections lie in one buffer, as they do on a device that captures steps."""

from unittest.mock import patch

import pytest
import torch

from kimi_hf.checkpoint import save
from kimi_hf.upstream.torch_internals import storage_address
from tests.ascend.stand_in_graphs import graphs_on_cpu
from tests.parallel.scenarios import load
from tests.support import read_tensors, tiny_model


@pytest.mark.parametrize("tied", [False, True])
def test_they_are_saved_apart_without_a_second_copy_on_their_device(tmp_path, tied):
    tiny_model(vision=False, tie_word_embeddings=tied).save_pretrained(tmp_path / "first")
    with graphs_on_cpu():
        model = load(tmp_path / "first")
    assert len({storage_address(x.weight) for x in model.get_decoder().layers[0].self_attn.input_layers}) == 1

    with patch.object(save, "write_weights", wraps=save.write_weights) as write:
        model.save_pretrained(tmp_path / "second")
    written = read_tensors(tmp_path / "second")
    torch.testing.assert_close(written, read_tensors(tmp_path / "first"), rtol=0, atol=0)
    assert any("lm_head" in key for key in written) != tied
    assert {x.data_ptr() for x in write.call_args.args[1].values()} == {
        x.data_ptr() for x in model.state_dict().values()
    }
