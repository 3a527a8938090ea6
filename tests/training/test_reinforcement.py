"""TRL's trainers for rewards, preferences and distillation, as they come, and the scripts that use them."""

import runpy

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.ascend import stand_in_graphs
from tests.serving.servers import PICTURES, described
from tests.support import OUTPUT_TOLERANCE, ROOT, error
from tests.training.samples import demo_model, pictures
from tests.training.test_trl import ON_CPU

pytestmark = pytest.mark.slow
ASKED = [{"role": "user", "content": "What is in the picture?"}]
QUIET = ON_CPU | {"logging_strategy": "no", "gradient_checkpointing": False}


def answer(text):
    return [{"role": "assistant", "content": text}]


def make(name, processor, folder, rows, parts=None, model=None, **settings):
    torch.manual_seed(0)
    arguments = getattr(trl, f"{name}Config")(str(folder), **QUIET | {"per_device_train_batch_size": 4} | settings)
    parts = {"peft_config": LoraConfig(init_lora_weights=False)} | (parts or {})
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": processor}
    return getattr(trl, f"{name}Trainer")(model or demo_model(), args=arguments, **data, **parts)


def test_grpo_raises_a_reward_that_depends_on_the_picture_and_trains_on_its_own_ids(processor, tmp_path):
    def describes(completions, right, **_):
        rewards.append([float(turns[-1]["content"] == x) for turns, x in zip(completions, right, strict=True)])
        return rewards[-1]

    # A temperature at which the model is often wrong leaves it something to learn.
    rows = [{"prompt": ASKED, "images": [x.image], "right": described(x)} for x in PICTURES[:4]]
    parts = {
        "reward_funcs": describes,
        "peft_config": LoraConfig(target_modules="all-linear", modules_to_save=["norm"]),
    }
    settings = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 12}
    settings |= {
        "temperature": 2.0,
        "max_steps": 28,
        "learning_rate": 1e-2,
        "chat_template_kwargs": {"thinking": False},
    }
    trainer, rewards, sequences = make("GRPO", processor, tmp_path, rows, parts, **settings), [], []
    base, generate = trainer.model.get_base_model(), trainer.model.get_base_model().generate

    def watched(*arguments, **options):
        sequences.append(generate(*arguments, **options))
        return sequences[-1]

    def check(_, arguments, options):
        if torch.is_grad_enabled():
            made = {tuple(row) for row in sequences[-1][:, : options["input_ids"].shape[1]].tolist()}
            assert {tuple(row) for row in options["input_ids"].tolist()} == made
            checked.append(options["pixel_values"])

    base.generate, checked = watched, []
    trainer.model.register_forward_pre_hook(check, with_kwargs=True)
    trainer.train()
    assert len(checked) == len(rewards) == 28
    first, last = (torch.tensor(steps).mean() for steps in (rewards[:8], rewards[-8:]))
    assert last - first > 3 * (2 * 0.25 / 256) ** 0.5  # three standard errors, for 256 replies each


@pytest.mark.parametrize("checkpointing", [False, True])
def test_generation_replays_graphs_with_the_adapter_as_it_is_at_each_step(processor, tmp_path, checkpointing):
    settings = {"num_generations": 4, "max_completion_length": 8, "max_steps": 2, "learning_rate": 0.05}
    settings |= {"gradient_checkpointing": checkpointing, "generation_kwargs": {"min_new_tokens": 8}}
    rows, parts = [{"prompt": ASKED, "images": pictures(1)}], {"reward_funcs": lambda **_: [0.0, 1.0, 2.0, 3.0]}
    trainer, found = make("GRPO", processor, tmp_path, rows, parts, **settings, temperature=2.0), []
    base, generate = trainer.model.get_base_model(), trainer.model.get_base_model().generate

    def watched(**options):
        before, state = stand_in_graphs.counts["replays"], torch.get_rng_state()
        ids = generate(**options)
        assert stand_in_graphs.counts["replays"] > before
        for capture in (True, False):
            torch.set_rng_state(state)
            found.append(generate(**options, capture=capture, output_logits=True, return_dict_in_generate=True).logits)
        return ids

    base.generate = watched
    with stand_in_graphs.graphs_on_cpu():
        trainer.train()
    first, first_eager, second, second_eager = map(torch.stack, found)
    assert max(error(first, first_eager), error(second, second_eager)) < OUTPUT_TOLERANCE < error(second[0], first[0])


def look(x: int) -> str:
    """Looks.

    Args:
        x: where
    """
    return "red"


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "Distillation", "KTO"])
def test_the_picture_changes_what_is_learnt(name, processor, tmp_path):
    def by_place(completions, **_):
        assert not any("<|" in turns[-1]["content"] for turns in completions)
        return [float(index) for index in range(len(completions))]

    def gradient(seed):
        rows = [{"prompt": ASKED, "images": pictures(1, seed + index)} for index in range(4)]
        settings, parts = {"max_completion_length": 30}, {"teacher_model": demo_model()}
        if name == "KTO":
            rows = [row | {"completion": answer("A cat."), "label": bool(i % 2)} for i, row in enumerate(rows)]
            settings, parts = {}, {}
        elif name != "Distillation":
            settings["num_generations"] = 2
            parts = {"reward_funcs": by_place} | ({"tools": [look]} if name == "GRPO" else {})
        trainer = make(name, processor, tmp_path, rows, parts, **settings, logging_strategy="steps", logging_steps=1)
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    assert 0 < gradient(0) == gradient(0) != pytest.approx(gradient(4), rel=1e-3)


def test_the_preference_changes_a_reward_models_loss(processor, tmp_path):
    def loss(chosen, rejected):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(MODEL_FOLDER, num_labels=1, dtype="float32")
        rows = [{"prompt": ASKED, "chosen": answer(chosen), "rejected": answer(rejected)}]
        parts = {"peft_config": LoraConfig(task_type="SEQ_CLS")}
        return torch.tensor(make("Reward", processor.tokenizer, tmp_path, rows, parts, model).train().training_loss)

    one, other = loss("A cat.", "No"), loss("No", "A cat.")
    assert abs(one - other) > 1e-3
    assert (-one).exp() + (-other).exp() == pytest.approx(1, abs=1e-4)  # the chances of the two orders


@pytest.mark.parametrize("script", ["dpo", "grpo"])
def test_the_scripts_train_from_parquet(script, tmp_path):
    row = {"prompt": ASKED, "images": pictures(1), "answer": "e", "chosen": answer("A cat."), "rejected": answer("No")}
    Dataset.from_list([row] * 2).to_parquet(file := tmp_path / "data.parquet")
    settings = QUIET | ({"max_completion_length": 30, "temperature": 2.0} if script == "grpo" else {})
    main = runpy.run_path(str(ROOT / "examples" / f"{script}.py"))["main"]
    assert main(str(MODEL_FOLDER), str(file), str(tmp_path / "out"), **settings).state.global_step == 1
    assert (tmp_path / "out" / "adapter_model.safetensors").is_file()
