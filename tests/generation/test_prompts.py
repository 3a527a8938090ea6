"""A long prompt is read in pieces without being asked, and no prompt is read twice."""

import copy
import random
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, DynamicCache, StaticCache

from kimi_hf import PrefixCache, toy
from kimi_hf.cli.main import main
from kimi_hf.parallel.memory import Workload, prefill_chunk_size
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model
from tests.tensor_memory import NewTensors

STEPS = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def passes(model, **inputs):
    """The output, and the tokens of each pass over the prompt."""
    read = []
    with model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1])):
        return model.generate(**inputs, **STEPS), read[:-2]


def assert_same(actual, expected):
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("given", ["ids", "embeddings", "padded", "static"])
def test_a_long_prompt_is_read_in_pieces(given, monkeypatch):
    model, ids = tiny_model(top_k=9), random_ids(2, 50)
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if given == "embeddings" else {"input_ids": ids}
    inputs |= {"attention_mask": (torch.arange(50) >= torch.tensor([[0], [20]])).long()} if given == "padded" else {}
    inputs |= {"cache_implementation": "static"} if given == "static" else {}
    whole, read = passes(model, **inputs)
    assert read == [50]
    monkeypatch.setattr("kimi_hf.parallel.memory.PREFILL_CHUNK", 32)
    pieces, read = passes(model, **inputs, _on_prefill=(progress := mock.Mock()))
    assert (read, [call.args for call in progress.mock_calls]) == (
        [12, 13, 12, 13],
        [(n, 50) for n in (0, 12, 25, 37, 50)],
    )
    assert_same(pieces, whole)
    assert model.generate(**inputs, **STEPS, output_hidden_states=True).hidden_states[0][0].shape[1] == 50


@pytest.mark.parametrize("top_k", [None, 16])
def test_memory_beyond_the_cache_is_bounded_and_the_cache_is_made_once(top_k, monkeypatch):
    monkeypatch.setattr("kimi_hf.parallel.memory.PREFILL_CHUNK", 128)
    monkeypatch.setattr("kimi_hf.layers.mla.KEYS_AT_ONCE", 256)
    monkeypatch.setattr("kimi_hf.layers.sparse_mla.INDEX_SCORES_AT_ONCE", 128 * 256)
    model, beyond = tiny_model(top_k=top_k), []
    for length in (256, 1024):
        cache, places = DynamicCache(config=model.config), set()
        note = model.get_decoder().norm.register_forward_hook(
            lambda *_, c=cache, p=places: p.add(c.layers[1].keys.data_ptr())
        )
        with NewTensors() as made, note:
            model.generate(random_ids(1, length), cache=cache, max_new_tokens=4)
        beyond.append(
            made.peak
            - sum(x.untyped_storage().nbytes() for i in (1, 3) for x in (cache.layers[i].keys, cache.layers[i].values))
        )
        assert len(places) == 1
    assert beyond[1] < 1.1 * beyond[0]


def test_cold_experts_make_the_pieces_as_large_as_memory_allows(tmp_path, monkeypatch):
    monkeypatch.setattr("kimi_hf.parallel.memory.PREFILL_CHUNK", 10)
    tiny_model().save_pretrained(tmp_path)
    decoder = AutoModelForCausalLM.from_pretrained(tmp_path, expert_offload="cpu", expert_cache=0).get_decoder()
    budget = decoder._offloaded[0].hot.budget
    assert prefill_chunk_size(decoder, 1, 1000, 1000) == 10  # a CPU does not say what it has
    for budget.headroom in (3 * 10**6, 5 * 10**6):
        piece, cache = prefill_chunk_size(decoder, 1, 1000, 1000), sum(map(Workload(decoder, 1000, 1).kept, range(4)))
        needs = [cache + Workload(decoder, 1000, 1, chunk=size).activations for size in (piece, piece + 40)]
        assert needs[0] < budget.headroom < 1.04 * needs[1]
    assert piece > 10


