import gzip
import json
import shutil
from math import prod

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from kimi_hf import KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3TextConfig, KimiK3TextModel
from kimi_hf.auto import register
from kimi_hf.checkpoint.files import Checkpoint
from kimi_hf.checkpoint.load import outline_of
from kimi_hf.checkpoint.writing import as_stored
from kimi_hf.formats.mxfp4 import pack_mxfp4
from kimi_hf.formats.stored_tensors import StoredTensor
from kimi_hf.ops.packed_products import decode
from tests.support import (
    GOLDEN,
    OUTPUT_TOLERANCE,
    error,
    random_ids,
    read_tensors,
    release_folder,
    tiny_config,
    tiny_model,
)

K3 = GOLDEN / "k3-mxfp4"
LAYER = "language_model.model.layers.1."
A_LOG, SCALE = LAYER + "self_attn.A_log", LAYER + "block_sparse_moe.experts.7.w3.weight_scale"


def altered(tmp_path, change):
    change(tensors := read_tensors(K3))
    shutil.copy(K3 / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_the_release_fills_the_model_exactly():
    index = json.loads(gzip.decompress((release_folder() / "model.safetensors.index.json.gz").read_bytes()))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(release_folder()))
    saved = {name: tensor for name, tensor, _ in as_stored(model, model.state_dict())}
    assert len(index["weight_map"]) == 497_220
    assert saved.keys() == index["weight_map"].keys()
    assert sum(prod(x.shape) * x.element_size() for x in saved.values()) == index["metadata"]["total_size"]

    headers = {name: StoredTensor(name, tuple(x.shape), x.dtype, None) for name, x in saved.items()}
    headers |= {name: StoredTensor.held(name, torch.zeros(128)) for name in saved if name.endswith("A_log")}
    assert outline_of(type(model), model.config, Checkpoint(headers)).state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText])
@pytest.mark.parametrize("trust", [None, True])
def test_auto_classes_run_none_of_the_checkpoints_code(auto_class, trust, tmp_path):
    register()  # again
    shutil.copytree(K3, tmp_path, dirs_exist_ok=True)
    for name in ("configuration_kimi_k3", "modeling_kimi_k3"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    assert type(auto_class.from_pretrained(tmp_path, trust_remote_code=trust)) is KimiK3ForConditionalGeneration


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast_later", [False, True])
def test_packed_and_float32_tensors_survive_any_dtype(dtype, cast_later):
    model = AutoModel.from_pretrained(K3, dtype=torch.float32 if cast_later else dtype).to(dtype)
    assert model.dtype == dtype
    saved = {name: tensor for name, tensor, _ in as_stored(model, model.state_dict())}
    kept = {name: x for name, x in read_tensors(K3).items() if x.dtype != torch.bfloat16}
    assert {x.dtype for x in kept.values()} == {torch.uint8, torch.float32}
    for name, tensor in kept.items():
        assert saved[name].dtype == tensor.dtype, name
        assert torch.equal(saved[name], tensor), name
    assert model(random_ids(1, 20)).logits.isfinite().all()


def test_flash_attention_and_float64_are_accepted():
    plain, ids = AutoModel.from_pretrained(K3, dtype=torch.float32), random_ids(1, 5)
    model = AutoModel.from_pretrained(K3, attn_implementation="flash_attention_2", dtype=torch.float32).double()
    step = model(ids[:, 4:], cache=model(ids[:, :4]).cache).logits
    assert error(step, plain(ids).logits[:, 4:]) < OUTPUT_TOLERANCE


def test_initialisation_leaves_packed_tensors_alone():
    model = tiny_model()
    experts = model.language_model.model.layers[1].block_sparse_moe.experts
    before = experts.gate_up_packed.clone()
    model.apply(model._init_weights)
    assert torch.equal(experts.gate_up_packed, before)


@pytest.mark.parametrize("shape", [(3,), (1, 1, 3, 1), (128,)])
def test_a_log_is_per_head_and_is_saved_as_it_came(shape, tmp_path):
    def reshape(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = torch.cat([tensors[name][:3], torch.zeros(prod(shape) - 3)]).view(shape)

    model = AutoModel.from_pretrained(altered(tmp_path, reshape))
    assert model.get_parameter(A_LOG).shape == (3,)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(read_tensors(tmp_path / "again")[A_LOG], read_tensors(tmp_path)[A_LOG])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(SCALE), f"{SCALE} is missing"),
        (lambda tensors: tensors.pop(LAYER + "mlp_res_proj.weight"), "mlp_res_proj.weight is missing"),
        (lambda tensors: tensors[A_LOG].fill_(1), "A_log has values beyond the 3 heads"),
        (lambda tensors: tensors.update({SCALE: tensors[SCALE][1:]}), r"weight_scale is \[31, 2\]"),
        (lambda tensors: tensors.update({SCALE: tensors[SCALE].float()}), "weight_scale has the type float32"),
        (lambda tensors: tensors.update({"mm_projector.extra.weight": torch.ones(1)}), "extra.weight has no place"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(altered(tmp_path, change))


@pytest.mark.parametrize(
    ("contents", "message"), [(b"version https://git-lfs.github.com/spec/v1", "LFS"), (None, "truncated")]
)
def test_a_damaged_shard_is_named(contents, message, tmp_path):
    shutil.copytree(K3, tmp_path, dirs_exist_ok=True)
    shard = tmp_path / "model-00002-of-000003.safetensors"
    shard.write_bytes(contents or shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name} is .*{message}"):
        AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_situ_beta": None}, "needs `activation_situ_beta`"),
        ({"kda": {"kda_layers": [1, 2, 3]}}, "layer 2 2 time"),
        ({"kda": {"kda_layers": [1]}}, "layer 3 0 time"),
        ({"dsa_config": {"index_topk": 2048}}, "`dsa_config`"),
        ({"sliding_window": 4096}, "`sliding_window`"),
        ({"kda": {"allow_neg_eigval": True}}, "`allow_neg_eigval`"),
        ({"moe_renormalize": "false"}, "`moe_renormalize` is 'false'; it must be of type bool"),
        ({"num_hidden_layers": 4.0}, "`num_hidden_layers` is 4.0"),
        ({"kda": {"gate_lower_bound": "-5"}}, "`gate_lower_bound` is '-5'"),
        ({"mla_use_nope": False}, "`mla_use_nope`"),
        ({"num_experts_per_token": 13}, "exceeds the 12 experts"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}},
            "is for NVFP4",
        ),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        tiny_config(**changes)


