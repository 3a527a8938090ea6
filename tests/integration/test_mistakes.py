"""A newcomer's mistakes, made with every family. Each is named, and none gives an answer."""

import importlib.util
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    Trainer,
    TrainingArguments,
)

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.cli.reply_printing import ReplyPrinter
from kimi_hf.serving.replies import chat_reader
from kimi_hf.terminal import plain
from tests.processing.relatives.folders import part, tone, user, write_whole
from tests.processing.samples import TRANSPARENT, picture
from tests.support import OUTPUT_TOLERANCE, error, random_ids


def test_placeholders_without_their_media_are_neither_answered_nor_trained_on(model, processor):
    media = {"image": picture(), "video": [picture()] * 2, "audio": tone()}
    for kind in getattr(processor, "media_kinds", ["image"]):
        ids = processor(messages=user(part(kind, media[kind])))["input_ids"]
        with pytest.raises(ValueError, match=f"has {kind} placeholders, but no"):
            model.generate(ids, max_new_tokens=1)
        for skip_logits in (False, True):
            with pytest.raises(ValueError, match=f"has {kind} placeholders, but no"):
                model(ids, labels=torch.zeros_like(ids), skip_logits=skip_logits)


def test_media_that_a_class_has_no_tower_for_are_not_dropped(folder, model, processor):
    inputs = processor(messages=user(part("image", picture())))
    text_only = {"kimi_k3": kimi_hf.KimiK3ForCausalLM, "dots3_note": AutoModelForCausalLM}.get(model.config.model_type)
    if text_only is not None:
        with pytest.raises(ValueError, match="takes no image"):
            text_only.from_pretrained(folder)(**inputs)
    for kind in {"video", "audio"} - set(getattr(processor, "media_kinds", ())):
        with pytest.raises(ValueError, match=f"takes no {kind}"):
            model(**inputs, **{"pixel_values_videos" if kind == "video" else "input_features": torch.ones(1)})


def test_tensors_that_do_not_fit_each_other(model, processor):
    inputs = dict(processor(messages=user(part("image", picture()))))
    (grid,) = (key for key in inputs if "grid" in key)
    for change, message in [
        ({grid: None}, "grid"),
        ({"pixel_values": inputs["pixel_values"][1:]}, "call"),
        ({"attention_mask": inputs["attention_mask"][:, 1:]}, "`attention_mask` must be"),
        ({"input_ids": inputs["input_ids"].index_fill(1, torch.tensor([0]), 9999)}, "outside the vocabulary"),
    ]:
        given = {key: value for key, value in (inputs | change).items() if value is not None}
        with pytest.raises(ValueError, match=message):
            model(**given)
        with pytest.raises(ValueError, match=message):
            model.generate(**given, max_new_tokens=1)


def test_a_misspelt_content_is_no_empty_question(processor):
    with pytest.raises(ValueError, match=r"needs `content`.*'text'"):
        processor(messages=[{"role": "user", "text": "Hello"}])


