"""`from_pretrained(devices=2)`, from ordinary scripts."""

import argparse
import itertools
import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from ipaddress import ip_address

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DistributedConfig, pipeline

from kimi_hf.cli import doctor, doctor_layers
from kimi_hf.cli.layout import EmptyModel, placement_of
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.parallel import recommendation
from kimi_hf.parallel.hardware import PROFILES
from kimi_hf.parallel.layout_choice import Host
from tests.generation.speculative.plain_draft import PlainDraft
from tests.models.relatives.tiny import WRITERS
from tests.serving.servers import PICTURES
from tests.support import ROOT, release_folder, tiny_model

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "kda": {"num_heads": 4}}
SCRIPT = """
import sys, kimi_hf
from transformers import pipeline
pipe = pipeline("image-text-to-text", model=sys.argv[1], dtype="float32", model_kwargs={"devices": 2})
content = [{"type": "image", "image": sys.argv[2]}, {"type": "text", "text": "What is in the picture?"}]
print(pipe(text=[{"role": "user", "content": content}], max_new_tokens=200)[0]["generated_text"][-1]["content"])
"""
ENDLESS = """
import faulthandler, torch
class Ticking:
    put = end = lambda *_: print(flush=True) or faulthandler.dump_traceback_later(40)
prompt, length = (3, 4000) if sys.argv[3] == "steps" else (600, 601)  # steps are graphs, and prompts are not
try:
    while True:
        ids = torch.ones(1, prompt).long().to(pipe.device)
        pipe.model.generate(ids, eos_token_id=None, max_length=length, streamer=Ticking())
except RuntimeError as error:
    print(repr(str(error)))
    assert not torch.distributed.is_initialized()  # so the model can be loaded again
"""
# Run first by the script and by its rank. NCCL refuses two ranks on one GPU, unless they seem to be on two hosts.
DEVICES = {
    "cpu": "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''",
    "graphs": "from tests.distributed import nccl_rules; nccl_rules.install()",
    "npu": "from tests.ascend import stand_in, stand_in_hccl; stand_in.install(); stand_in_hccl.install()",
    "cuda": "import os, torch; os.environ['NCCL_HOSTID'] = os.environ.get('RANK', '0'); "
    "'RANK' in os.environ and os.environ.update(LOCAL_RANK='0'); torch.accelerator.device_count = lambda: 2",
}


@contextmanager
def running(*arguments, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT, *sys.path]))}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def own_lines(script):
    return (line for line in script.stdout if not line.startswith("[Gloo]"))  # which torch 2.10 prints


@pytest.mark.slow
@pytest.mark.parametrize(("name", "checks"), [("packed", 19), ("dots", 10)])
def test_a_script_gets_what_one_process_gets(name, checks, tmp_path):
    tiny_model(**FOUR_HEADS).save_pretrained(tmp_path / "packed")
    PlainDraft("mla").save(tmp_path / "draft")
    WRITERS["dots"](tmp_path / "dots")
    with running(ROOT / "tests/distributed/with_devices.py", tmp_path, name, tmp_path / "adapter") as script:
        lines = list(own_lines(script))
        assert (script.wait(), len(lines)) == (0, checks), lines


@pytest.mark.parametrize(
    ("devices", "killed", "during"),
    [
        pytest.param("cpu", "rank", "steps", marks=pytest.mark.slow),
        *(pytest.param("graphs", "rank", during, marks=pytest.mark.slow) for during in ("steps", "prompts")),
        pytest.param("npu", "script", "steps", marks=pytest.mark.slow),
        *(pytest.param("cuda", "rank", during, marks=pytest.mark.gpu) for during in ("steps", "prompts")),
        pytest.param("cuda", "script", "steps", marks=pytest.mark.gpu),
    ],
)
def test_a_pipeline_answers_and_a_kill_leaves_nothing(devices, killed, during, tmp_path):
    PICTURES[0].image.save(picture := tmp_path / "picture.png")
    content = [{"type": "image", "image": str(picture)}, {"type": "text", "text": "What is in the picture?"}]
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), dtype="float32", device="cpu")
    expected = pipe(text=[{"role": "user", "content": content}], max_new_tokens=200)[0]["generated_text"][-1]["content"]
    (tmp_path / "sitecustomize.py").write_text(DEVICES[devices])
    with running("-uc", SCRIPT + ENDLESS, MODEL_FOLDER, picture, during, path=[tmp_path]) as script:
        assert list(itertools.islice(own_lines(script), 8)) == [f"{expected}\n", *"\n" * 7]
        (rank,) = psutil.Process(script.pid).children()
        sockets = [x for process in (rank, psutil.Process(script.pid)) for x in process.net_connections()]
        assert {ip_address(x.laddr.ip.removeprefix("::ffff:")).is_loopback for x in sockets} == {True}
        (rank if killed == "rank" else script).kill()
        rest = script.communicate(timeout=60)[0]
        assert killed == "script" or (script.returncode, "Rank 1 ended with signal 9" in rest) == (0, True)
        assert all(x.status() == psutil.STATUS_ZOMBIE for x in psutil.wait_procs([rank], 20 * (killed == "script"))[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 1}, "2 or more"),
        ({"devices": 10**4}, "this host shows"),
        ({"devices": 2, "device_map": "auto"}, "leave `device_map` out"),
        ({"devices": 2, "expert_offload": "tape"}, "expert_offload"),
        ({"devices": 2, "distributed_config": DistributedConfig(pp_size=2)}, "no stages"),
    ],
)
def test_mistakes_are_found_before_a_rank_starts(options, message, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, **options)


@pytest.fixture
def sixteen_npus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 16)
    monkeypatch.setattr(recommendation, "this_host", lambda _: Host(PROFILES["a3"], 64 << 30, 1 << 41))


def test_with_no_option_a_command_takes_what_plan_recommends(sixteen_npus, monkeypatch, capsys):
    arguments = argparse.Namespace(
        **dict.fromkeys(("adapter", "devices", "device_map", "expert_offload", "expert_cache"))
    )
    assert placement_of(arguments, EmptyModel(MODEL_FOLDER)) == {"device_map": "auto"}  # too small to gain from ranks
    with torch.device("meta"):
        k3 = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(release_folder()), dtype=torch.bfloat16)
    monkeypatch.setattr(EmptyModel, "model", k3)
    assert placement_of(arguments, EmptyModel("K3")) == {
        "devices": 16,
        "distributed_config": DistributedConfig(tp_size=16),
    }
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("Using a device map")
    assert second.startswith("Using all 16 devices, with tp_size=16")

    monkeypatch.setattr(doctor_layers, "outline", lambda _: (k3, None))
    doctor.add_arguments(parser := argparse.ArgumentParser())
    checks = [doctor_layers.LayerCheck(parser.parse_args(["K3", *options])) for options in ([], ["--device", "npu"])]
    assert [(x.ranks, x.settings) for x in checks] == [(16, DistributedConfig(tp_size=16)), (None, None)]


@pytest.mark.parametrize(("gain", "lines"), [(1.5, 0), (4.7, 1)])
def test_a_device_map_says_where_devices_would_be_much_faster(gain, lines, monkeypatch):
    logged = []
    monkeypatch.setattr("kimi_hf.checkpoint.load.recommend", lambda *_: recommendation.Recommendation(16, None, gain))
    monkeypatch.setattr(logging.getLogger("transformers.kimi_hf"), "warning", logged.append)
    AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, device_map="auto")
    assert ["`devices=16`" in line for line in logged] == [True] * lines
