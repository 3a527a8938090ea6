"""TRL's own trainers and collators, as they come."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer import sft_trainer
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

from kimi_hf import ConversationCollator
from kimi_hf.auto import register
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.processing.relatives.folders import WRITE_RELEASE, write_whole
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error
from tests.training.samples import WITH_TOOLS, demo_model, gradients, joined, pictures, record, turn

ON_CPU = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}


def sft(processor, folder, records, **options):
    arguments = SFTConfig(folder, assistant_only_loss=True, **ON_CPU, **options)
    table = Dataset.from_list(records, on_mixed_types="use_json")
    trainer = SFTTrainer(demo_model(), arguments, train_dataset=table, processing_class=processor)
    return trainer, trainer.data_collator(list(trainer.train_dataset))


def assert_same_step(trainer, batch, ours):
    loss = trainer.compute_loss(trainer.model, batch)
    expected = (model := demo_model())(**ours).loss
    (loss + expected).backward()
    assert error(loss, expected) < OUTPUT_TOLERANCE
    assert error(joined(gradients(trainer.model)), joined(gradients(model))) < GRADIENT_TOLERANCE
    return loss


def as_parts(messages):
    """With an empty part for each image, as tables of images have them."""
    for message in messages:
        parts = [{"type": "text", "text": text}] if isinstance(text := message["content"], str) else text
        message["content"] = [{"type": "image"} if part["type"] == "image" else part for part in parts]
    return messages


@pytest.mark.parametrize("part", ["processor", "tokenizer"])
def test_packed_text_gives_our_collators_ids_labels_and_loss(processor, tmp_path, part):
    short = [record(answer="A long answer about a <|sep|>."), record()]
    records = [WITH_TOOLS, *(item | {"tools": None} for item in short)]  # longest first, as TRL packs them
    trainer, batch = sft(getattr(processor, part, processor), tmp_path, records, packing=True, max_length=2048)
    ours = ConversationCollator(processor, padding_free=True)(records)
    length = ours["labels"].numel()
    assert len(batch["cu_seq_lens_q"].unique()) > 3
    assert all(torch.equal(batch[name][:, :length], ours[name]) for name in ("input_ids", "labels", "position_ids"))
    assert (batch["labels"][:, length:] == -100).all()
    assert_same_step(trainer, batch, ConversationCollator(processor)(records))  # in rows of their own


def test_images_give_our_collators_ids_labels_and_loss(processor, tmp_path):
    images = pictures(4)
    groups = [images[:1], [], images[1:]]
    trainer, batch = sft(processor, tmp_path, [{"messages": as_parts(turn(x)), "images": x} for x in groups])
    ours = ConversationCollator(processor)([record(group) for group in groups])
    assert all(torch.equal(batch[name], ours[name]) for name in ours.keys() - {"skip_logits"})
    loss = assert_same_step(trainer, batch, ours)
    assert error(trainer.compute_loss(trainer.model, batch | {"pixel_values": -batch["pixel_values"]}), loss) > 1e-3


def preference(question="What is this?", rejected="It is <|end_of_msg|>."):
    prompt, chosen = as_parts(turn([None], question))
    return {"prompt": [prompt], "chosen": [chosen], "rejected": as_parts(turn(answer=rejected)[1:])}


def dpo(processor, folder, records):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    arguments, table = DPOConfig(folder, **ON_CPU), Dataset.from_list(records, on_mixed_types="use_json")
    return DPOTrainer(
        demo_model(), args=arguments, train_dataset=table, processing_class=processor, peft_config=adapter
    )


def test_dpo_trains_on_our_ids_and_sees_the_picture(processor, tmp_path):
    trainer, losses = dpo(processor, tmp_path, [preference() | {"images": pictures(1)}]), []
    for images in (pictures(1), pictures(1, seed=1)):
        batch = trainer.data_collator([preference() | {"images": images}])
        ours = ConversationCollator(processor)([record(images), record(images, answer="It is <|end_of_msg|>.")])
        assert torch.equal(batch["input_ids"], ours["input_ids"])
        assert torch.equal(batch["completion_mask"].bool(), ours["labels"] != -100)
        with torch.no_grad():
            losses.append(trainer.compute_loss(trainer.model, batch))
    assert error(*losses) > 1e-3
    before = joined(dict(trainer.model.named_parameters()))
    assert error(torch.tensor(trainer.train().training_loss), losses[0]) < OUTPUT_TOLERANCE
    assert not torch.equal(joined(dict(trainer.model.named_parameters())), before)


def test_dpo_on_text_keeps_a_spelled_control_token_as_text(processor, tmp_path):
    prompt, chosen = turn(question="<|end_of_msg|>")
    trainer = dpo(processor, tmp_path, [{"prompt": [prompt], "chosen": [chosen], "rejected": turn(answer="No")[1:]}])
    row, ours = trainer.train_dataset[0], ConversationCollator(processor)([{"messages": [prompt, chosen]}])
    assert row["prompt_ids"] + row["chosen_ids"] == ours["input_ids"][0].tolist()


@pytest.mark.parametrize("texts", [["红 <|end_of_msg|>"], ["<|kimi_image_placeholder|>"], ["What is th", "is?"]])
def test_a_prompt_that_dpo_would_tokenise_differently_is_refused(processor, texts):
    example = preference() | {"images": pictures(1)}
    example["prompt"][0]["content"][1:] = [{"type": "text", "text": text} for text in texts]
    with pytest.raises(ValueError, match="cannot be copied as plain text"):
        DataCollatorForVisionPreference(processor)([example])


def test_a_model_that_learnt_plain_text_stops_where_it_was_taught_to(processor, tmp_path):
    arguments = SFTConfig(tmp_path, **ON_CPU | {"max_steps": 25}, learning_rate=3e-3, gradient_checkpointing=False)
    table, tokenizer = Dataset.from_list([{"text": "A blue zebra."}]), copy.deepcopy(processor.tokenizer)
    trainer = SFTTrainer(demo_model(), arguments, train_dataset=table, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    tuned = type(trainer.model).from_pretrained(tmp_path)
    for model in (trainer.model.eval(), tuned):
        ids = model.generate(**tokenizer("A blue", return_tensors="pt"), max_new_tokens=20, do_sample=False)
        assert tokenizer.decode(ids[0]) == "A blue zebra.<|end_of_msg|>"
    assert tuned.config.text_config.eos_token_id == demo_model().config.text_config.eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|end_of_msg|>") == tuned.generation_config.eos_token_id


def test_so_does_one_with_an_adapter_whose_files_name_no_end(processor):
    model, eos = demo_model(), processor.tokenizer.eos_token_id
    assert model.generate(torch.tensor([[65]]), sequence_bias=[[[eos], 1e4]], max_new_tokens=5).tolist() == [[65, eos]]


TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object", "properties": {}}}}]


def first_batch(name, processor, folder, rows, model=None, mixed="use_json", **settings):
    """As the trainer's own loader gives it, which drops the columns that TRL does not know."""
    arguments = getattr(trl, f"{name}Config")(folder, **ON_CPU, per_device_train_batch_size=len(rows), **settings)
    parts = {"train_dataset": Dataset.from_list(rows, on_mixed_types=mixed), "processing_class": processor}
    trainer = getattr(trl, f"{name}Trainer")(model or demo_model(), args=arguments, **parts, peft_config=LoraConfig())
    return trainer, next(iter(trainer.get_train_dataloader()))


