"""What `kimi-hf finetune --devices` hands to its ranks, on stand-in NPUs."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig

from kimi_hf import KimiK3ForConditionalGeneration
from kimi_hf.cli import finetune_trainer
from kimi_hf.cli.main import main
from kimi_hf.parallel.hardware import PROFILES
from tests.ascend.stand_in import run_on_stand_ins
from tests.distributed.tuning import write_model
from tests.training.samples import record, write_lines

pytestmark = pytest.mark.slow

# By a name: the rate between devices, and further options.
RUNS = {
    "fast links": (1e12,),
    "slow links": (1e7,),
    "a batch size": (1e7, "--per_device_train_batch_size=16"),
    "a layout": (1e7, "--sequence_parallel"),
}
SMALL = 6 << 20  # bytes of a device


def started(folder):
    def start(name, rate, *more):
        files = ["--model", folder / "to tune", "--train_file", folder / "a.jsonl", "--output_dir", folder / name]
        with (
            patch.dict(PROFILES, a2=replace(PROFILES["a2"], peer_bandwidth=rate)),
            patch.object(finetune_trainer, "run_on_ranks") as ranks,
        ):
            assert main(["finetune", *map(str, files), "--devices=2", "--num_train_epochs=100", *more]) == 0
        *_, argv, steps = ranks.call_args.args
        setup = finetune_trainer._parser(argv).parse_args_into_dataclasses(argv)[0]
        setup.ranks, setup.steps = 2, steps
        placement = setup._placement()
        settings = placement["distributed_config"]
        layout = settings.fsdp_size, settings.tp_size, settings.ep_size, settings.enable_sequence_parallel
        return layout, steps.record.get("batch_tokens"), placement["reserve_memory"]

    found = {name: start(name, *run) for name, run in RUNS.items()}
    torch.npu.mem_get_info = lambda *_: (SMALL, SMALL)
    return found | {"small": start("small", 1e12, "--max_batch_tokens=1", f"--model={folder}/many experts")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("layouts"))
    config = AutoConfig.from_pretrained(folder / "to tune")
    config.text_config.num_experts = 2048
    shutil.copytree(folder / "to tune", folder / "many experts")
    KimiK3ForConditionalGeneration(config).save_pretrained(folder / "many experts")
    write_lines(folder / "a.jsonl", [record(answer=f"No {index}") for index in range(16)])
    return run_on_stand_ins(started, folder)


def test_a_filled_step_is_dealt_out_where_the_traffic_makes_fsdp_faster(runs):
    (shared, tokens, _), (dealt, own, _) = runs["fast links"], runs["slow links"]
    assert (shared, dealt) == ((1, 2, 2, True), (2, 1, 2, False))
    assert int(own) == int(tokens) // 2


@pytest.mark.parametrize("name", ["a batch size", "a layout"])
def test_what_the_user_gives_keeps_its_meaning(runs, name):
    assert runs[name][0] == (1, 2, 2, True)


def test_room_is_reserved_only_beside_offloaded_experts(runs):
    assert not runs["fast links"][2]
    assert list(runs["small"][2]) == [0, 1]
