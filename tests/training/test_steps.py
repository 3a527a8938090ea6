"""Batches are filled by tokens, and a filled one trains as its records do one by one."""

import io
import json
import re
import shutil
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kimi_hf import ConversationCollator, read_conversations
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.training.collator import BatchShape
from kimi_hf.training.steps import Batches, fastest_tokens
from tests.ascend.stand_in import run_on_stand_ins
from tests.support import GRADIENT_TOLERANCE, error
from tests.training.samples import joined, pictures, record, write_lines

# Adam would hide a gradient of the wrong size, but for an epsilon that is larger than the gradients.
LINEAR = "--adam_epsilon", 1, "--learning_rate", 0.5, "--max_grad_norm", 0, "--logging_steps", 1


def history(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"]


def learnt(folder):
    return joined({key: x for key, x in load_file(folder / "adapter_model.safetensors").items() if ".lora_B" in key})


@pytest.fixture
def mixed(finetune, tmp_path):
    for index, picture in enumerate(pictures(2)):
        picture.save(tmp_path / f"{index}.png")
    records = [record(["0.png"]), record(answer="No, " * 9), record(["1.png", "0.png"]), {"text": "A red zebra."}]
    return write_lines(tmp_path / "train.jsonl", records)


def test_a_filled_step_has_the_loss_and_gradients_of_its_records_one_by_one(finetune, mixed, tmp_path):
    assert "filled up to 9,000 tokens" in finetune(*LINEAR, "--max_batch_tokens", 9000, out="filled")[1]
    one_by_one = "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 4
    assert "filled" not in finetune(*LINEAR, *one_by_one, out="apart")[1]
    filled, apart = (history(tmp_path / name)[0] for name in ("filled", "apart"))
    assert (filled["epoch"], filled["loss"]) == (1, pytest.approx(apart["loss"], GRADIENT_TOLERANCE))
    assert error(learnt(tmp_path / "filled"), learnt(tmp_path / "apart")) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("shape", [BatchShape(), BatchShape(pads=True), BatchShape(pads=True, fewest=2)])
def test_each_record_is_in_one_batch_and_only_the_fewest_exceed_its_size(processor, tmp_path, shape):
    file = write_lines(tmp_path / "a.jsonl", [{"text": "a " * n} for n in np.random.RandomState(0).randint(1, 90, 60)])
    records = read_conversations(file, collator := ConversationCollator(processor))
    batches = Batches(records, 150, shape, seed=0)
    assert sorted(x.source for batch in batches for x in batch) == sorted(x.source for x in records)
    assert len(batches) < len(records)
    for batch, size in zip(batches, batches.sizes, strict=True):
        assert collator(batch if shape.pads else [batch])["input_ids"].numel() == size
        assert size <= 150 or len(batch) <= shape.fewest
    assert min(map(len, batches[:-1])) >= shape.fewest


@pytest.mark.parametrize(("count", "least", "most"), [(20, 60, 60), (150, 100, 130)])
def test_a_small_data_set_keeps_its_updates(finetune, tmp_path, count, least, most):
    write_lines(tmp_path / "train.jsonl", [record()] * count)
    printed = finetune("--dry_run", "--max_steps", -1, loads=False)[1]
    assert least <= int(re.search(r"(\d+) steps, which take roughly", printed)[1]) <= most
    assert not (tmp_path / "out").exists()


def test_the_size_is_the_smallest_that_is_nearly_as_fast_as_any_that_fits():
    assert fastest_tokens(lambda tokens: 5 + tokens / 1e4 if tokens <= 20000 else None, 500) == 16384
    assert fastest_tokens(lambda tokens: 0.1 + tokens / 1e4, 500) == 12288
    assert fastest_tokens(lambda _: None, 500) == 500


def planned_on_a_device(folder):
    """Returns what a dry run prints for devices with much memory, with little, and with a map of the user's."""
    words = ["finetune", "--model", str(MODEL_FOLDER), "--train_file", str(folder / "a.jsonl"), "--dry_run"]
    words += ["--output_dir", str(folder / "out"), "--num_train_epochs", "100", "--bf16", "false"]
    printed = []
    for free, more in ((8 << 30, []), (48 << 20, []), (8 << 30, ["--device_map", "auto"])):
        with patch("kimi_hf.training.setup.free_memory", return_value=free), redirect_stdout(text := io.StringIO()):
            assert main([*words, *more]) == 0
        printed.append(text.getvalue())
    return printed


@pytest.mark.slow
def test_batches_are_no_larger_than_the_devices_hold(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": "z" * 199}] * 200)
    found = [re.search(r"up to (\S+) tokens, (.*?)\.", x) for x in run_on_stand_ins(planned_on_a_device, tmp_path)]
    much, little, mapped = (int(match[1].replace(",", "")) for match in found)
    assert much > little > mapped == 200, found
    assert found[1][2] == "which suits the devices"


def test_a_longer_run_resumes_with_the_batches_that_it_began_with(finetune, refused, tmp_path):
    write_lines(tmp_path / "train.jsonl", [record(answer=f"It is {index}.") for index in range(12)])
    words = "--max_steps", 3, "--save_steps", 2, "--num_train_epochs"
    size = re.search(r"filled up to \S+ tokens", finetune(*words, 30, out="whole")[1])[0]
    shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "out" / "checkpoint-2")
    assert "filled by tokens, takes no --per_device" in refused(*words, 30, "--per_device_train_batch_size", 1)
    assert f"{size}, as when the run began" in finetune(*words, 90)[1]
    assert torch.equal(learnt(tmp_path / "out"), learnt(tmp_path / "whole"))
