"""Each option of `kimi-hf finetune` is honoured, or refused before the load."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from kimi_hf import ConversationCollator, KimiK3Processor
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.support import OUTPUT_TOLERANCE
from tests.training.samples import demo_model, record, write_lines
from tests.training.test_steps import history

EVALUATING = "--eval_file train.jsonl"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--train-file=other.jsonl", "--train_file is given twice"),
        (f"{EVALUATING} {EVALUATING}", "--eval_file is given twice"),
        ("--config a.yaml --config b.yaml", "--config is given twice"),
        ("--eval_steps 1", "needs an --eval_file"),
        ("--eval_strategy epoch", "needs an --eval_file"),
        ("--eval_on_start", "needs an --eval_file"),
        ("--do_eval", "needs an --eval_file"),
        ("--lr_scheduler_type reduce_lr_on_plateau", "needs an --eval_file"),
        (f"{EVALUATING} --do_eval --do_train False", "no --do_train False"),
        (f"{EVALUATING} --eval_steps 1 --eval_strategy epoch", "--eval_steps has no effect"),
        (f"{EVALUATING} --metric_for_best_model accuracy", "must be loss"),
        ("--save_steps 1 --save_strategy epoch", "--save_steps has no effect"),
        ("--do_predict", "--do_predict"),
        ("--full --lora_rank 4", "--full takes no --lora_rank"),
        ("--max_steps 0", "must be positive"),
        ("--report_to comet_ml", "--report_to: .*comet"),
        ("--report_to nobody", "--report_to: nobody"),
        ("--report_to comet_ml --devices 2", "--report_to: .*comet"),
        ("--optim adamw_8bit", "--optim adamw_8bit: .*bitsandbytes"),
        ("--optim adamw_8bit --devices 2", "--optim adamw_8bit: .*bitsandbytes"),
        ("--lr_scheduler_type cosine_with_min_lr", "--lr_scheduler_type"),
        ("--train_sampling_strategy group_by_length", "group_by_length needs"),
        ("--train_sampling_strategy batch_rebalance", "batch_rebalance needs"),
        ("--dataloader_drop_last --per_device_train_batch_size 3", "would drop all"),
        ("--eval_use_gather_object --devices 2", "no --eval_use_gather_object, which sends pickles"),
        ('--accelerator_config {"dispatch_batches":true} --devices 2', "no `dispatch_batches`"),
        ("--dry_run --device_map fastest", "needs to be a device name"),
        ("--dry_run --device_map missing.json", "missing.json"),
        ("--dry_run --expert_cache lots", "expert_cache` is 'lots'"),
        ("--dry_run --expert_cache 8", "must hold two experts"),
        ("--dry_run --device_map cuda:99", "names the device 'cuda:99', and this host has"),
        ("--device_map cuda:99", "names the device 'cuda:99'"),
        ("--device_map meta", "names the device 'meta'"),
        ("--torch_compile_backend nonsense", "--torch_compile_backend .*NONSENSE"),
        ("--torch_compile_mode nonsense", "--torch_compile_mode: .*nonsense"),
        ("--activation_checkpointing_kwargs offload", "must be a JSON object"),
        ('--activation_checkpointing_kwargs {"of":true} --devices 2', "_kwargs: .*of"),
        ('--activation_checkpointing_kwargs {"every_n_layers":0}', "`every_n_layers` must be positive"),
        ('--accelerator_config {"gradient_accumulation_kwargs":{"steps":2}}', "--accelerator_config: .*steps"),
        ('--accelerator_config {"gradient_accumulation_kwargs":{"num_steps":2}}', "no `num_steps`"),
        ('--accelerator_config {"split_batches":true} --devices 2', "no `split_batches`"),
        ("--dataloader_num_workers -1", "must be 0 or more"),
        ("--dataloader_num_workers 1 --dataloader_prefetch_factor 0", "must be positive"),
        ("--dataloader_multiprocessing_context fork", "needs --dataloader_num_workers"),
        (f"{EVALUATING} --eval_accumulation_steps 0", "must be positive"),
        ("--seed 99999999999 --data_seed 1", "--seed must be from 0"),
        ("--label_smoothing_factor 10", "must be from 0 to 1"),
        ("--label_names answer", "--label_names does not apply"),
        ("--debug underflow_overflow", "does not apply"),
        ("--enable_jit_checkpoint", "does not apply"),
        ("--fsdp full_shard", "needs torchrun"),
        ("--use_liger_kernel", "does not apply"),
        ("--output_dir train.jsonl/out", "cannot be written to"),
        ("--output_dir new/inner --lora_experts 9", "no such layers"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, words, cause):
    assert re.search(cause, refused(*words.split()))


@pytest.mark.parametrize(("name", "text"), [("a.yaml", "seed: 1\nseed: 2"), ("a.json", '{"seed": 1, "seed": 2}')])
def test_a_file_of_options_has_each_once(refused, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "`seed` is given twice" in refused("--config", name)


def test_a_map_may_name_only_the_devices_of_this_host(finetune, refused, tmp_path):
    (tmp_path / "map.json").write_text('{"": "cpu", "language_model.lm_head": 99}')
    assert "names the device 99" in refused("--device_map", "map.json", "--dry_run")
    assert finetune("--device_map", "cpu", "--dry_run", loads=False)[0] == 0


def test_options_that_are_tried_before_the_load_may_be_right(finetune):
    words = '--activation_checkpointing_kwargs {"every_n_layers":2,"offload":true,"use_reentrant":false} --dry_run'
    words += ' --accelerator_config {"gradient_accumulation_kwargs":{"sync_each_batch":true}} --torch_compile'
    status, printed = finetune(*words.split(), loads=False)
    assert status == 0, printed


def test_a_file_of_options_reads_as_the_command_line_does(finetune, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.yaml").write_text("eval_file: ~/train.jsonl")
    assert "2 records are for evaluation" in finetune("--config=a.yaml", "--dry_run", loads=False)[1]


def test_options_that_trainer_would_pass_over_are_honoured(finetune, tmp_path):
    words = f"{EVALUATING} --eval_steps 1 --max_steps 2 --gradient_checkpointing False --label_smoothing_factor 0.1"
    assert finetune(*words.split())[0] == 0
    history = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [1, 2]
    assert not torch.load(tmp_path / "out" / "training_args.bin", weights_only=False).activation_checkpointing


@torch.no_grad()
def loss_of(records):
    collator = ConversationCollator(KimiK3Processor.from_pretrained(MODEL_FOLDER))
    return float(demo_model().eval()(**collator(records)).loss)


def test_the_evaluation_loss_is_the_mean_over_all_tokens_whatever_the_batch(finetune, tmp_path):
    write_lines(tmp_path / "eval.jsonl", records := [record(answer="Yes, " * count) for count in (1, 9, 3)])
    expected = loss_of(records)
    for out, more in enumerate(("--max_batch_tokens 1", "--per_device_eval_batch_size 2 --dataloader_drop_last")):
        assert finetune("--eval_file", "eval.jsonl", "--eval_on_start", *more.split(), out=out)[0] == 0
        assert history(tmp_path / str(out))[0]["eval_loss"] == pytest.approx(expected, rel=OUTPUT_TOLERANCE)


def test_a_run_of_an_earlier_release_keeps_the_loss_with_which_its_best_is_compared(finetune, tmp_path):
    write_lines(tmp_path / "eval.jsonl", records := [record(answer="Yes, " * count) for count in (1, 9)])
    words = "--eval_file", "eval.jsonl", "--eval_steps", 1, "--per_device_train_batch_size", 1, "--learning_rate", 0
    assert finetune(*words)[0] == 0
    file = tmp_path / "out" / "checkpoint-1" / "run_settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lenient": "True"}))
    assert finetune(*words, "--max_steps", 2)[0] == 0
    first, last = (entry["eval_loss"] for entry in history(tmp_path / "out") if "eval_loss" in entry)
    assert last == pytest.approx(sum(loss_of([x]) for x in records) / 2, rel=OUTPUT_TOLERANCE) != first


def test_a_run_of_an_earlier_release_resumes_with_its_accumulation(finetune, refused, tmp_path):
    words = "--per_device_train_batch_size", 1, "--max_steps"
    assert finetune(*words, 1)[0] == 0
    words = "--accelerator_config", '{"gradient_accumulation_kwargs":{"num_steps":2}}', *words, 2
    assert "no `num_steps`" in refused(*words)
    file = tmp_path / "out" / "checkpoint-1" / "run_settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lenient": "True"}))
    assert finetune(*words)[0] == 0
    assert (tmp_path / "out" / "checkpoint-2").is_dir()


def test_experts_that_were_to_be_trained_are_not_offloaded_and_frozen(refused, monkeypatch):
    monkeypatch.setattr("kimi_hf.FinetuningSetup._plan", lambda *_: SimpleNamespace(places={"experts": "cpu"}))
    assert "offloaded ones cannot be trained" in refused("--full", "--expand_experts")
