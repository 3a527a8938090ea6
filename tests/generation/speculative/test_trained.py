"""Drafts that were trained for the toy model by `examples/train_draft.py`; `trained/README.md` has the commands."""

import json
import random
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline

from kimi_hf import load_draft
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from tests.generation.speculative.plain_draft import PlainDraft
from tests.support import OUTPUT_TOLERANCE, ROOT, error, read_tensors

TRAINED = Path(__file__).parent / "trained"
PICTURES = [draw_picture(random.Random(f"not seen in training {index}")) for index in range(6)]
QUESTIONS = ["What is in the picture?", "What colour is the shape?", "What shape is it?"]
OPTIONS = {"max_new_tokens": 40, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def toy():
    return AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype="float32")


@pytest.fixture(scope="module")
def prompts():
    processor, prompts = AutoProcessor.from_pretrained(MODEL_FOLDER), []
    for index, picture in enumerate(PICTURES):
        content = [{"type": "image", "image": picture.image}, {"type": "text", "text": QUESTIONS[index % 3]}]
        prompts.append(processor(messages=[{"role": "user", "content": content}], thinking=index % 2 == 0))
    return prompts


@pytest.fixture(scope="module")
def replies(toy, prompts):
    return [toy.generate(**prompt, **OPTIONS).sequences for prompt in prompts]


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return runpy.run_path(str(ROOT / "examples" / "train_draft.py"))


@pytest.mark.parametrize(("kind", "wrong_states"), [("mla", "materialized"), ("gqa", "raw")])
def test_a_trained_draft_gains_three_tokens_a_step_and_fewer_on_the_wrong_states(
    kind, wrong_states, toy, prompts, replies
):
    means = []
    for states in (None, wrong_states):
        draft, steps = load_draft(TRAINED / kind, hidden_states_kind=states), []
        for prompt, reply in zip(prompts, replies, strict=True):
            out = toy.generate(**prompt, assistant_model=draft, **OPTIONS)
            assert torch.equal(out.sequences, reply)
            assert reply[0, -1] == toy.generation_config.eos_token_id
            steps += out.accepted_tokens
        means.append(sum(steps) / len(steps))
    assert means[0] >= 3
    assert means[1] < 0.75 * means[0]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*slower torch operator")
@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_on_a_gpus_kernels_a_draft_leaves_the_reply_as_it_is(kind, prompts, replies, kernels_run):
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype="float32", device_map="cuda")
    draft, steps = load_draft(TRAINED / kind, device_map="cuda"), []
    for prompt, reply in zip(prompts, replies, strict=True):
        out = model.generate(**{name: x.cuda() for name, x in prompt.items()}, assistant_model=draft, **OPTIONS)
        assert torch.equal(out.sequences.cpu(), reply)
        steps += out.accepted_tokens
    assert sum(steps) / len(steps) >= 3
    assert {"kda_step", "mla_decode"} <= kernels_run


def test_training_shows_a_block_what_decoding_shows_it(script, drafts):
    draft, starts = drafts["gqa"], torch.tensor([[9, 3]])
    states, embeds = torch.randn(1, 12, 288), torch.randn(1, 14, 96)
    places, mask = (starts[..., None] + torch.arange(7)).flatten(1), script["block_mask"](starts, 12, 7, False)
    expected = torch.cat([draft(states[:, :9], embeds[:, :7]), draft(states[:, :3], embeds[:, 7:])], 1)
    assert error(draft(states, embeds, position_ids=places, attention_mask=mask), expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_the_script_trains_drafts_like_these(kind, script, tmp_path, capsys):
    settings = ["--attention", kind, "--layers", "1", "--learning-rate", "5e-3", "--batch-size", "1", "--blocks", "8"]
    with torch.enable_grad():
        script["main"](["demo", str(tmp_path), *settings, "--steps", "8"])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.7 * losses[0]
    new, kept = (load_draft(folder).state_dict() for folder in (tmp_path, TRAINED / kind))
    assert {name: x.shape for name, x in new.items()} == {name: x.shape for name, x in kept.items()}
    with pytest.raises(SystemExit):
        script["main"](["demo", str(tmp_path)])
    assert "is not empty" in capsys.readouterr().err


def test_the_script_tunes_a_draft_on_a_file_of_conversations(script, tmp_path):
    messages = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "A red cross."}]
    (data := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    settings = ["--data", str(data), "--start-from", str(TRAINED / "mla"), "--steps", "2", "--batch-size", "1"]
    with torch.enable_grad():
        script["main"]([str(MODEL_FOLDER), str(tmp_path / "out"), *settings])
    before, after = (read_tensors(folder)["context_proj.weight"] for folder in (TRAINED / "mla", tmp_path / "out"))
    assert 0 < error(after, before) < 0.1


def test_the_generate_command_takes_a_draft(tmp_path, capsys, monkeypatch):
    PICTURES[0].image.save(file := tmp_path / "picture.png")
    command = [
        "generate",
        str(MODEL_FOLDER),
        "--image",
        str(file),
        "What shape is it?",
        "--temperature",
        "0",
        "--draft",
    ]
    assert main([*command, str(TRAINED / "gqa")]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"It is a {PICTURES[0].shape}.\n"
    assert float(re.search(r"(\S+) tokens a step", printed.err)[1]) >= 3

    monkeypatch.setattr("kimi_hf.KimiK3ForConditionalGeneration.from_pretrained", None)  # it must not come to that
    assert main([*command, str(PlainDraft("mla").save(tmp_path / "other"))]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "a width of 96, but the model has 128" in line


def test_a_pipeline_takes_a_draft(toy):
    tokenizer = AutoProcessor.from_pretrained(MODEL_FOLDER).tokenizer
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
    plain, assisted = (
        pipeline("text-generation", toy, tokenizer=tokenizer, device="cpu")("I see a", **options, **draft)[0]
        for draft in ({}, {"assistant_model": load_draft(TRAINED / "mla")})
    )
    assert assisted["generated_text"] == plain["generated_text"]


def test_the_manuals_examples_run(toy, prompts, capsys):
    names = {"model": toy, "inputs": prompts[0], "draft_path": TRAINED / "mla"}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "speculative.md").read_text(), re.DOTALL):
        exec(example, names)
    assert float(capsys.readouterr().out) >= 3
    assert names["states"][2].shape == (*prompts[0]["input_ids"].shape, 128)
