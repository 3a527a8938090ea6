"""A user's script, with no guard for `__main__`: whatever it does with `devices=2` must give what one process gives.

It prints the name of each check that holds. Its arguments are a folder of checkpoints, and the one to take.
"""

import copy
import gc
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText, DynamicCache

import kimi_hf
from tests.generation.batches import check_traffic
from tests.support import OUTPUT_TOLERANCE, error, random_ids

folder, name = Path(sys.argv[1]), sys.argv[2]
plain, model = (
    AutoModelForImageTextToText.from_pretrained(folder / name, dtype=torch.float32, **options)
    for options in ({}, {"devices": 2})
)
for each in (plain, model):  # the other rank must learn of it
    each.generation_config.update(eos_token_id=None, max_new_tokens=5)
    each.generation_config.suppress_tokens = list(range(256, each.config.get_text_config().vocab_size))
IDS = random_ids(1, 9)


def same(check, function, models=None):
    expected, found = (function(x) for x in models or (plain, model))
    if isinstance(expected, torch.Tensor) and expected.is_floating_point():
        assert error(found.detach().cpu(), expected.detach()) < OUTPUT_TOLERANCE, check
    else:
        assert torch.as_tensor(found).tolist() == torch.as_tensor(expected).tolist(), check
    print(check)


def ids(model):
    return IDS.to(model.device)


def reply(model, **options):
    return model.generate(ids(model), **options)


class Streamer(list):
    put = list.append

    def end(self):
        pass


def streamed(model):
    def rising(ids, scores):
        torch.rand(1)
        return scores.index_fill(1, torch.arange(int(ids[0, -1]) % 200, device=ids.device), -torch.inf)

    def enough(ids, *_):
        return torch.tensor([ids.shape[1] >= 12], device=ids.device)

    reply(model, streamer=(streamer := Streamer()), logits_processor=[rising], stopping_criteria=[enough])
    return torch.cat([x.flatten() for x in streamer])


def at_random(model):
    torch.manual_seed(0)
    return reply(model, logits_processor=[lambda _, scores: scores + 100 * torch.rand(scores.shape).to(scores.device)])


def two_turns(model):
    first = reply(model, cache=(cache := DynamicCache(config=model.config)))
    copied = copy.deepcopy(cache)
    turns = [model.generate(torch.cat([first, ids(model)[:, :n]], 1), cache=x) for n, x in ((2, cache), (3, copied))]
    assert cache.cached_tokens == copied.cached_tokens == 13
    return torch.cat(turns, 1)


same("forward", lambda x: x(ids(x)).logits)
same("a returned cache", lambda x: x(ids(x)[:, 5:], cache=x(ids(x)[:, :5], use_cache=True).cache).logits)
same("a column", lambda x: x(ids(x)[:, -1][None]).logits)
same("embeddings", lambda x: x(inputs_embeds=x.get_input_embeddings()(ids(x))).logits)
same("the user's code", streamed)
same("the user's draws", at_random)
same("caches", two_turns)
same("beams", lambda x: reply(x, num_beams=2, logits_processor=[lambda _, scores: scores.roll(1, 1)]))
same("a batch", lambda x: [y.generated_tokens for y in x.generate_batch([[1, 2, 3], [4] * 20]).values()])

if name == "packed":
    drafts = {x: kimi_hf.load_draft(folder / "draft", device_map=x.device) for x in (plain, model)}
    same("a draft", lambda x: reply(x, assistant_model=drafts[x], repetition_penalty=1.3))
    check_traffic(model, 0, 5, pictures=True, draft=drafts[model], reference=plain)
    print("a scheduler")

    def interrupting(_, scores):
        os.kill(os.getpid(), signal.SIGINT)
        return scores

    with pytest.raises(KeyboardInterrupt):
        reply(model, logits_processor=[interrupting], max_new_tokens=10**4)
    with pytest.raises(ZeroDivisionError):
        reply(model, stopping_criteria=[lambda *_: 1 / 0])
    with pytest.raises(ValueError, match="cannot call the model"):
        reply(model, logits_processor=[lambda ids, _: model(ids).logits[:, -1]])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model(ids(model) + 10**6)
    with pytest.raises(ValueError, match="tokenizer"):  # on the first rank alone
        reply(model, stop_strings="a")
    same("after interrupts and errors", reply)

    for training in (model.train, lambda: model(ids(model), labels=ids(model)).loss.backward()):
        with pytest.raises(ValueError, match="kimi-hf finetune --devices"):
            training()
    with model.get_decoder().layers[0].register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="hook"):
        reply(model)
    (weight := model.get_decoder().norm.weight.data).mul_(2)
    with pytest.raises(ValueError, match="weights have changed"):
        reply(model)
    weight.div_(2)
    with pytest.raises(ValueError, match="already is one"):
        AutoModelForImageTextToText.from_pretrained(folder / name, devices=2)
    with pytest.raises(ValueError, match="generate_batch"):
        reply(model, cache_implementation="paged")
    same("refusals", reply)

    settings = LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    tuned = get_peft_model(plain, kimi_hf.prepare_lora(plain, settings)).eval()
    tuned.save_pretrained(adapter := Path(sys.argv[3]))
    both = tuned, kimi_hf.load_adapter(model, adapter)
    same("an adapter", lambda x: x(ids(x)).logits, both)
    with both[0].disable_adapter(), both[1].disable_adapter():
        same("switched off", lambda x: x(ids(x)).logits, both)
    plain, model = (x.unload() for x in both)
    same("unloaded", lambda x: x(ids(x)).logits)
    tuned = get_peft_model(plain, settings).eval()
    tuned.save_pretrained(adapter)
    same("PEFT's own loader", reply, both := (tuned, PeftModel.from_pretrained(model, adapter)))
    for weight in (weight for x in both for key, weight in x.named_parameters() if "lora_B" in key):
        weight.data.mul_(3)
    same("changed in place", lambda x: x(ids(x)).logits, both)
    del both, drafts

children = psutil.Process().children()
model = each = None
gc.collect()
assert (len(children), psutil.Process().children(), torch.distributed.is_initialized()) == (1, [], False)
assert "RANK" not in os.environ
print("the rank ends with the model")
