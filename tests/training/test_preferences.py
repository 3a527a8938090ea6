"""`--method dpo` and `kto`."""

import math
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
from trl.trainer.kto_trainer import DataCollatorForVisionUnpairedPreference

from kimi_hf.training.data import Reading, open_conversations
from kimi_hf.training.preferences import LabelCollator, PairCollator
from kimi_hf.training.trl_trainers import METRICS
from tests.support import GRADIENT_TOLERANCE, error
from tests.training.samples import demo_model, pictures, write_lines
from tests.training.test_layouts import said, shared, valued
from tests.training.test_steps import LINEAR, history, learnt

ASKED, YES, NO = (said(*x)["messages"] for x in (["u:Hi", "a:Hm", "u:Well?"], ["a:Yes"], ["a:No, no"]))
EARLIER, SHARED = {"history": [["Hi", "Hm"]]}, shared("human:Hi", "gpt:Hm", "human:Well?")
VALUED = [valued(x["role"], float(x["role"] != "user"), text=x["content"]) for x in (*ASKED, *YES, *NO)]
PAIR = {"prompt": ASKED, "chosen": YES, "rejected": NO}
PAIRS = {
    "implicit prompt": {"chosen": ASKED + YES, "rejected": ASKED + NO},
    "ultrafeedback": {"prompt": "Hi", "chosen": ASKED + YES, "rejected": ASKED + NO, "messages": ASKED + YES}
    | {"score_chosen": 8.0, "score_rejected": 1.0},
    "strings": {"Prompt": "Well?", "Chosen": "Yes", "Rejected": "No, no", **EARLIER},
    "alpaca": {"instruction": "Well?", "input": "", "chosen": "Yes", "rejected": "No, no", **EARLIER},
    "sharegpt": SHARED | {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No, no"}},
    "values": {"chosen_messages": VALUED[:4], "rejected_messages": VALUED[:3] + VALUED[4:]},
    "swift": {"messages": ASKED + YES, "rejected_response": "No, no"},
    "swift whole": {"messages": ASKED + YES, "rejected_messages": ASKED + NO},
    "swift query": {"query": "Well?", "response": "Yes", "rejected_response": "No, no", **EARLIER},
}


def batch_of(collator, folder, records):
    file = write_lines(folder / "a.jsonl", records)
    data = open_conversations(file, None, "train", reading=Reading(example=collator._read_example))
    data.check("a", collator)
    return collator(data)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], torch.as_tensor(expected[key])) for key in expected)


@pytest.mark.parametrize("name", PAIRS)
def test_each_layout_gives_the_same_pair(processor, tmp_path, name):
    assert_same(*(batch_of(PairCollator(processor), tmp_path, [x]) for x in (PAIRS[name], PAIR)))


def test_batches_with_pictures_are_those_of_trl(processor, tmp_path):
    for index, picture in enumerate(images := pictures(2)):
        picture.save(tmp_path / f"{index}.png")
    labelled = [
        {"prompt": ASKED, "completion": YES, "label": True},
        {"prompt": ASKED, "completion": NO, "label": False},
    ]
    for ours, theirs, rows in (
        (PairCollator, DataCollatorForVisionPreference, [PAIR, PAIR | {"chosen": NO, "rejected": YES}]),
        (LabelCollator, DataCollatorForVisionUnpairedPreference, labelled),
    ):
        actual = batch_of(ours(processor), tmp_path, [x | {"images": [f"{at}.png"]} for at, x in enumerate(rows)])
        assert_same(actual, theirs(processor)([x | {"images": [y]} for x, y in zip(rows, images, strict=True)]))


def test_labels_are_read_in_each_layout(processor, tmp_path):
    rows = [shared("human:Hi", "gpt:Hm", "human:Well?", "gpt:Yes", kto_tag=True), {"messages": ASKED + NO, "label": 0}]
    wanted = [{"prompt": ASKED, "completion": x, "label": x == YES} for x in (YES, NO)]
    assert_same(*(batch_of(LabelCollator(processor), tmp_path, x) for x in (rows, wanted)))


def test_only_a_bad_answer_may_be_malformed(processor, tmp_path):
    broken = [{"role": "assistant", "content": "", "tool_calls": [{"name": "a", "arguments": "{"}]}]
    batch_of(PairCollator(processor), tmp_path, [PAIR | {"rejected": broken}])
    batch_of(LabelCollator(processor), tmp_path, [{"prompt": ASKED, "completion": broken, "label": False}])
    with pytest.raises(ValueError, match="not a JSON object"):
        batch_of(PairCollator(processor), tmp_path, [PAIR | {"chosen": broken}])


def test_both_answers_follow_one_prompt_though_only_one_has_reasoning(processor, tmp_path):
    batch = batch_of(PairCollator(processor), tmp_path, [PAIR | {"chosen": [YES[0] | {"reasoning_content": "So"}]}])
    chosen, rejected = batch["input_ids"][:, : batch["completion_mask"][0].argmax()]
    assert torch.equal(chosen, rejected)