@pytest.mark.parametrize("flat", [False, True])
def test_a_dense_text_only_model_trains_saves_and_reloads(flat, tmp_path):
    config, ids = tiny_config(packed=False, vision=False, num_experts=None), random_ids(2, 12)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config.text_config if flat else config, dtype=torch.float32).train()
    optimiser, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(reloaded) is (KimiK3ForCausalLM if flat else KimiK3ForConditionalGeneration)
    assert torch.equal(reloaded(ids).logits, model(ids).logits)


def test_the_text_classes_read_a_whole_checkpoint_and_moonshots_flat_layout(tmp_path):
    expected = load_file(K3 / "expected.safetensors")
    text = {name.removeprefix("language_model."): x for name, x in read_tensors(K3).items() if name.startswith("lang")}
    save_file(text, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((K3 / "config.json").read_text())["text_config"]))
    for folder in (K3, tmp_path):
        model = KimiK3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert error(model(expected["text.input_ids"]).logits, expected["text.logits"]) < OUTPUT_TOLERANCE
        decoder = AutoModel.from_pretrained(folder, config=KimiK3TextConfig.from_pretrained(folder), dtype=model.dtype)
        assert type(decoder) is KimiK3TextModel
        logits = model.lm_head(decoder(expected["text.input_ids"]).last_hidden_state)
        assert error(logits, expected["text.logits"]) < OUTPUT_TOLERANCE


def test_tied_embeddings_stay_tied(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_mxfp4_is_read_as_compressed_tensors_packs_it():
    vectors = load_file(GOLDEN.parent / "compressed_tensors_pack.safetensors")
    packed = vectors["mxfp4.weight_packed"]
    scales = torch.full((len(packed), packed.shape[1] // 16), 125, dtype=torch.uint8)
    values = decode(packed, scales, "e2m1", (1, 32), torch.float32)
    assert torch.equal(values * 4, vectors["mxfp4.codes"].float())
    assert torch.equal(decode(*pack_mxfp4(values), "e2m1", (1, 32), torch.float32), values)
