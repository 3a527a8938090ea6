"""`--method grpo`, and its rewards."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from kimi_hf import KimiK3ForConditionalGeneration
from kimi_hf.training.rewards import exact_answer, with_unanswered_last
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
        ("**Answer:**\n\n42", 42, 1),
        (r"\boxed{\left(1, x + 2\right)}", "(1,x+2)", 1),
        (r"\boxed{\text{B}}", "<think>The answer is A? No.</think>B", 1),
        (r"\boxed{\$1{,}000}", [{"role": "assistant", "content": "1000"}], 1),
        (r"\boxed{1\frac{1}{2}}", 5.5, 0),
        ("The answer is\n<answer>\n42\n</answer>", 42, 1),
        ("1 3", 13, 0),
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
        ("--temperature 0", "must be above 0"),
        ("--top_p 95", "--top_p must be from 0 to 1"),
        ("--min_p -1", "--min_p must be from 0 to 1"),
        ("--repetition_penalty 0", "--repetition_penalty must be above 0"),
        ("--scale_rewards false", "no --scale_rewards false for this method, only group"),
        ("--cast_lm_head_to_fp32", "takes no --cast_lm_head_to_fp32"),
        ("--generation_kwargs greedy", "must be a JSON object"),
        ('--generation_kwargs {"num_beams":2}', "takes no `num_beams`, only bad_words_ids"),
        ('--generation_kwargs {"temperature":0}', "Give --temperature"),
        ('--generation_kwargs {"bad_words_ids":[1]} --devices 2', "a bad `bad_words_ids`"),
        ('--generation_kwargs {"bad_words_ids":[[9999999]]}', "a bad `bad_words_ids`"),
        ('--generation_kwargs {"forced_eos_token_id":9999999}', "a bad `forced_eos_token_id`"),
        ("--num_iterations 0", "must be 1 or more"),
        ("--steps_per_generation 0", "must be 1 or more"),
        ("--top_entropy_quantile -1", "must be from 0 to 1"),
        ("--loss_type sapo --sapo_temperature_neg 0", "must be above 0"),
        ("--dataloader_drop_last", "takes no --dataloader_drop_last"),
        ("--use_vllm", "takes no --use_vllm"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, words, more, cause):
    assert cause in refused(*words, *more.split())


@pytest.mark.parametrize("answer", [{"value": 3}, " ", [[3]]])
def test_an_answer_that_nothing_would_match_is_refused(refused, words, tmp_path, answer):
    write_lines(tmp_path / "train.jsonl", [{"question": "1 + 2?", "answer": answer}])
    assert "exact_answer needs a text or a number" in refused(*words)


def test_generation_kwargs_reach_the_completions(finetune, words, tmp_path):
    reward = "def forced(completion_ids, level, **_):\n    return [float(x[-1] == 7) for x in completion_ids]"
    (tmp_path / "rewards.py").write_text(reward)
    rules = '{"forced_eos_token_id": 7, "min_new_tokens": 5, "bad_words_ids": [[8]]}'
    assert finetune(*words, "--reward_funcs", "rewards.py", "--generation_kwargs", rules, "--logging_steps", 1)[0] == 0
    assert history(tmp_path / "out")[0]["reward"] == 1


def test_an_error_in_a_reward_function_names_its_line(finetune, words, tmp_path):
    (tmp_path / "rewards.py").write_text("def broken(completions, level, **_):\n    return {}['text']")
    assert "rewards.py:2: KeyError: 'text'" in finetune(*words, "--reward_funcs", "rewards.py")[1]


def test_completions_with_no_answer_come_last_in_their_group():
    rewards = torch.tensor([[1, 0], [0, 2], [torch.nan, 1], [-1, 3], [1, 1], [2, 0], [3, 1], [4, 0]])
    lowered = with_unanswered_last(rewards, torch.tensor([1, -1]), [False, True, True, *[False] * 5], group=4)
    rewards[0] = rewards[1]
    torch.testing.assert_close(lowered, rewards, rtol=0, atol=0, equal_nan=True)


def test_reasoning_that_is_cut_off_is_not_taught_as_brevity(finetune, refused, words, tmp_path, monkeypatch, processor):
    def generate_batch(_, prompts, **__):
        chat = [{"role": "user", "content": "?"}]
        start = len(processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        chats = ([*chat, {"role": "assistant", "reasoning_content": x, "content": "Three"}] for x in ("Hm", "Hm " * 40))
        ids = (processor.tokenizer.apply_chat_template(x)["input_ids"][start : start + 40] for x in chats)
        return {at: SimpleNamespace(error=None, generated_tokens=x) for at, x in enumerate(ids)}

    monkeypatch.setattr(KimiK3ForConditionalGeneration, "generate_batch", generate_batch)
    brief = "def brief(completions, level, **_):\n    return [-len(x[-1]['content']) for x in completions]"
    (tmp_path / "rewards.py").write_text(brief)
    words += "--reward_funcs", "rewards.py", "--thinking", True, "--max_completion_length", 40, "--logging_steps", 1
    assert finetune(*words)[0] == 0
    step = history(tmp_path / "out")[0]
    assert (step["completions/clipped_ratio"], step["reward"]) == (0.5, -len("Three"))
    assert torch.load(tmp_path / "out" / "training_args.bin", weights_only=False).save_steps == 10
    assert "another --reward_weights" in refused(*words, "--reward_weights", 2)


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
