"""`kimi-hf doctor MODEL`. tests/cli/test_doctor.py has its check of the operators, which these tests leave out."""

import contextlib
import io
import json
from unittest.mock import patch

import pytest
import torch
from transformers import DistributedConfig

from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration
from kimi_hf.cli import doctor, doctor_layers
from kimi_hf.cli.main import main
from kimi_hf.diagnosis import first_layers
from kimi_hf.layers.kda import DeltaAttention
from kimi_hf.layers.moe import Router
from kimi_hf.parallel.launcher import run_on_ranks
from kimi_hf.parallel.layout_choice import Purpose
from tests.ascend.stand_in import run_on_stand_ins
from tests.diagnosis.planted import FAULTS, SOUND, changed, with_a_wrong_slice_on_rank_1, with_fault
from tests.experts.test_routes_on_npus import quick_kernels
from tests.models.relatives.tiny import write_dots, write_k25
from tests.support import GOLDEN, release_folder, tiny_model


def check(model, *options):
    with patch.object(doctor, "calls_of", lambda _: []), contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", str(model), "--json", *map(str, options)])
    return status, json.loads(output.getvalue(), parse_constant=pytest.fail)["first_layers"]


def on_cpu(model, *options):
    return check(model, "--device", "cpu", *options)


def failed(section):
    return [part["name"] for part in section["parts"] if not part["ok"]]


