"""The benchmarks of the deep model and of a checkpoint on disk, at toy size on a CPU."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from benchmarks import deep, deep_model, k25_slice, long_context, offload, overheads, rank, rank_formats, rank_model
from benchmarks.measuring import FLOAT32_TOLERANCE, Ceilings
from kimi_hf import KimiK3Config
from kimi_hf.layers.sparse_mla import Indexer
from tests.ascend.stand_in_graphs import graphs_on_cpu
from tests.support import release_folder, tiny_config, tiny_model

SIZES = deep.Sizes(prompt=70, long_prompt=80, timed=6, settling=4, texts=2, text_length=50)
LAYERS = {"num_hidden_layers": 7, "kda": {"kda_layers": [1, 2, 3, 5, 6], "full_attn_layers": [4, 7]}}


def test_the_deep_model_has_the_releases_config():
    release = KimiK3Config.from_pretrained(release_folder()).text_config
    with torch.device("meta"):
        ours, theirs = (deep_model.KimiK3ForCausalLM(config) for config in (deep_model.deep_config(), release))
    assert str(ours) == str(theirs).replace(f", padding_idx={release.pad_token_id}", "")
    settings = json.loads((release_folder() / "config.json").read_text())["text_config"]
    assert ours.config.linear_attn_config == settings["linear_attn_config"]
    assert ours.config.attn_res_block_size == settings["attn_res_block_size"]


@pytest.mark.usefixtures("benchmarks_on_cpu")
@pytest.mark.parametrize(("measure", "checked"), [(deep.measure, 7), (deep.measure_training, 1)])
@torch.no_grad()
def test_the_deep_models_results_are_checked_and_right(measure, checked):
    torch.manual_seed(0)
    config = tiny_config(**LAYERS, initializer_range=0.1, eos_token_id=None).text_config
    rows = [row for row in measure(Ceilings(), config, SIZES) if row.error is not None]
    assert len(rows) == checked
    assert all(row.correct and FLOAT32_TOLERANCE < row.torch_error < 0.2 for row in rows), rows


@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_the_checkpoint_on_disk_is_half_offloaded():
    def build():
        model = tiny_model(vision=False, num_experts=48).language_model.bfloat16()
        for name, tensor in model.state_dict().items():
            if name.endswith("correction_bias"):  # for even routing
                tensor.zero_()
        model.generation_config.eos_token_id = None
        return model

    torch.manual_seed(0)
    rows = list(offload.measure(Ceilings(), build, 70))
    assert len(rows) == 2
    assert all(row.correct and 0.1 < row.details["share of cold choices"] < 0.7 for row in rows), str(rows)


@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_the_overheads_are_those_of_a_draft_that_is_wrong():
    torch.manual_seed(0)
    config = tiny_config(**LAYERS, eos_token_id=None).text_config
    sizes = {"vocab_size": config.vocab_size, "hidden_size": config.hidden_size, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
    _, drafted = overheads.measure(Ceilings(), config, sizes, timed=4)
    assert drafted.details["tokens a step"] == 1


@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_the_long_contexts_run_on_indexers():
    config = tiny_config(eos_token_id=None).text_config
    indexers = {"index_topk": 8, "index_head_dim": 16, "index_num_heads": 2}
    with patch.object(Indexer, "forward", autospec=True, side_effect=Indexer.forward) as indexer:
        rows = list(long_context.measure(Ceilings(), config, config, indexers, long_context.Lengths(8, 40, 90, 2)))
    assert indexer.called
    assert [row.limit is not None for row in rows] == [True, True, False, False, True]


def test_the_ranks_files_have_the_releases_tensors():
    release = KimiK3Config.from_pretrained(release_folder())
    ours, theirs = (rank_model.outline(config).state_dict() for config in (rank_model.release_config(), release))
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in theirs.items()}


@pytest.mark.usefixtures("benchmarks_on_cpu")
@pytest.mark.parametrize("reads", [True, False])
@torch.no_grad()
def test_the_ranks_results_are_checked_and_right(reads):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "kda": {"num_heads": 4}}
    config = tiny_config(**heads, moe_intermediate_size=64, vocab_size=1024, eos_token_id=None)
    config.image_token_id = rank_model.processor_for(config).image_token_id
    sizes = rank.Sizes(2, 2, 60, context=70, settling=4, timed=8, prompts=((6, 1), (70, 1)))
    sizes = replace(sizes, batches=((2, 1),), few_prompts=1, streams=2, picture=28)
    with graphs_on_cpu():
        rows = rank.measure(Ceilings(), config, sizes, reads=reads, expert_offload="cpu", expert_cache="80KB")
        rows = {row.name: row for row in rows}
    checked = [row for row in rows.values() if row.error is not None]
    assert len(checked) == 6
    assert all(row.correct and FLOAT32_TOLERANCE < row.torch_error < 0.2 for row in checked), checked
    assert rows["Collectives in a layer"].value == 4
    assert (
        0
        < rows["A step"].details["share of cold choices"]
        < rows["A step, even routing"].details["share of cold choices"]
    )


@pytest.mark.slow
@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_each_format_is_checked_and_answers_through_each_interface():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = tiny_config(**heads, kda={"num_heads": 4}, moe_intermediate_size=64, vocab_size=1024, eos_token_id=None)
    k25 = k25_slice.SIZES | heads | {"num_hidden_layers": 2, "vocab_size": 1024, "n_routed_experts": 8}
    k25 |= {"hidden_size": 64, "moe_intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32}
    sizes, indexers = rank.Sizes(2, 2, 60, 20, 2, 2), {"index_topk": 8, "index_head_dim": 16, "index_num_heads": 2}
    with graphs_on_cpu():
        rows = list(rank_formats.measure(Ceilings(), config, sizes, indexers, k25, [(3, 10)]))
    assert [row.error is not None for row in rows] == [True, False, False, False] * 4
    assert all(row.correct for row in rows)
    assert all(row.details["the wait"] > 0 for row in rows if row.error is None)
