"""Whatever a cache has read, `generate` answers as it would afresh, in every family."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache

from tests.processing.relatives.folders import part, user
from tests.processing.samples import picture
from tests.support import OUTPUT_TOLERANCE, error, random_ids

SETTINGS = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
SETTINGS |= {"output_logits": True, "return_dict_in_generate": True}
COLOURS = ["red", "green", "blue", "black"]


def assert_as_fresh(model, cache, **inputs):
    """Returns the output, and the tokens of the prompt that were read."""
    fresh, read = model.generate(**inputs, **SETTINGS), []
    with model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1])):
        cached = model.generate(**inputs, cache=cache, **SETTINGS)
    assert error(torch.stack(cached.logits), torch.stack(fresh.logits)) < OUTPUT_TOLERANCE
    return cached, read[0]


def question(rng):
    images = [part("image", picture(56, 28, rng.choice(COLOURS))) for _ in range(rng.randrange(3))]
    return user(*images, rng.choice(["What is this?", "What colour is it?"]))


def edit(messages, rng):
    """As an agent might: it changes a picture or a text, drops or adds turns, or asks again."""
    parts = [x for message in messages[::2] for x in message["content"]]
    match rng.randrange(6), rng.choice(parts):
        case 0 | 1, {"type": "image"} as chosen:
            chosen["image"] = picture(*rng.choice([(56, 28), (28, 56)]), rng.choice(COLOURS))
        case 0 | 1, chosen:
            chosen["text"] += "!"
        case 2, _ if len(messages) > 1:
            del messages[slice(0, 2) if rng.random() < 0.5 else slice(-2, None)]
    if rng.random() < 0.6:
        messages += [{"role": "assistant", "content": "A shape."}, *question(rng)]


@pytest.mark.parametrize("seed", range(4))
def test_a_conversation_that_is_edited_between_turns(model, processor, seed):
    rng = random.Random(seed)
    cache = StaticCache(model.config, max_cache_len=1024) if seed % 2 else DynamicCache(config=model.config)
    messages = question(rng)
    for _ in range(6):
        assert_as_fresh(model, cache, **processor(messages=messages))
        edit(messages, rng)


def test_a_prompt_that_goes_on_is_not_read_again_unless_its_picture_has_changed(model, processor):
    green, red = (dict(processor(messages=user(part("image", picture(colour=x))))) for x in ("green", "red"))
    first, _ = assert_as_fresh(model, cache := DynamicCache(config=model.config), **green)
    ids = torch.cat([first.sequences, random_ids(1, 4)], 1)
    longer = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    media = [{key: x for key, x in inputs.items() if "pixel" in key or "grid" in key} for inputs in (green, red)]
    assert assert_as_fresh(model, copy.deepcopy(cache), **media[0], **longer)[1] == 5
    assert assert_as_fresh(model, cache, **media[1], **longer)[1] > 5


def test_a_cache_that_a_forward_pass_filled(model):
    ids, other = random_ids(2, 12), random_ids(2, 12, seed=1)
    with torch.no_grad():
        cache = model(ids[:, :8], use_cache=True).cache
    mask = torch.ones_like(ids)
    assert assert_as_fresh(model, copy.deepcopy(cache), input_ids=ids, attention_mask=mask)[1] == 4
    for changed in (other, ids.flip(0), ids[:, :8], ids[:, :5], ids[:1]):
        assert_as_fresh(model, copy.deepcopy(cache), input_ids=changed, attention_mask=torch.ones_like(changed))
    assert_as_fresh(model, copy.deepcopy(cache), input_ids=ids, attention_mask=mask.index_fill(1, torch.tensor(0), 0))
    with torch.no_grad():
        assert_as_fresh(model, cache, inputs_embeds=model.get_input_embeddings()(other), attention_mask=mask)


def test_a_cache_that_was_filled_under_another_adapter(model):
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    cache = adapted.generate(input_ids=random_ids(1, 8), **SETTINGS).cache
    ids = adapted.generate(input_ids=random_ids(1, 8), **SETTINGS).sequences
    assert assert_as_fresh(adapted, copy.deepcopy(cache), input_ids=ids)[1] == 1
    with adapted.disable_adapter():
        assert_as_fresh(adapted, copy.deepcopy(cache), input_ids=ids)
    adapted(ids, labels=ids).loss.backward()
    torch.optim.SGD(adapted.parameters(), 1.0).step()
    assert_as_fresh(adapted, cache, input_ids=ids)


@pytest.mark.parametrize("folder", ["k3"], indirect=True)
def test_a_note_that_is_gone_from_the_next_prompt(model, processor):
    messages, cache = user("What is this?"), DynamicCache(config=model.config)
    assert_as_fresh(model, cache, **processor(messages=messages, tool_choice="required"))
    messages += [{"role": "assistant", "content": "A shape. " * 30}, *user("And now?")]
    assert_as_fresh(model, cache, **processor(messages=messages))