@pytest.mark.parametrize(
    ("words", "row", "cause"),
    [
        ("dpo", PAIR | {"rejected": YES}, ":1: `chosen` and `rejected` are the same"),
        ("dpo", PAIR | {"rejected": ""}, "`rejected` is missing or empty"),
        ("dpo", {"chosen": "Yes", "rejected": "No"}, "no `prompt`"),
        ("dpo", PAIR | {"context": "It rains today."}, "`context`, which training would leave out"),
        ("dpo", {"messages": ASKED + YES, "label": True}, "use --method kto"),
        ("dpo", {"messages": ASKED + YES, "chosen": "Yes", "rejected": "No"}, "prompt ends with an answer"),
        ("kto", PAIR, "use --method dpo"),
        ("kto --per_device_train_batch_size 1", PAIR, "must be 2 or more"),
        ("dpo --full", PAIR, "takes no --full"),
        ("dpo --loss_type sigmod", PAIR, "no --loss_type sigmod"),
        ("dpo --f_divergence_type js", PAIR, "only reverse_kl, forward_kl, js_divergence"),
        ("dpo --f_divergence_type forward_kl --loss_type ipo aot", PAIR, "aot takes no --f_divergence_type"),
        ("dpo --loss_type exo_pair", PAIR, "--label_smoothing above 0"),
        ("dpo --loss_type udpo --label_smoothing 0.5", PAIR, "below 0.5"),
        ("dpo --loss_type aot --use_weighting", PAIR, "takes no --use_weighting"),
        ("dpo --beta 0 --loss_type ipo", PAIR, "--beta must be above 0"),
        ("dpo --loss_type discopop --discopop_tau 0", PAIR, "--discopop_tau must be above 0"),
        ("dpo --metric_for_best_model accuracy", PAIR, "must be one of loss, rewards/chosen"),
        ("kto --metric_for_best_model rewards/accuracies", PAIR, "must be one of loss, rewards/chosen"),
        ("dpo --activation_offloading", PAIR, "needs an accelerator"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, tmp_path, words, row, cause):
    write_lines(tmp_path / "train.jsonl", [row])
    assert cause in refused("--method", *words.split())


def test_an_adapter_of_the_head_is_refused_before_the_load(refused, tmp_path):
    write_lines(tmp_path / "train.jsonl", [PAIR])
    model = get_peft_model(demo_model(), LoraConfig(target_modules=["lm_head"]))
    model.save_pretrained(tmp_path / "first", save_embedding_layers=False)
    for method in ("dpo", "grpo"):
        assert "adapts `lm_head`" in refused("--method", method, "--adapter", "first")


@pytest.mark.parametrize(("method", "metrics"), METRICS.items())
def test_each_metric_that_may_choose_the_best_is_evaluated(finetune, tmp_path, method, metrics):
    labelled = [{"messages": ASKED + YES, "label": label} for label in (True, False)]
    write_lines(tmp_path / "train.jsonl", [PAIR] if method == "dpo" else labelled)
    words = "--method", method, "--eval_file", "train.jsonl", "--metric_for_best_model", f"eval_{metrics[-1]}"
    assert finetune(*words)[0] == 0
    assert {f"eval_{name}" for name in metrics} <= history(tmp_path / "out")[0].keys()


def test_a_filled_step_of_pairs_trains_as_they_do_one_by_one(finetune, tmp_path):
    write_lines(tmp_path / "train.jsonl", [PAIR, {"prompt": "Red?", "chosen": "It is red.", "rejected": "No"}])
    assert finetune("--method", "dpo", *LINEAR, "--max_batch_tokens", 9000, out="filled")[0] == 0
    one_by_one = "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2
    assert finetune("--method", "dpo", *LINEAR, *one_by_one, out="apart")[0] == 0
    assert error(learnt(tmp_path / "filled"), learnt(tmp_path / "apart")) < GRADIENT_TOLERANCE


@pytest.mark.parametrize(("method", "even"), [("dpo", math.log(2)), pytest.param("kto", 0.5, marks=pytest.mark.slow)])
def test_the_reference_is_the_adapter_that_the_run_began_from_also_after_resuming(finetune, tmp_path, method, even):
    assert finetune("--learning_rate", 0.02, out="first")[0] == 0
    labelled = [{"prompt": ASKED, "completion": x, "label": x == YES} for x in (YES, NO)]
    write_lines(tmp_path / "train.jsonl", [PAIR] if method == "dpo" else labelled)
    words = f"--method {method} --adapter first --max_steps 2 --save_steps 1 --logging_steps 1 --learning_rate 1e-3"
    assert finetune(*words.split(), "--eval_file", "train.jsonl", out="whole")[0] == 0
    first, second = (entry for entry in history(tmp_path / "whole") if "loss" in entry)
    assert first["loss"] == pytest.approx(even, abs=1e-5)
    assert second["rewards/chosen"] > 0 > second["rewards/rejected"]
    shutil.copytree(tmp_path / "whole" / "checkpoint-1", tmp_path / "out" / "checkpoint-1")
    assert finetune(*words.split())[0] == 0
    assert torch.equal(learnt(tmp_path / "out"), learnt(tmp_path / "whole"))
    assert not [*tmp_path.rglob("ref")]
