"""Each method on gloo ranks, with its default of filled batches, against one process."""

import itertools
import os
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from kimi_hf.cli.finetune_trainer import start
from kimi_hf.training import grpo  # noqa: F401 - once, for all the forks
from tests.distributed.ranks import checked, run_on_ranks
from tests.distributed.tuning import write_model, write_records
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error
from tests.training.samples import write_lines
from tests.training.test_steps import LINEAR, history, learnt

pytestmark = pytest.mark.slow
REWARD = """
import os

def by_first_token(completion_ids, **_):
    assert os.environ.get("RANK", "0") == "0"
    return [float(ids[0]) for ids in completion_ids]
"""
FROM_FIRST = "--adapter", "{}/first"
OPTIONS = {
    "sft": ("--lora_experts", "all", "--lora_rank", 2),
    "dpo": (*FROM_FIRST, "--eval_file", "{}/three.jsonl", "--per_device_eval_batch_size", 2, "--eval_steps", 2),
    "kto": ("--lora_experts", "all", "--lora_rank", 2),
    "grpo": (*FROM_FIRST, "--num_generations", 2, "--max_completion_length", 3, "--beta", 0.1),
}
OPTIONS["grpo"] += "--reward_funcs", "{}/rewards.py", "--num_train_epochs", 50
OPTIONS["grpo"] += "--max_batch_tokens", 1  # a step's completions then take several batches, as at the real size
OPTIONS["grpo"] += "--eval_file", "{}/grpo.jsonl", "--per_device_eval_batch_size", 6, "--eval_steps", 2
OPTIONS["grpo"] += "--scale_rewards", "batch"  # whose deviation would change if each rank's copy of a reward counted
RUNS = [(2, "dpo"), (2, "kto"), (2, "grpo"), (4, "sft")]
# On ranks, each has batches of its own. Five records leave one rank without a last batch, or with a short one.
EVALUATIONS = {
    "sft filled": ("sft", 4, ("--max_batch_tokens", 100), ("--max_batch_tokens", 400)),
    "sft pairs": ("sft", 4, ("--tp_size", 2, "--per_device_eval_batch_size", 2), ()),
    "dpo": ("dpo", 2, (), ("--max_batch_tokens", 900)),
    "dpo pairs": ("dpo", 2, ("--per_device_eval_batch_size", 2), ()),
    "kto": ("kto", 2, ("--per_device_eval_batch_size", 3), ("--per_device_eval_batch_size", 3)),
    "sft compiled": ("sft", 2, ("--torch_compile_backend", "eager"), ()),
}


def run(folder, words):
    watching = patch.object(dist, "all_gather_object", wraps=dist.all_gather_object)
    clock = patch("kimi_hf.training.progress.time", perf_counter=itertools.count().__next__)  # a step takes 1 s
    with clock, patch.dict(os.environ), patch.object(dist, "destroy_process_group"), watching as pickles:
        start([str(word).replace("{}", str(folder)) for word in words], "")
    assert not pickles.called


def evaluate(folder, method, output, *words):
    """After one step on copies of one record, which is the same in every layout."""
    words += "--model", "{}/to tune", "--train_file", f"{{}}/one {method}.jsonl", "--train_weights", 6
    words += "--eval_file", f"{{}}/five {method}.jsonl", "--output_dir", folder / output, "--save_strategy", "no"
    run(folder, (*words, *LINEAR, *FROM_FIRST, "--method", method, "--dtype", "float32", "--max_steps", 1))


def tune(folder, method, output, size=1):
    files = "--model", folder / "to tune", "--train_file", folder / f"{method}.jsonl", "--output_dir", folder / output
    words = *files, *LINEAR, "--method", method, "--dtype", "float32", "--max_batch_tokens", 200, *OPTIONS[method]
    words += "--max_steps", 2, "--save_steps", 1, "--thinking", False, "--tp_size", size, "--ep_size", size
    words += "--sequence_parallel", size == 2  # as under --devices. Four ranks cannot divide the heads.
    run(folder, words)


