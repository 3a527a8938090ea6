"""Going on from an adapter, LoRA's targets, and early stopping."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.training.samples import record, write_lines
from tests.training.test_steps import history, learnt


def test_a_run_goes_on_from_an_adapter_with_its_targets(finetune, refused, tmp_path):
    first = "--lora_targets", "o_proj", "w2", "--lora_experts", 2, "--use_rslora", "--learning_rate", 0.01
    assert finetune(*first, out="first")[0] == 0
    assert finetune("--adapter", "first", "--learning_rate", 1e-5)[0] == 0
    before, after = (load_file(tmp_path / x / "adapter_model.safetensors") for x in ("first", "out"))
    assert {key.split(".")[-3] for key in after} == {"o_proj", "w2"}
    assert all(0 < (after[key] - x).abs().max() < 2e-5 for key, x in before.items())  # one step of Adam
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["use_rslora"]
    assert "another --adapter" in refused("--learning_rate", 1e-5, "--max_steps", 2)
    assert "holds the --adapter" in refused("--adapter", "first/checkpoint-1", out="first")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--adapter . --lora_rank 4", "--adapter takes no --lora_rank"),
        ("--adapter . --full", "--full takes no"),
        ("--adapter .", "has no adapter_model.safetensors"),
        ("--lora_targets q_prj", "none of the linear modules: .*q_proj"),
        ("--lora_targets w1", "--lora_experts"),
        ("--lora_targets o_proj --lora_vision", "--lora_vision has no effect"),
        ("--early_stopping_patience 2", "needs an --eval_file"),
        ("--early_stopping_patience 2 --eval_share 0.5 --save_strategy no", "needs --save_strategy steps"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, words, cause):
    assert re.search(cause, refused(*words.split()))


def test_a_run_stops_early_with_its_best_weights_and_stays_stopped(finetune, tmp_path):
    write_lines(tmp_path / "train.jsonl", [record(answer="zzz zzz")])
    write_lines(tmp_path / "eval.jsonl", [record(answer="A red circle.")])
    words = "--eval_file eval.jsonl --eval_steps 1 --early_stopping_patience 2 --max_steps 40 --learning_rate 0.03"
    for _ in range(2):
        assert finetune(*words.split())[0] == 0
        losses = [entry["eval_loss"] for entry in history(tmp_path / "out") if "eval_loss" in entry]
        assert len(losses) == (best := losses.index(min(losses)) + 1) + 2
        assert torch.equal(learnt(tmp_path / "out"), learnt(tmp_path / "out" / f"checkpoint-{best}"))
