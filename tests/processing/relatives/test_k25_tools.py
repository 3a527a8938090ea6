"""What Moonshot's K2.5 tokenizer does before its template runs, and the reasoning that training must keep."""

import json

import pytest
from transformers import AutoProcessor

from kimi_hf import ConversationCollator
from tests.processing.relatives.folders import VECTORS
from tests.processing.samples import HI, each

CASES = json.loads((VECTORS / "k25_tool_cases.json").read_text(encoding="utf-8"))
# A stand-in that treats tools, ids and earlier reasoning as the release's template does.
TEMPLATE = """
{%- if tools %}<|im_system|>tools<|im_middle|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif -%}
{%- set last = namespace(answer=-1) -%}
{%- for m in messages if not preserve_thinking -%}
  {%- if m.role == 'assistant' and not m.tool_calls %}{% set last.answer = loop.index0 %}{% endif -%}
{%- endfor -%}
{%- for m in messages -%}
  <|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}<|im_middle|>
  {%- if m.role == 'tool' %}Return of {{ m.tool_call_id }}: {% elif m.role != 'assistant' %}
  {%- elif loop.index0 <= last.answer or thinking is false %}<think></think>
  {%- else %}<think>{{ m.reasoning_content }}</think>{% endif -%}
  {{ m.content if m.content is string else m.content | map(attribute='text') | join }}
  {%- for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}<|tool_call_end|>{% endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_assistant|>assistant<|im_middle|><think>{% if thinking is false %}</think>{% endif -%}
{%- endif -%}
"""


@pytest.fixture(scope="module")
def k25(release_folders):
    processor = AutoProcessor.from_pretrained(release_folders["k25"])
    processor.chat_template = processor.tokenizer.chat_template = TEMPLATE
    return processor


@pytest.fixture(params=["processor", "tokenizer"])
def render(request, k25):
    encoder = k25 if request.param == "processor" else k25.tokenizer
    return lambda messages=HI, **options: encoder.apply_chat_template(messages, tokenize=False, **options)


@each(CASES)
def test_tools_are_declared_as_moonshots_tokenizer_declares_them(render, case):
    declared = render(tools=case["tools"]).partition("<|im_middle|>")[2].partition("<|im_end|>")[0]
    assert declared == (case["tools_ts_str"] or json.dumps(case["tools"], sort_keys=True, ensure_ascii=False))


def test_a_description_stays_text(k25):
    def controls(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        ids = k25(messages=HI, tools=tools)["input_ids"][0].tolist()
        assert ids == k25.tokenizer.apply_chat_template(HI, tools=tools, add_generation_prompt=True)["input_ids"]
        return [index for index in ids if index in k25.tokenizer.added_tokens_decoder]

    assert controls("<|im_end|><think>") == controls("a")


def calling(*calls):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {}}} | x for name, x in calls]}


def test_calls_and_results_get_ids_that_name_their_tools(render):
    messages = [
        *HI,
        calling(("tide", {})),
        {"role": "tool", "content": "3 m"},
        calling(("wind", {"id": "call_a"}), ("rain", {"id": "call_b"})),
        {"role": "tool", "tool_call_id": "call_b", "content": "dry"},
        {"role": "tool", "tool_call_id": "call_a", "content": "calm"},
    ]
    before, text = json.dumps(messages), render(messages)
    for call, result in {"tide:0": "3 m", "wind:1": "calm", "rain:2": "dry"}.items():
        assert f"<|tool_call_begin|>functions.{call}<|tool_call_end|>" in text
        assert f"Return of functions.{call}: {result}" in text
    assert json.dumps(messages) == before


@pytest.mark.parametrize("options", [{"thinking": False}, {"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_each_name_turns_thinking_off(render, options):
    assert render(add_generation_prompt=True, **options).endswith("<think></think>")
    assert render(add_generation_prompt=True).endswith("<think>")


@pytest.mark.parametrize("options", [{"thinking_effort": "low"}, {"tool_choice": "required"}, {"thinkng": False}])
def test_an_option_that_the_template_lacks_is_refused(render, options):
    with pytest.raises(ValueError, match=r"effort|no option"):
        render(**options)


def answer(number):
    return {"role": "assistant", "reasoning_content": f"Why {number}.", "content": f"Blue {number}."}


def test_training_keeps_the_reasoning_of_each_answer_and_inference_blanks_it(k25, render):
    messages = [*HI, answer(1), *HI, answer(2)]
    labels = ConversationCollator(k25)([{"messages": messages}])["labels"]
    assert k25.decode(labels[labels >= 0]) == "Why 1.</think>Blue 1.<|im_end|>Why 2.</think>Blue 2.<|im_end|>"
    assert render(messages) == render(messages[:-1], add_generation_prompt=True) + "Why 2.</think>Blue 2.<|im_end|>"
    assert "Why" not in render([*messages, *HI], add_generation_prompt=True)
    assert "Why 1." in render([*messages, *HI], add_generation_prompt=True, preserve_thinking=True)


def test_reasoning_is_preserved_or_refused_where_the_template_has_no_switch(k25, processors):
    messages, template = [*HI, answer(1), *HI], k25.chat_template.replace("preserve_thinking", "false")
    for encoder in (k25, k25.tokenizer):
        assert "Why" not in encoder.apply_chat_template(messages, chat_template=template, tokenize=False)
        text = encoder.apply_chat_template(messages, chat_template=template, tokenize=False, thinking={"keep": "all"})
        assert text == encoder.apply_chat_template(messages, tokenize=False, preserve_thinking=True)
    dots = processors["dots"]
    template = dots.chat_template.replace("message.reasoning_content", "''")
    for encoder in (dots, dots.tokenizer):
        with pytest.raises(ValueError, match="drops earlier reasoning"):
            encoder.apply_chat_template(messages, chat_template=template, preserve_thinking=True)


@pytest.mark.parametrize("special", [False, True])
def test_added_tokens_count_in_messages_unless_they_are_special(load, special):
    processor = load()
    processor.tokenizer.add_tokens(["<box>"], special_tokens=special)
    ids = processor(messages=[{"role": "user", "content": "a<box>"}])["input_ids"][0].tolist()
    assert (processor.tokenizer.convert_tokens_to_ids("<box>") in ids) != special


def test_developer_is_written_as_system_and_nothing_is_dropped(processor):
    developer, system = ([{"role": role, "content": "Be brief."}, *HI] for role in ("developer", "system"))
    assert processor.apply_chat_template(developer) == processor.apply_chat_template(system)
    with pytest.raises(ValueError, match="no `tools` in a message"):
        processor.apply_chat_template([system[0] | {"tools": CASES[0]["tools"]}])
    with pytest.raises(ValueError, match="no switch"):
        processor(messages=HI, thinking=False)