def test_the_command_shows_a_long_prompts_progress(monkeypatch, capsys):
    monkeypatch.setattr("kimi_hf.cli.reply_printing.PREFILL_CHUNK", 200)
    for prompt, shown in (("Hi", False), ("Hi! " * 100, True)):
        assert main(["generate", str(toy.MODEL_FOLDER), prompt, "--max-new-tokens", "1", "--thinking", "off"]) == 0
        assert ("Reading the prompt: 100%" in capsys.readouterr().err) == shown


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(toy.MODEL_FOLDER, dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(toy.MODEL_FOLDER)


def turn(model, processor, cache, messages, seed, **options):
    """Asks about a new picture. Returns the tokens of the prompt, and how many of those the cache had."""
    picture = {"type": "image", "image": toy.draw_picture(random.Random(seed)).image}
    messages.append({"role": "user", "content": [picture, {"type": "text", "text": f"What is in picture {seed}?"}]})
    inputs, encoded = processor(messages=messages, **options), []
    with model.vision_tower.register_forward_pre_hook(lambda _, args: encoded.extend(args[1])):
        cached, read = passes(model, **inputs, cache=cache)
    assert_same(cached, model.generate(**inputs, **STEPS))
    assert read == [inputs["input_ids"].shape[1] - cache.cached_tokens]
    assert len(encoded) == (inputs["input_ids"][0, cache.cached_tokens :] == model.config.image_token_id).sum() // 4
    messages.append({"role": "assistant", "reasoning_content": "I see.", "content": f"Shape {seed}."})
    return inputs["input_ids"].shape[1], cache.cached_tokens


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache, PrefixCache])
def test_an_agents_turn_goes_on_from_the_last_message_that_it_kept(kind, model, processor):
    cache, messages = kind(config=model.config, **{"max_cache_len": 4096} if kind is StaticCache else {}), []
    for seed, choice in enumerate(["required", None, "none", "required"]):
        kept = processor(messages=messages[:-1], tools=TOOLS, add_generation_prompt=False) if messages else None
        cached = turn(model, processor, cache, messages, seed, tools=TOOLS, tool_choice=choice)[1]
        assert cached >= (kept["input_ids"].shape[1] if kept else 0)


def test_conversations_that_take_turns_keep_their_prefixes_in_bounded_memory(model, processor):
    cache, chats, lengths = PrefixCache(model.config), [[], [], []], [0, 0, 0]
    for seed in range(9):
        before = lengths[seed % 3]
        lengths[seed % 3], cached = turn(model, processor, cache, chats[seed % 3], seed)
        assert cached > before - 20
        assert (cached > 0) == (seed > 0)  # they all start with the note on effort

    cache._others.max_size = limit = int(0.7 * cache._others.size)
    for seed in (9, 11, 12, 14, 10):  # the second is silent for a while
        before = lengths[seed % 3]
        lengths[seed % 3], cached = turn(model, processor, cache, chats[seed % 3], seed)
        assert cache._others.size <= limit
        assert cached > before - 20 or seed == 10


def test_a_pass_that_breaks_off_leaves_it_usable(model, processor):
    cache, messages = PrefixCache(model.config), []
    turn(model, processor, cache, messages, 0)
    with (
        model.get_decoder().layers[2].register_forward_pre_hook(mock.Mock(side_effect=MemoryError)),
        pytest.raises(MemoryError),
    ):
        turn(model, processor, cache, copy.deepcopy(messages), 1)
    assert turn(model, processor, cache, messages, 2)[1] > 0


def test_the_releases_max_length_gives_no_warning(model, monkeypatch):
    warned = []
    monkeypatch.setattr("transformers.generation.utils.logger.warning", lambda text, *_: warned.append(text))
    monkeypatch.setattr(model.generation_config, "max_length", 2**20)
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2)
    assert warned == []
