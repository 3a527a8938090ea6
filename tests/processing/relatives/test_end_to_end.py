"""The image-text-to-text pipeline, from a folder with a tiny model in it."""

import pytest
import torch
from transformers import pipeline

from tests.processing.relatives.folders import CLIP, part, tone, user, write_whole
from tests.processing.samples import TRANSPARENT, picture


@pytest.fixture(scope="module")
def pipe(family, tmp_path_factory):
    return pipeline("image-text-to-text", write_whole(family, tmp_path_factory.mktemp(family)), device="cpu")


def test_each_kind_of_media_reaches_the_model(pipe, processor):
    assert type(pipe.processor) is type(processor)
    assert type(pipe.model).__module__.startswith("kimi_hf.")
    pairs = {"image": (str(TRANSPARENT), picture(75, 50)), "video": (str(CLIP), [picture()] * 2)}
    pairs["audio"] = (tone(), tone()[::2].repeat(2) * 0.01)
    for kind in processor.media_kinds:
        logits = []
        for source in pairs[kind]:
            messages = user(part(kind, source), "What?")
            inputs = processor(messages=messages)
            with torch.no_grad():
                logits.append(pipe.model(**inputs).logits[0, -1])
        assert (logits[0] - logits[1]).abs().max() > 1e-3
        options = {"max_new_tokens": 3, "do_sample": False}
        reply = pipe.model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        [output] = pipe(messages, return_tensors=True, generate_kwargs=options)
        assert output["generated_token_ids"].tolist() == inputs["input_ids"][0].tolist() + reply.tolist()


def test_a_prompt_beyond_the_context_is_refused(pipe, monkeypatch):
    monkeypatch.setattr(pipe.model.config.get_text_config(), "max_position_embeddings", 16)
    with pytest.raises(ValueError, match="the model's context is 16"):
        pipe(user("x" * 17), max_new_tokens=1)


def test_a_batch_gives_what_each_chat_gives(pipe):
    chats = [user(part("image", str(TRANSPARENT)), "And this?"), user(part("image", picture()))]
    options = {"generate_kwargs": {"max_new_tokens": 3, "do_sample": False}}
    singles = [pipe(chat, **options)[0]["generated_text"][-1] for chat in chats]
    assert [message["role"] for message in singles] == ["assistant"] * 2
    assert [output[0]["generated_text"][-1] for output in pipe(chats, batch_size=2, **options)] == singles
