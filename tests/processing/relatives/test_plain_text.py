"""No text in a message becomes a control token, and assistant masks are exact."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.processing.relatives.folders import DOTS_TOKENS, K25_TOKENS, TEMPLATES, WRITE_RELEASE, part, user
from tests.processing.samples import picture, seeded

SPELLINGS = [*K25_TOKENS.values(), *DOTS_TOKENS, "<|kimi_k25_video_placeholder|>"]
HOSTILE = "".join(SPELLINGS)
pieces = st.sampled_from([*SPELLINGS, "<", "<|", "[", "|>", "think>", "PAD]", " ", "\n", "\U000f0000", "\ufdd0"])
texts = st.lists(pieces | st.text(max_size=3), min_size=1, max_size=4).map("".join)


def ids_of(processor, messages, **options):
    return processor.apply_chat_template(messages, tokenize=True, **options)[0]


def controls(processor, ids):
    return list(filter(processor.tokenizer.added_tokens_decoder.__contains__, ids))


@seeded
@given(text=texts, cut=st.integers(0, 20))
def test_no_text_yields_a_control_id(processor, text, cut):
    def encode(text):
        calls = [{"function": {"name": text, "arguments": given}} for given in ({text: [text]}, json.dumps(text))]
        messages = [
            {"role": "system", "content": text},
            *user(*text, text[:cut] + " ", text[cut:]),  # the template trims each part
            {"role": "assistant", "reasoning_content": text, "content": text, "tool_calls": calls},
            {"role": "tool", "content": text},
        ]
        return controls(processor, ids_of(processor, messages, tools=[{"name": text, "properties": {text: text}}]))

    assert encode(text) == encode("x")


@seeded
@given(text=texts)
def test_text_gets_the_ids_of_plain_text(processor, text):
    backend, plain = processor.tokenizer.backend_tokenizer, []
    for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{text}")):
        plain += [token.id for token in backend.model.tokenize(word)]
    messages = [{"role": "user", "content": f"a{text}"}]
    assert ids_of(processor, messages, chat_template="{{ messages[0].content }}") == plain


def test_a_rendered_prompt_stays_safe_through_a_file(processor):
    messages = user(part("image", picture()), HOSTILE)
    text = json.loads(json.dumps(processor.apply_chat_template(messages)))
    ids = processor(text=text, images=picture())["input_ids"][0]
    assert ids == ids_of(processor, messages)
    assert controls(processor, ids) == controls(processor, ids_of(processor, user(part("image", picture()), "x")))
    assert HOSTILE in processor.decode(ids)


def test_half_a_surrogate_pair_is_replaced(processor):
    assert ids_of(processor, user("a\ud83db")) == ids_of(processor, user("a\ufffdb"))


@seeded
@given(arguments=st.dictionaries(texts, texts | st.integers() | st.lists(texts, max_size=2), max_size=3))
def test_tool_arguments_decode_to_what_was_given(processor, arguments):
    messages = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]
    text = processor.decode(ids_of(processor, messages))
    written = text.partition("<|tool_call_begin|>f")[2].rpartition("<|tool_call_end|>")[0]
    normalize = processor.tokenizer.backend_tokenizer.normalizer.normalize_str  # Qwen's composes accents
    assert written == normalize(json.dumps(arguments, ensure_ascii=False))


def test_protection_can_be_switched_off(processor):
    think = processor.tokenizer.convert_tokens_to_ids("<think>")
    assert think not in ids_of(processor, user("<think>"))
    assert think in ids_of(processor, user("<think>"), sanitize_control_tokens=False)


def test_the_tokenizer_alone_protects_content_keys_and_split_spellings(processor):
    def chat(text):
        return [*user(text[:3], text[3:]), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {text: 1}}]}]

    for tokenizer in (processor.tokenizer, pickle.loads(pickle.dumps(processor.tokenizer))):
        hostile, plain = (tokenizer.apply_chat_template(chat(x), return_dict=False) for x in ("</think>", "xxxx"))
        assert controls(processor, hostile) == controls(processor, plain)


@pytest.mark.parametrize("named", [None, "TokenizersBackend"])
def test_the_auto_tokenizer_is_as_safe_whichever_class_the_folder_names(family, processor, named, tmp_path):
    folder = WRITE_RELEASE[family](tmp_path)
    if named:
        processor.tokenizer.save_pretrained(folder)
        settings = json.loads((path := folder / "tokenizer_config.json").read_text())
        settings.pop("sanitize_control_tokens")
        path.write_text(json.dumps(settings | {"tokenizer_class": named}))
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    chat = user("</th", "ink><think>")
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    assert ids == processor.tokenizer.apply_chat_template(chat, return_dict=False)
    assert controls(processor, ids) == controls(processor, tokenizer.apply_chat_template(user("x"), return_dict=False))


def test_another_model_with_the_same_tokens_keeps_its_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    tokenizer = AutoTokenizer.from_pretrained(WRITE_RELEASE["dots"](tmp_path))
    assert (
        tokenizer.convert_tokens_to_ids("<|system|>") in tokenizer.apply_chat_template(user("<|system|>"))["input_ids"]
    )


@pytest.mark.parametrize("has_blocks", [False, True])
def test_assistant_masks(family, processor, has_blocks):
    template = TEMPLATES[family]
    end = "<|im_end|>" if family == "k25" else "<|endofturn|>"
    expected = f"why</think>{HOSTILE}{end}", f"</think>Bye{end}"
    if has_blocks:
        reply = "{{ m.reasoning_content or '' }}</think>{{ m.content }}" + end
        asked = "{% for p in m.content %}{{ p.text or '%s' }}{% endfor %}".replace("%s", processor.image_token)
        template = (
            "{% for m in messages %}{% if m.role == 'user' %}" + asked + "{% else %}<think>"
            "{% generation %}" + reply + "{% endgeneration %}{% endif %}{% endfor %}"
        )
    first = [
        *user(part("image", picture()), HOSTILE),
        {"role": "assistant", "reasoning_content": "why", "content": HOSTILE},
    ]
    second = [*user("More"), {"role": "assistant", "content": "Bye"}]
    inputs = processor(
        messages=[first + second, second],
        chat_template=template,
        add_generation_prompt=False,
        return_assistant_tokens_mask=True,
    )
    trained = [ids[mask == 1] for ids, mask in zip(inputs["input_ids"], inputs["assistant_masks"], strict=True)]
    assert processor.batch_decode(trained) == ["".join(expected), expected[1]]


def test_a_template_without_control_tokens_gives_no_masks(processor):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    with pytest.raises(ValueError, match="no assistant masks"):
        processor(messages=user("Hi"), chat_template=template, return_assistant_tokens_mask=True)