def whole_and_resumed(folder, method, size):
    tune(folder, method, f"{method} ranks", size)
    if dist.get_rank() == 0:
        shutil.copytree(folder / f"{method} ranks" / "checkpoint-1", folder / f"{method} resumed" / "checkpoint-1")
    dist.barrier()
    tune(folder, method, f"{method} resumed", size)


def scenarios(size, folder):
    for method in (method for ranks, method in RUNS if ranks == size):
        yield method, partial(whole_and_resumed, folder, method, size)
    for name, (method, ranks, words, _) in EVALUATIONS.items():
        if ranks == size:
            yield f"evaluated {name}", partial(evaluate, folder, method, f"evaluated {name}", "--ep_size", size, *words)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("methods"))
    write_records(folder)
    (folder / "train.jsonl").rename(folder / "sft.jsonl")
    asked = [{"prompt": f"Is it {index}?", "images": [f"{index // 2}.png"] * (index % 2)} for index in range(4)]
    write_lines(folder / "dpo.jsonl", pairs := [x | {"chosen": "Yes", "rejected": "No, no"} for x in asked])
    write_lines(folder / "three.jsonl", pairs[:3])  # whose last batch is short
    write_lines(folder / "kto.jsonl", [x | {"completion": "Yes" * n, "label": n < 3} for n, x in enumerate(asked, 1)])
    write_lines(folder / "grpo.jsonl", asked)
    five = [{"prompt": f"Is it {count}?", "completion": "Yes, " * count**2} for count in range(1, 6)]
    for method, rows in {
        "sft": five,
        "dpo": [{"prompt": x["prompt"], "chosen": x["completion"], "rejected": "No"} for x in five],
        "kto": [x | {"label": place % 2} for place, x in enumerate(five)],
    }.items():
        write_lines(folder / f"one {method}.jsonl", rows[1:2])
        write_lines(folder / f"five {method}.jsonl", rows)
    (folder / "rewards.py").write_text(REWARD)
    tune(folder, "sft", "first")
    return folder, run_on_ranks(scenarios, (2, 4), folder)


@pytest.mark.parametrize(("size", "method"), RUNS)
def test_ranks_give_one_processs_weights_and_resume(ran, size, method):
    folder, results = ran
    checked(results[size][method])
    tune(folder, method, method)
    before = learnt(folder / "first") if "--adapter" in OPTIONS[method] else 0
    one, ranks, resumed = (learnt(folder / f"{method}{name}") - before for name in ("", " ranks", " resumed"))
    assert one.any()
    assert error(ranks, one) < GRADIENT_TOLERANCE
    assert torch.equal(resumed, ranks)
    for alone, shared in zip(history(folder / method), history(folder / f"{method} ranks"), strict=True):
        for key in alone.keys() & {"tokens_per_second", "num_tokens"}:
            assert shared[key] == alone[key]
        assert shared.get("eval_loss", 0) == pytest.approx(alone.get("eval_loss", 0), rel=OUTPUT_TOLERANCE)
        assert shared.get("eval_reward") == alone.get("eval_reward")


@pytest.mark.parametrize("name", EVALUATIONS)
def test_ranks_with_batches_of_their_own_evaluate_as_one_process(ran, name):
    (folder, results), (method, size, _, words) = ran, EVALUATIONS[name]
    checked(results[size][f"evaluated {name}"])
    evaluate(folder, method, f"alone {name}", *words)
    alone, shared = (history(folder / f"{run} {name}")[1] for run in ("alone", "evaluated"))
    figures = {"sft": (), "dpo": ("rewards/accuracies", "logps/chosen"), "kto": ("logps/chosen", "logps/rejected")}
    for figure in ("loss", *figures[method]):
        assert shared[f"eval_{figure}"] == pytest.approx(alone[f"eval_{figure}"], rel=OUTPUT_TOLERANCE), figure