def test_a_damaged_file_of_the_processor_is_named_before_the_weights_are_read(folder, processor, tmp_path, capsys):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in [*copy.glob("tokenizer*.json"), *copy.glob("*processor_config.json")]:
        whole = path.read_bytes()
        for damaged, cause in [
            (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
            (whole[:-5], "is not valid JSON"),
            (b"\xef\xbb\xbf" + whole, "has a byte-order mark"),
        ]:
            path.write_bytes(damaged)
            for reader in (AutoModelForImageTextToText, type(processor)):
                with pytest.raises(ValueError, match=re.escape(f"{path} {cause}")):
                    reader.from_pretrained(copy)
        assert main(["verify", str(copy)]) == 1
        assert path.name in capsys.readouterr().err
        path.write_bytes(whole)
    for path in [*copy.glob("tokenizer.json"), *copy.glob("tiktoken.model")]:
        path.unlink()
    with pytest.raises((ValueError, OSError), match=r"tiktoken\.model"):
        AutoProcessor.from_pretrained(copy)


def test_the_generate_command_gives_the_models_reply(folder, model, processor, capsys):
    inputs = processor(messages=user(part("image", str(TRANSPARENT)), "What?"))
    reply = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
    capsys.readouterr()
    options = ["--image", str(TRANSPARENT), "--max-new-tokens", "4", "--temperature", "0"]
    assert main(["generate", str(folder), "What?", *options]) == 0
    reasoning, _, answer = processor.decode(reply, skip_special_tokens=True).partition("</think>")
    printed = capsys.readouterr()
    assert printed.out.removesuffix("\n") == plain(answer)
    before, cut, _ = printed.err.partition("kimi-hf: the reply was cut")
    assert cut
    assert before.removesuffix("\n").endswith(plain(reasoning))  # after any progress bar


def test_the_generate_command_refuses_a_long_prompt_before_loading(folder, model, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 32
    (copy / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(type(model), "from_pretrained", None)
    assert main(["generate", str(copy), "#" * 33]) == 1
    assert "the model's context is 32" in capsys.readouterr().err


def test_a_relatives_reasoning_and_answer_are_printed_apart(tmp_path, capsys):
    tokenizer = AutoProcessor.from_pretrained(write_whole("k25", tmp_path)).tokenizer
    streamer = ReplyPrinter(chat_reader(tokenizer, tokenizer.encode("<think>Old.</think>Asked<think>")))
    capsys.readouterr()
    for text in ("<think>Old.</think>Asked<think>", "Let me ", "see</think>It is 天", "空.<|im_end|>"):
        streamer.put(torch.tensor([tokenizer.encode(text)]))
    streamer.end()
    assert capsys.readouterr() == ("It is 天空.\n", "Let me see\n")


def test_a_pickled_adapter_is_not_loaded(tmp_path):
    LoraConfig(target_modules=["o_proj"]).save_pretrained(tmp_path)
    torch.save({}, tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="does not unpickle"):
        kimi_hf.load_adapter(torch.nn.Identity(), tmp_path)


@pytest.mark.parametrize("function", [kimi_hf.prepare_lora, kimi_hf.load_adapter, kimi_hf.export_adapter])
def test_without_peft_the_extra_is_named(function, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=re.escape("kimi-hf[train]")):
        function(None, None)


@pytest.mark.parametrize("name", ["models/no/such", "./nowhere", "my model"])
def test_a_missing_folder_is_not_taken_for_a_hub_name(name, capsys):
    assert main(["verify", name]) == 1
    assert capsys.readouterr().err == f"kimi-hf: {name} is not a folder\n"


def test_a_mask_that_means_something_else_is_refused(model):
    ids = random_ids(1, 12)
    additive, numbered = torch.zeros(1, 12), torch.tensor([[1] * 6 + [2] * 6])
    for mask in (torch.ones(1, 16), additive.index_fill(1, torch.tensor(0), -1e9), additive, numbered):
        with pytest.raises(ValueError, match="attention_mask"):
            model(ids, attention_mask=mask)
        with pytest.raises(ValueError, match=r"attention_mask|all padding"):
            model.generate(ids, attention_mask=mask, max_new_tokens=1)


@torch.no_grad()
def test_documents_that_another_library_packed_are_kept_apart_or_refused(model):
    ids, offsets = random_ids(1, 12), torch.tensor([0, 5, 12])
    alone = torch.cat([model(document).logits for document in ids.split([5, 7], 1)], 1)
    for packing in ({"seq_idx": torch.tensor([[0] * 5 + [1] * 7])}, {"cu_seq_lens_k": offsets}):
        assert error(model(ids, **packing).logits, alone) < OUTPUT_TOLERANCE
    for name, value in {"cu_seqlens": offsets, "segment_ids": ids, "is_causal": False, "atention_mask": ids}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            model(ids, **{name: value})


def test_embedded_placeholders_without_their_pixels_are_not_answered(model, processor):
    embeddings = model.get_input_embeddings()(processor(messages=user(part("image", picture())))["input_ids"])
    with pytest.raises(ValueError, match="has image placeholders, but no"):
        model.generate(inputs_embeds=embeddings, max_new_tokens=1)


def with_text_settings(folder, copy, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize(
    "change",
    [
        {"swiglu_limit": 7.0},
        {"final_logit_softcapping": 30.0},
        {"topk_method": "greedy"},
        {"scoring_func": "softmax"},
        {"n_routed_experts_per_layer": [4, 2]},
        {"activation_situ_beta": 4.0, "hidden_act": None},
    ],
    ids=min,
)
def test_a_setting_that_is_not_implemented_is_refused_also_by_plan(folder, tmp_path, capsys, change):
    copy = with_text_settings(folder, tmp_path, **change)
    with pytest.raises(Exception, match="|".join(change)):
        AutoConfig.from_pretrained(copy)
    assert main(["plan", str(copy), "--devices", "1", "--memory", "64GiB"]) == 1
    assert re.search("|".join(change), capsys.readouterr().err)


def test_harmless_keys_load(folder, tmp_path):
    changes = {"top_k": 50, "num_beam_groups": 1, "aux_loss_alpha": 0.001, "swiglu_limit": None, "trained_by": "us"}
    assert AutoConfig.from_pretrained(with_text_settings(folder, tmp_path, **changes)).get_text_config().trained_by


@pytest.mark.parametrize("options", [{}, {"expert_offload": "disk"}], ids=str)
def test_a_shard_that_is_overwritten_under_a_model_is_named(folder, tmp_path, options):
    (shard,) = shutil.copytree(folder, tmp_path / "copy").glob("*.safetensors")
    model, ids = AutoModelForImageTextToText.from_pretrained(shard.parent, **options), random_ids(1, 3)
    model(ids)
    shard.write_bytes(b"")
    for call in (model, lambda ids: model(ids[:, :1]), model.generate, lambda _: model.save_pretrained(tmp_path / "b")):
        with pytest.raises(OSError, match=re.escape(str(shard))):
            call(ids)


@pytest.mark.parametrize("adapted", [False, True])
def test_label_smoothing_gives_the_loss_of_shifted_labels(folder, tmp_path, adapted):
    model, ids = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32"), random_ids(2, 9)
    expected = F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), label_smoothing=0.1)
    model = get_peft_model(model, LoraConfig(target_modules=["o_proj"])) if adapted else model
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1))
    batch = {"input_ids": ids, "labels": ids, "skip_logits": True}
    assert error(trainer.compute_loss(model, batch), expected) < OUTPUT_TOLERANCE
