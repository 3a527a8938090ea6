"""`kimi-hf verify --run`."""

import json

import pytest
import torch

from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration
from kimi_hf.checkpoint.pretrained import outline
from kimi_hf.cli.main import main
from kimi_hf.diagnosis.fingerprints import fingerprint_for
from kimi_hf.diagnosis.streamed_model import streamed_model
from kimi_hf.formats.stored_tensors import StoredTensor
from tests.diagnosis.planted import FAULTS, SOUND, WithOneEpsilon, changed, plain_results, with_fault
from tests.support import release_folder


def verify(model, folder, *options):
    status = main(["verify", str(model), "--run", "--report", str(folder / "report.json"), *map(str, options)])
    return status, json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


def test_the_golden_checkpoint_agrees_with_its_fingerprint(fingerprint, tmp_path):
    status, report = verify(SOUND, tmp_path, "--fingerprint", fingerprint)
    assert (status, report["ok"], report["departs_at"]) == (0, True, None)
    assert [entry["peak"] for entry in report["layers"]] == pytest.approx(
        json.loads(fingerprint.read_text())["peaks"], rel=1e-4
    )
    assert report["logits"]["error"] < 1e-4
    assert report["tokens_a_second"] > 0
    assert str(SOUND.parent) not in json.dumps(report)


@pytest.mark.parametrize(("fault", "layer"), FAULTS)
def test_a_fault_is_named_by_its_layer(fault, layer, fingerprint, tmp_path, capsys):
    status, report = verify(with_fault(tmp_path / "model", fault, layer), tmp_path, "--fingerprint", fingerprint)
    assert (status, report["departs_at"]) == (1, f"layer {layer}")
    assert f"departs from the fingerprint at layer {layer}." in capsys.readouterr().out


def test_a_departure_that_no_peak_shows_is_found_in_the_output(fingerprint, tmp_path):
    right = json.loads(fingerprint.read_text())
    without_the_first = {key: right[key][1:] for key in ("top_ids", "top_logits")}
    _, report = verify(SOUND, tmp_path, "--fingerprint", changed(fingerprint, tmp_path, **without_the_first))
    assert report["departs_at"] == "the logits"
    other = [*right["continuation"][:4], right["continuation"][4] ^ 1]
    _, report = verify(SOUND, tmp_path, "--fingerprint", changed(fingerprint, tmp_path, continuation=other))
    assert (report["departs_at"], report["continuation"]["departs_at"]) == ("the continuation", 4)


def test_the_run_takes_the_epsilon_of_the_fingerprints_source(fingerprint, tmp_path):
    def small_latents(tensors, layer):
        for name in ("q_a_proj", "kv_a_proj_with_mqa"):
            tensors[f"{layer}.self_attn.{name}.weight"] /= 256

    model, ids = with_fault(tmp_path / "model", small_latents, 3), [3, 4, 5, 6, 7]
    peaks, logits = plain_results(WithOneEpsilon, model, ids)
    values, top = (x.tolist() for x in logits.topk(20))
    source = {"input_ids": ids, "peaks": peaks, "top_ids": top, "top_logits": values}
    source |= {"prompt": ids, "continuation": top[:1]}
    for eps, departs_at in ((None, "layer 3"), (1e-5, None)):
        file = changed(fingerprint, tmp_path, **source, latent_norm_eps=eps)
        assert verify(model, tmp_path, "--fingerprint", file)[1]["departs_at"] == departs_at


def test_peaks_alone_fail_no_run(fingerprint, tmp_path):
    assert verify(SOUND, tmp_path, "--fingerprint", changed(fingerprint, tmp_path, peaks=[1e-3] * 9))[0] == 0


def test_a_checkpoint_without_a_fingerprint_is_told_so(tmp_path, capsys):
    status, report = verify(SOUND, tmp_path)
    assert (status, report["fingerprint"]) == (0, None)
    assert "has no fingerprint" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"credit": None}, "not a fingerprint"),
        ({"peaks": [1.0]}, "each of the model's 9 layers"),
        ({"top_logits": [float("nan")] * 20}, "`top_logits`, a list of numbers"),
        ({"top_logits": [1]}, "for each of `top_ids`"),
        ({"latent_norm_eps": 0}, "not a positive number"),
        ({"confirmed_peaks": "2"}, "not a count"),
        ({"prompt": [320]}, "outside the vocabulary"),
        *(({"input_ids": ids}, "`input_ids`, a list of token ids") for ids in ([], [-1], [1.5], "3", [True])),
    ],
)
def test_a_bad_fingerprint_is_refused_by_name(changes, message, fingerprint, tmp_path, capsys):
    assert main(["verify", str(SOUND), "--run", "--fingerprint", str(changed(fingerprint, tmp_path, **changes))]) == 1
    assert message in capsys.readouterr().err


def test_a_report_needs_a_run(tmp_path, capsys):
    assert main(["verify", str(SOUND), "--report", str(tmp_path / "report.json")]) == 1
    assert "need --run" in capsys.readouterr().err


def test_one_layer_is_held_at_a_time_and_only_chosen_experts_are_read(monkeypatch):
    model, checkpoint = outline(SOUND)
    streamed = streamed_model(type(model), model.config, checkpoint, torch.float32, use_kernels=False)
    layers, read, held, right = streamed.get_decoder().layers, [], set(), StoredTensor.read

    def noting(stored):
        read.append(stored.key)
        held.add(sum(not layer.input_layernorm.weight.is_meta for layer in layers))
        return right(stored)

    monkeypatch.setattr(StoredTensor, "read", noting)
    streamed(input_ids=torch.tensor([[3]]), use_cache=False)
    assert max(held) == 1
    assert all(x.is_meta for x in streamed.parameters())
    assert len(read) == len(set(read))
    assert sum(key.endswith("w2.weight_packed") for key in read) == 8 * 4


def test_the_release_gets_the_published_results_and_a_changed_model_none():
    with torch.device("meta"):
        model = KimiK3ForConditionalGeneration(KimiK3Config.from_pretrained(release_folder()))
    found, published = fingerprint_for(model, None), json.loads((release_folder() / "fingerprints.json").read_text())
    logits, greedy = published["logits"], published["greedy"]
    assert (found.input_ids, found.peaks) == (logits["ids"], logits["max_abs_hidden_after_layer"])
    assert dict(zip(map(str, found.top_ids), found.top_logits, strict=True)) == pytest.approx(logits["top20"], abs=1e-5)
    assert (found.prompt, found.continuation) == (greedy["ids"], greedy["continuation"])
    assert (found.latent_norm_eps, found.confirmed_peaks) == (model.config.text_config.rms_norm_eps, 2)
    for key in ("dsa_config", "quarot", "merged_adapters"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config.text_config, key, {"set": True})
            assert fingerprint_for(model, None) is None