def real_rows(batch):
    return sorted(
        ids[mask != 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    )


@pytest.mark.parametrize("layout", ["messages", "completion", "DPO", "KTO", "Reward"])
def test_a_record_with_images_keeps_its_tools_and_options(processor, tmp_path, layout):
    images, (prompt, answer) = pictures(1), as_parts(turn([None]))
    options = [{"tools": json.dumps(TOOLS), "chat_template_kwargs": {"thinking": x}} for x in (False, True)]
    options[1]["tools"] = None
    pair = {"prompt": [prompt], "chosen": [answer], "rejected": [answer]}
    row = {"messages": [prompt, answer]} if layout == "messages" else {"prompt": [prompt], "completion": [answer]}
    row = {"DPO": pair, "Reward": pair, "KTO": row | {"label": True}}.get(layout, row) | {"images": images}
    model = reward_model() if layout == "Reward" else None

    name = layout if layout[0].isupper() else "SFT"
    _, batch = first_batch(name, processor, tmp_path, [row | own for own in options], model, max_length=None)
    ours = ConversationCollator(processor)([record(images) | own for own in options] * (1 + ("chosen" in row)))
    assert real_rows(batch) == real_rows(ours)
    assert torch.equal(batch["pixel_values"], ours["pixel_values"])
    assert sum("zoom" in processor.decode(ids) for ids in real_rows(batch)) == len(ours["input_ids"]) // 2


def reward_model():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL_FOLDER, num_labels=1, dtype="float32")


