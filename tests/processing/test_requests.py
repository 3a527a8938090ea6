"""Requests as OpenAI's clients write them: nothing that carries meaning is passed over."""

import json

import pytest

from tests.processing.samples import HI

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(params=["tokenizer", "processor"])
def render(request):
    encoder = request.getfixturevalue(request.param)
    return lambda messages=HI, **options: encoder.apply_chat_template(messages, tokenize=False, **options)


def test_moonshots_requests_give_their_token_counts(release_folder, release_processor):
    lines = (release_folder / "vendor_verifier_cases.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(lines) == 44
    for case in map(json.loads, lines):
        options = case["request"] | {"add_generation_prompt": True}
        ids = release_processor(**options)["input_ids"][0].tolist()
        assert ids == release_processor.tokenizer.apply_chat_template(options.pop("messages"), **options)["input_ids"]
        assert len(ids) - 3 == case["expected_prompt_tokens"], case["id"]  # the API does not count the last tag


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"reasoning_effort": "low"}, {"thinking_effort": "low"}),
        ({"reasoning_effort": "none"}, {"thinking": False}),
        ({"thinking": {"type": "disabled"}}, {"thinking": False}),
        ({"thinking": {"type": "enabled", "effort": "high"}}, {"thinking_effort": "high"}),
        ({"reasoning_effort": "minimal"}, {"thinking_effort": "low"}),
        ({"reasoning_effort": "medium"}, {"thinking_effort": "high"}),
        ({"thinking": {"effort": "low", "keep": "all"}, "reasoning_effort": "max"}, {"thinking_effort": "low"}),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "none"}, {"thinking_effort": "low"}),
        ({"thinking": {"type": "disabled", "keep": "none", "effort": "high"}}, {"thinking": False}),
    ],
)
def test_other_names_for_an_option(render, theirs, ours):
    assert render(**theirs) == render(**ours) != render()


def test_a_system_message_keeps_its_text_beside_its_tools(render):
    text, tools = {"role": "system", "content": "Be brief."}, {"role": "system", "tools": TOOLS}
    assert render([text | tools, *HI]) == render([text, tools, *HI])


def test_older_and_newer_names_in_messages(render):
    call = {"name": "tide", "arguments": "{}"}
    theirs = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "tide", "content": "3 m"}]
    ours = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "tide", "content": "3 m"}]
    developer, system = ({"role": role, "content": "Be brief."} for role in ("developer", "system"))
    assert render([developer, *HI, *theirs]) == render([system, *HI, *ours])


def test_a_named_tool_is_required_and_named(render):
    named = render(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "tide"}})
    assert named.replace("\nThe tool to call is `tide`.", "") == render(tools=TOOLS, tool_choice="required") != named


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "utmost"},
        {"thinking": {"budget_tokens": 100}},
        {"thinking": {"keep": "none"}},
        {"thinking": {"efort": "low"}},
        {"thinking": {"type": "adaptive"}},
        {"reasoning_effort": "none", "thinking": True},
        {"thinkng": False},
        {"tool_choice": "any"},
        {"response_format": {"type": "regex"}},
        {"response_schema": {"type": "object"}},
        {"documents": [{"text": "A fact."}]},
        {"parallel_tool_calls": False},
    ],
    ids=str,
)
def test_an_option_that_would_be_lost_is_refused(render, options):
    with pytest.raises(ValueError, match=min(options).removeprefix("reasoning")):
        render(**options)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "Once"}, "`role`"),
        ({"role": "system", "Content": "Be brief."}, "needs `content`"),
        ({"role": "user", "content": "This?", "images": ["a.png"]}, "`images`"),
        ({"role": "user", "content": "Hi", "tools": TOOLS}, "`tools`"),
        ({"role": "assistant", "content": "It is", "partial": True}, "`partial`"),
    ],
)
def test_a_key_that_would_be_lost_is_refused(render, message, cause):
    with pytest.raises(ValueError, match=cause):
        render([message])


def test_what_says_nothing_about_the_prompt_is_accepted(render):
    assert render([HI[0] | {"timestamp": 5, "refusal": None}], temperature=1, tool_choice="auto") == render()
