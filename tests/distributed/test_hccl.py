"""The choice of back end and device on the stand-in NPUs. Their "hccl" is torch's fake group, which moves no data."""

import os
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.ascend.stand_in import run_on_stand_ins


def load_as_rank_6_of_8(folder):
    from torch._C._distributed_c10d import FakeProcessGroup

    from tests.distributed.scenarios import load

    devices_at_start = []

    def create(options, _):
        timeouts = os.environ["HCCL_CONNECT_TIMEOUT"], os.environ["HCCL_EXEC_TIMEOUT"]
        devices_at_start.append((torch.accelerator.current_device_index(), *timeouts))
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    patch("kimi_hf.checkpoint.pretrained.wait_for_ranks").start()  # they do not exist
    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["npu"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent keeps one
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(RANK="6", WORLD_SIZE="8", LOCAL_RANK="4", HCCL_EXEC_TIMEOUT="900")
    settings, refusal = {"pp_size": 2, "tp_size": 4, "ep_size": 4}, None
    try:
        load(folder, settings)
    except ValueError as error:
        refusal = str(error)

    os.environ["LOCAL_RANK"] = "2"
    model = load(folder, settings)
    devices = {str(getattr(x, "_local_tensor", x).device) for x in model.state_dict().values()}
    return refusal, dist.get_backend(), set(devices_at_start), devices


def test_a_rank_binds_its_npu_and_then_starts_hccl_with_long_timeouts(tmp_path):
    from tests.distributed.scenarios import CHECKPOINTS
    from tests.support import tiny_model

    tiny_model(**CHECKPOINTS["packed"]).save_pretrained(tmp_path)
    refusal, backend, devices_at_start, devices = run_on_stand_ins(load_as_rank_6_of_8, tmp_path)
    assert "this host shows 4 NPUs" in refusal
    assert (backend, devices_at_start, devices) == ("hccl", {(2, "7200", "900")}, {"npu:2"})
