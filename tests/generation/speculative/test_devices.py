"""A model and a draft spread over the stand-in NPUs, which refuse tensors from another device."""

import runpy
import sys

import torch

from kimi_hf import KimiK3ForCausalLM, load_draft
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.ascend.stand_in import run_on_stand_ins
from tests.generation.speculative.plain_draft import PlainDraft
from tests.support import ROOT, random_ids

OPTIONS = {"max_new_tokens": 4, "attention_mask": torch.tensor([[0, 1, 1, 1, 1]])}


def scenario(folder):
    places = {f"model.layers.{index}": index % 3 for index in range(4)} | {"model.embed_tokens": 0, "lm_head": 2}
    places |= dict.fromkeys(("model.output_attn_res_norm", "model.output_attn_res_proj", "model.norm"), 1)
    model = KimiK3ForCausalLM.from_pretrained(folder / "model", device_map=places, dtype=torch.float32)
    halves = {"fc": 3, "hidden_norm": 3, "layers.0": 3, "layers.1": 1, "norm": 1, "markov_head": 2, "d2t": 3}
    found = []
    for kind, device_map, prompt_on in (("mla", "npu:3", "npu:0"), ("gqa", halves, "cpu")):
        draft = load_draft(folder / kind, device_map=device_map, use_kernels=False)
        inputs = OPTIONS | {"attention_mask": OPTIONS["attention_mask"].to(prompt_on), "assistant_model": draft}
        found.append(model.generate(random_ids(1, 5).to(prompt_on), **inputs).cpu())
        found.append(model.generate(random_ids(1, 5).to(prompt_on), **inputs, do_sample=True, top_k=1).cpu())
    return found


def test_a_draft_follows_the_model_across_devices(target, tmp_path):
    target.save_pretrained(tmp_path / "model")
    PlainDraft("mla").save(tmp_path / "mla")
    PlainDraft("gqa", outputs=99).save(tmp_path / "gqa")
    expected = target.generate(random_ids(1, 5), **OPTIONS).tolist()
    assert [ids.tolist() for ids in run_on_stand_ins(scenario, tmp_path)] == [expected] * 4


def train_and_generate(folder):
    """Both spread the model over all four devices."""
    without_casts = torch.library.Library("_", "IMPL")  # the stand-ins have no autocast
    without_casts.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    sys.path.append(str(ROOT / "examples"))
    train = runpy.run_path(str(ROOT / "examples" / "train_draft.py"))["main"]
    train(["demo", str(folder), "--layers", "1", "--steps", "2", "--batch-size", "1"])
    return main(["generate", str(MODEL_FOLDER), "Hello", "--max-new-tokens", "4", "--draft", str(folder)])


def test_the_script_and_the_command_run_under_a_device_map(tmp_path):
    assert run_on_stand_ins(train_and_generate, tmp_path) == 0


def test_a_draft_looks_for_no_kernels_on_the_hub(tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: searches.append(model))
    PlainDraft("gqa").save(tmp_path)
    assert load_draft(tmp_path).train().eval().use_kernels
    assert not searches