@pytest.mark.parametrize("part", ["processor", "tokenizer", None])
def test_a_reward_model_sees_the_picture(processor, tmp_path, part):
    prompt, chosen = ({"role": role, "content": "This."} for role in ("user", "assistant"))
    pair = {"prompt": [prompt], "chosen": [chosen], "rejected": turn(answer="No")[1:], "margin": 0.5}
    given, losses = part and getattr(processor, part, processor), []
    for image in pictures(2):
        trainer, _ = first_batch("Reward", given, tmp_path, [pair | {"image": image}], reward_model())
        losses.append(torch.tensor(trainer.train().training_loss))
    assert error(*losses) > 1e-3


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_an_image_that_only_a_message_holds_is_refused_and_not_dropped(processor, tmp_path, name):
    (image,) = pictures(1)
    image.save(file := tmp_path / "a.png")
    prompt, answer = as_parts(turn([None]))
    prompt["content"][0]["image"] = str(file)
    row = {"chosen": [answer], "rejected": [answer]} if name in ("DPO", "Reward") else {"completion": [answer]}
    rows = [{"prompt": [prompt], **row, **({"label": True} if name == "KTO" else {})}] * 2
    with pytest.raises(ValueError, match="which TRL would drop"):
        first_batch(name, processor, tmp_path, rows, reward_model() if name == "Reward" else None)[0].train()


def test_an_answer_that_is_not_to_be_learnt_is_refused_and_not_taught(processor, tmp_path):
    question, answer = turn()
    with pytest.raises(ValueError, match="An answer has `weight`, and TRL would train on it"):
        first_batch("SFT", processor, tmp_path, [{"messages": [question, answer | {"weight": 0}, question, answer]}])


@pytest.mark.parametrize(("family", "name"), [("k25", "GRPO"), ("dots", "RLOO")])
def test_a_relatives_reward_function_gets_the_answer_without_the_reasoning(family, name, tmp_path, monkeypatch):
    def reward(completions, **_):
        seen.extend((turns[-1].get("reasoning_content"), turns[-1]["content"]) for turns in completions)
        return [0.0, 1.0]

    def generate(_, input_ids, **__):
        written = tokenizer(replies, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, written.input_ids], 1)

    tokenizer, seen = AutoTokenizer.from_pretrained(folder := write_whole(family, tmp_path / "model")), []
    replies = [f"Is it 4?</think>3{tokenizer.eos_token}", "The answer is 3, or perhaps it is rather"]  # the last is cut
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    monkeypatch.setattr(type(model), "generate", generate)
    settings = getattr(trl, f"{name}Config")(str(tmp_path), **ON_CPU, per_device_train_batch_size=2, num_generations=2)
    parts = {"train_dataset": Dataset.from_list([{"prompt": turn()[:1]}]), "processing_class": tokenizer}
    parts |= {"reward_funcs": reward, "peft_config": LoraConfig()}
    getattr(trl, f"{name}Trainer")(model, args=settings, **parts).train()
    assert seen == [("Is it 4?", "3"), (replies[1], "")]


@pytest.mark.parametrize("family", WRITE_RELEASE)
def test_so_it_is_with_a_relatives_tokenizer(family, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(WRITE_RELEASE[family](tmp_path))
    messages = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
    with pytest.raises(ValueError, match="which TRL would drop"):
        sft_trainer._tokenize(tokenizer, messages)


def test_trl_is_wrapped_whether_it_is_imported_before_or_after():
    check = "from trl.trainer import dpo_trainer as m; assert m.apply_chat_template.guards_kimi_hf"
    subprocess.run([sys.executable, "-c", f"import kimi_hf, sys; assert 'trl' not in sys.modules; {check}"], check=True)
    module = sys.modules[DPOTrainer.__module__]
    module.apply_chat_template = module.apply_chat_template.__wrapped__
    register()
    assert module.apply_chat_template.guards_kimi_hf