@pytest.fixture(autouse=True)
def few_timed_steps(monkeypatch):
    monkeypatch.setattr(first_layers, "_TIMED_STEPS", first_layers.STEPS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_golden_checkpoint_passes_with_cold_experts(dtype, fingerprint):
    options = "--layers", 5, "--expert-cache", "200KB", "--dtype", dtype, "--fingerprint", fingerprint
    status, section = on_cpu(SOUND, *options)
    assert (status, section["problems"]) == (0, [])
    assert [part["name"] for part in section["parts"]] == ["embeddings", *(f"layer {x}" for x in range(5)), "head"]
    assert [entry["ok"] for entry in section["peaks"]] == [True] * 5
    assert 0 < section["cold_share"] < 1
    assert section["tokens_a_second"] > 0


@pytest.mark.parametrize(("fault", "layer"), FAULTS)
def test_a_fault_of_the_layout_is_named_by_its_layer(fault, layer, tmp_path, monkeypatch):
    faulty = str(with_fault(tmp_path / "model", fault, layer))
    monkeypatch.setattr(doctor_layers, "observe", lambda _, *rest: first_layers.observe(faulty, *rest))
    status, section = on_cpu(SOUND)
    assert (status, section["departs_at"]) == (1, f"layer {layer}")


@pytest.mark.parametrize(("fault", "layer"), FAULTS[:2])
def test_a_fault_that_the_reference_shares_is_named_by_the_fingerprint(fault, layer, fingerprint, tmp_path):
    status, section = on_cpu(with_fault(tmp_path / "model", fault, layer), "--fingerprint", fingerprint)
    assert (status, failed(section)) == (1, [])
    assert f"departs from the fingerprint at layer {layer}." in section["problems"][0]


@pytest.mark.parametrize(("confirmed", "status", "message"), [(1, 0, "from layer 1 on"), (2, 1, "at layer 1.")])
def test_only_a_confirmed_peak_fails(confirmed, status, message, fingerprint, tmp_path, monkeypatch, capsys):
    first, *others = json.loads(fingerprint.read_text())["peaks"]
    file = changed(fingerprint, tmp_path, peaks=[first, *(4 * x for x in others)], confirmed_peaks=confirmed)
    monkeypatch.setattr(doctor, "calls_of", lambda _: [])
    assert main(["doctor", str(SOUND), "--device", "cpu", "--layers", "2", "--fingerprint", str(file)]) == status
    assert message in capsys.readouterr().out


def test_a_fault_of_decoding_alone_is_told_from_the_prompt(monkeypatch):
    right = DeltaAttention._step
    monkeypatch.setattr(DeltaAttention, "_step", lambda self, *x: right(self, *x) * (self.layer_idx != 1))
    _, section = on_cpu(SOUND)
    assert failed(section) == ["layer 1"]
    part = section["parts"][2]
    assert part["prompt_error"] < part["tolerance"] < part["decoding_error"]


def test_wrong_choices_fail_although_the_reference_follows_them(monkeypatch):
    right = Router.forward

    def forward(self, x):
        if self.kernels_enabled:  # in the layout
            self.e_score_correction_bias = -self.e_score_correction_bias.abs().cumsum(0)
        return right(self, x)

    monkeypatch.setattr(Router, "forward", forward)
    _, section = on_cpu(SOUND, "--layers", 2)
    assert failed(section) == ["layer 1"]
    assert section["parts"][2]["prompt_error"] < section["parts"][2]["tolerance"]


def tied(folder):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    return folder


def in_w4a8(folder):
    assert main(["convert", str(SOUND), str(folder / "w4a8"), "--to", "w4a8"]) == 0
    return folder / "w4a8"


@pytest.mark.parametrize(
    "write", [lambda _: GOLDEN / "k3-options", lambda _: GOLDEN / "k31-mxfp4", write_k25, write_dots, tied, in_w4a8]
)
def test_every_family_can_be_cut_and_passes(write, tmp_path):
    model = write(tmp_path)
    layers = 4 if model.parent == GOLDEN else 2 if write is write_k25 else 3
    status, section = on_cpu(model, "--layers", layers, "--dtype", "float32")
    assert (status, section["problems"], section["fingerprint"]) == (0, [], None)


def test_an_error_of_the_load_is_printed_and_still_reported(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("the driver refuses")

    monkeypatch.setattr(doctor, "calls_of", lambda _: [])
    monkeypatch.setattr(doctor_layers, "observe", refuse)
    assert main(["doctor", str(SOUND), "--device", "cpu", "--report", str(tmp_path / "report.json")]) == 1
    assert "the driver refuses" in capsys.readouterr().out
    assert "the driver refuses" in json.loads((tmp_path / "report.json").read_text())["problems"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "2"], "--layers needs a MODEL"),
        (["--devices", "2"], "--devices needs a MODEL"),
        ([SOUND, "--layers", "10"], "from 0 to the model's 9"),
        ([SOUND, "--devices", "1"], "2 or more"),
        ([SOUND, "--expert-cache", "much"], "--expert-cache"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(options, message, capsys):
    assert main(["doctor", *map(str, options)]) == 1
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True)


def test_k3s_first_layers_keep_the_whole_models_share_of_experts_on_sixteen_devices(monkeypatch):
    config = KimiK3Config.from_pretrained(release_folder())
    with torch.device("meta"):
        whole, first = (
            KimiK3ForConditionalGeneration(x).bfloat16() for x in (config, first_layers.first_layers(config, 4))
        )
    monkeypatch.setattr(first_layers, "free_memory", lambda _: 64 << 30)
    monkeypatch.setattr(first_layers, "available_on_host", lambda: 1 << 40)
    settings = DistributedConfig(tp_size=16)
    placement = first_layers.placement_like_the_whole(whole, first, torch.device("cuda"), settings, Purpose())
    slices = 3 * 896 * (3 * 3584 * 3072 * 17 // 32) // 16
    assert placement["expert_offload"] == "cpu"
    assert 0.5 < placement["expert_cache"] / slices < 0.7


@pytest.mark.slow
def test_a_wrong_slice_on_one_rank_is_named_by_its_layer(tmp_path, monkeypatch):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 64}
    tiny_model(**sizes, kda={"num_heads": 2}, vision=False).save_pretrained(tmp_path)
    monkeypatch.setattr(doctor_layers, "run_on_ranks", lambda n, *x: run_on_ranks(n, with_a_wrong_slice_on_rank_1, *x))
    status, section = on_cpu(tmp_path, "--devices", 2, "--expert-offload", "cpu", "--expert-cache", "50KB")
    assert "a slice of every routed expert" in section["layout"]
    assert (status, failed(section)) == (1, ["layer 2"])
    assert 0 < section["cold_share"] < 1


def on_npus():
    quick_kernels()
    first_layers._TIMED_STEPS = first_layers.STEPS
    return check(SOUND, "--dtype", "float32", "--expert-offload", "cpu", "--expert-cache", "50KB")[1]


@pytest.mark.slow
def test_steps_are_checked_within_their_graphs_on_stand_in_npus():
    section = run_on_stand_ins(on_npus, kernels=True)
    assert (section["problems"], section["captured"], failed(section)) == ([], True, [])
    assert 0 < section["cold_share"] < 1
