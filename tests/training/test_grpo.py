"""`--method grpo`, and its rewards."""

import shutil

import pytest
import torch

from kimi_hf.training.rewards import exact_answer
from tests.training.samples import pictures, turn, write_lines
from tests.training.test_steps import history, learnt

REWARDS = """
def by_place(completions, level, answer, prompts, **_):
    assert {*zip(level, answer)} <= {("easy", 3), ("hard", "A shape.")}
    assert all(prompt[-1]["role"] == "user" for prompt in prompts)
    return [float(place % 2) for place in range(len(completions))]

def _strict(completions): ...
"""
ROWS = [{"Question": "1 + 2?", "Answer": 3, "level": "easy"}, {"messages": turn(["a.png"]), "level": "hard"}]


@pytest.mark.parametrize(
    ("said", "right", "reward"),
    [
        (r"Not \boxed{3} but $\boxed{\frac{1}{2}}$.", 0.5, 1),
        ("So the answer is: **1,000**.", "It takes 10 * 100.\n#### 1000", 1),
        ("<answer>\nA  Zebra\n</answer>", ["horse", "a zebra."], 1),
        ("答案是 -7。", -7, 1),
        ("13", 3, 0),
        ("3 or 4", 3, 0),
        ("1,5", 15, 0),
        ("1/0", "2/0", 0),
        ("", ".", 0),
    ],
)
def test_the_exact_answer(said, right, reward):
    assert exact_answer([[{"content": said, "reasoning_content": str(right)}]], [right]) == [reward]


@pytest.fixture
def words(finetune, tmp_path):
    pictures(1)[0].save(tmp_path / "a.png")
    write_lines(tmp_path / "train.jsonl", ROWS)
    (tmp_path / "rewards.py").write_text(REWARDS)
    return "--method", "grpo", "--num_generations", 2, "--max_completion_length", 6, "--thinking", False


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("", ":1: The record has `level`, which training would leave out"),
        ("--reward_funcs rewards.py --ignore_columns answer", ":1: The record has no `answer`"),
        ("--reward_funcs rewards.py:other", "no function other"),
        ("--reward_funcs rewards.py:_strict", "must take `**kwargs`"),
        ("--reward_funcs rewards.py --reward_weights 1 2", "a number for each of by_place"),
        ("--reward_funcs rewards.py --per_device_train_batch_size 6", "fill no batch of 6"),
        ("--reward_funcs rewards.py --max_length 5", "The prompt has more than 5 tokens"),
        ("--use_vllm", "takes no --use_vllm"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, words, more, cause):
    assert cause in refused(*words, *more.split())


@pytest.mark.slow
def test_prompts_with_and_without_pictures_train_evaluate_and_resume(finetune, words, tmp_path):
    words += "--reward_funcs", "rewards.py", "--temperature", 3, "--max_steps", 3, "--save_steps", 2, "--beta", 0.1
    words += "--num_train_epochs", 100, "--max_batch_tokens", 1, "--learning_rate", 1e-3, "--logging_steps", 1
    status, printed = finetune(*words, "--eval_file", "train.jsonl", "--eval_steps", 3, out="whole")
    assert (status, "4 completions for 2 prompt(s), and trains on 1 at a time" in printed) == (0, True), printed
    first, _, last, evaluated, _ = history(tmp_path / "whole")
    assert first["kl"] == pytest.approx(0, abs=1e-7) != last["kl"]  # so the reference has seen the same pictures
    assert evaluated["eval_reward"] == 0.5
    shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "out" / "checkpoint-2")
    assert finetune(*words)[0] == 0
    assert torch.equal(learnt(tmp_path / "out"), learnt(tmp_path / "whole"))
