"""K3.1 in all that K3 does, and the conversions of it that people publish."""

import json
import random
import shutil
from math import prod

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, DynamicCache, pipeline
from transformers.dynamic_module_utils import get_class_from_dynamic_module

import kimi_hf
from kimi_hf import toy
from kimi_hf.checkpoint.files import Checkpoint
from kimi_hf.checkpoint.writing import as_stored
from kimi_hf.cli.main import main
from kimi_hf.converting.recipes import target_format
from kimi_hf.converting.source_weights import list_weights
from kimi_hf.formats.stored_tensors import StoredTensor
from kimi_hf.layers.documents import describe_documents
from tests.converting.commands import convert, read_json
from tests.formats.builders import DESCRIPTION, K31_RECIPES, edit_json, quantize_checkpoint, read_weights, write_weights
from tests.generation.speculative.plain_draft import PlainDraft
from tests.support import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    error,
    random_ids,
    release_folder,
    tiny_config,
    tiny_model,
)
from tests.tensor_memory import NewTensors

TOP_K = 7
STEPS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module", params=[48, None], ids=["query latent", "none"])
def model(request):
    model = tiny_model(top_k=TOP_K, q_lora_rank=request.param).requires_grad_(False)
    model.generation_config.suppress_tokens = [model.config.image_token_id]
    return model


def document(model, length, seed):
    """With an image of two features."""
    ids, generator = random_ids(1, length, seed=seed), torch.Generator().manual_seed(seed)
    ids[0, 1:3], size = model.config.image_token_id, model.config.vision_config.patch_size
    pixels = torch.randn(8, 3, size, size, generator=generator)
    return {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 4]])}


def joined(documents, **others):
    return {key: torch.cat([x[key] for x in documents]) for key in ("pixel_values", "image_grid_thw")} | others


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 2}, {"cache_implementation": "static"}], ids=str)
def test_cached_chunked_and_padded_runs_agree_with_each_document_alone(model, options):
    documents = [document(model, length, length) for length in (4, TOP_K, TOP_K + 1, 19)]
    ids = torch.cat(
        [torch.nn.functional.pad(x["input_ids"], (19 - x["input_ids"].shape[1], 0), value=300) for x in documents]
    )
    out = model.generate(**joined(documents, input_ids=ids, attention_mask=(ids != 300).long()), **STEPS, **options)
    for row, inputs in enumerate(documents):
        whole = torch.cat([inputs["input_ids"], out.sequences[row : row + 1, 19:-1]], 1)
        alone = model(**inputs | {"input_ids": whole}, use_cache=False).logits[0, -6:]
        assert error(torch.stack(out.logits)[:, row], alone) < OUTPUT_TOLERANCE


def test_packed_documents_agree_with_each_alone(model):
    documents = [document(model, length, length) for length in (TOP_K + 1, 4, 19)]
    ids = torch.cat([x["input_ids"] for x in documents], 1)
    positions = torch.cat([torch.arange(x["input_ids"].shape[1]) for x in documents])[None]
    packed = model(**joined(documents, input_ids=ids, position_ids=positions)).logits
    assert error(packed, torch.cat([model(**x).logits for x in documents], 1)) < OUTPUT_TOLERANCE


def test_rejected_guesses_leave_no_index_keys_behind(model, tmp_path):
    draft, cache = kimi_hf.load_draft(PlainDraft("mla").save(tmp_path)), DynamicCache()
    plain, drafted = (
        model.generate(random_ids(1, 5), **STEPS, **x) for x in ({}, {"assistant_model": draft, "cache": cache})
    )
    assert error(torch.stack(drafted.logits), torch.stack(plain.logits)) < OUTPUT_TOLERANCE
    assert error(cache.layers[1].values, plain.cache.layers[1].values) < OUTPUT_TOLERANCE


def gradients(layer, length, device="cpu"):
    x = torch.randn(1, length, 96, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    out = layer(x, describe_documents(1, length, 0, None, None, None), None)
    return torch.autograd.grad(out.square().sum(), [x, layer.kv_b_proj.weight])


def test_the_sparse_layer_trains_on_kernels(device, kernels_run, monkeypatch):
    monkeypatch.setattr("kimi_hf.layers.sparse_mla.QUERIES_AT_ONCE", 6)
    layer = tiny_model(top_k=TOP_K).get_decoder().layers[1].self_attn.to(device).train()
    found, layer.kernels_enabled = gradients(layer, 11, device), False
    assert kernels_run >= {"choose_tokens", "sparse_mla", "sparse_mla_backward"}
    assert all(error(*pair) < GRADIENT_TOLERANCE for pair in zip(found, gradients(layer, 11, device), strict=True))


def test_its_memory_in_training_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr("kimi_hf.layers.sparse_mla.QUERIES_AT_ONCE", 32)
    layer, peaks = tiny_model(top_k=TOP_K).get_decoder().layers[1].self_attn.train(), []
    for length in (256, 1024):
        with NewTensors() as made:
            gradients(layer, length)
        peaks.append(made.peak)
    assert peaks[1] / peaks[0] == pytest.approx(4, rel=0.05)


@torch.no_grad()
def test_where_the_indexers_scores_tie_cached_and_fresh_runs_choose_alike():
    model, ids = tiny_model(top_k=TOP_K, vision=False), random_ids(1, 40)
    for name, weight in model.named_parameters():
        if "indexer.wq_b" in name:
            weight.zero_()
    cache = model(ids[:, :20]).cache
    steps = torch.cat([model(ids[:, at : at + 1], cache=cache).logits for at in range(20, 40)], 1)
    assert error(steps, model(ids).logits[:, 20:]) < OUTPUT_TOLERANCE


def test_lora_trains_all_but_the_indexer():
    model = tiny_model(top_k=TOP_K, vision=False)
    model = get_peft_model(model, kimi_hf.prepare_lora(model, LoraConfig(r=2, target_modules="all-linear"))).train()
    model(ids := random_ids(1, 12), labels=ids).loss.backward()
    trained = {name: x.grad is not None for name, x in model.named_parameters() if x.requires_grad}
    assert all(trained.values())
    assert [any(part in name for name in trained) for part in ("kv_b_proj", "indexer")] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        *({"index_topk_freq": 2}, {"index_rope_dim": 8}, {"index_k_norm_type": "rmsnorm"}, {"dsa_layers": [2]}),
        *({"index_k_norm_type": None}, {"index_topk": "8"}, {"index_head_dim": 0}, {"index_local_tokens": 16}),
    ],
    ids=str,
)
def test_other_indexers_are_refused_by_name(change):
    settings = tiny_config(top_k=TOP_K).to_diff_dict()
    settings["text_config"]["dsa_config"] |= change
    with pytest.raises(ValueError, match=f"`{next(iter(change))}`"):
        kimi_hf.KimiK31Config.from_dict(settings)
    del settings["text_config"]["dsa_config"]
    with pytest.raises(ValueError, match="lacks `dsa_config`"):
        kimi_hf.KimiK31Config.from_dict(settings)


@pytest.fixture(scope="module")
def toy_k31(tmp_path_factory):
    """The toy, with indexers that keep all of its tokens."""
    folder, weights = shutil.copytree(toy.MODEL_FOLDER, tmp_path_factory.mktemp("k31") / "toy"), {}
    text = read_json(folder / "config.json")["text_config"]
    layers, dsa = text["linear_attn_config"]["full_attn_layers"], tiny_config(top_k=512).text_config.dsa_config
    edit_json(
        folder / "config.json",
        lambda config: config.update(
            model_type="kimi_k31", text_config=text | {"dsa_config": dsa | {"dsa_layers": layers}}
        ),
    )
    shapes = {"wq_b.weight": (128, text["q_lora_rank"]), "wk.weight": (16, 128), "weights_proj.weight": (8, 128)}
    for name, shape in (shapes | {"k_norm.weight": (16,), "k_norm.bias": (16,)}).items():
        weights |= {
            f"language_model.model.layers.{x - 1}.self_attn.indexer.{name}": torch.randn(shape).bfloat16()
            for x in layers
        }
    weights |= {name: x.clone() for name, x in read_weights(folder).items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    write_weights(folder, weights)
    return folder


def test_the_pipeline_the_commands_and_remote_code(toy_k31, tmp_path, capsys, own_module_cache):
    picture = toy.draw_picture(random.Random(3))
    content = [{"type": "image", "image": picture.image}, {"type": "text", "text": "What is in the picture?"}]
    pipe = pipeline("image-text-to-text", model=str(toy_k31), trust_remote_code=True)
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=40)[0]["generated_text"][-1]
    assert reply["content"] == f"A {picture.colour} {picture.shape}."
    assert main(["verify", str(toy_k31), "--deep"]) == 0
    assert main(["generate", str(toy_k31), "Hi", "--thinking", "medium", "--max-new-tokens", "2"]) == 0
    assert main(["overlay", str(toy_k31), str(tmp_path / "overlay")]) == 0
    remote = get_class_from_dynamic_module(
        read_json(tmp_path / "overlay" / "config.json")["auto_map"]["AutoModel"], tmp_path / "overlay"
    )
    assert remote.__name__ == "KimiK31ForConditionalGeneration"
    assert torch.equal(
        remote.from_pretrained(tmp_path / "overlay")(ids := random_ids(1, 9)).logits, pipe.model(ids).logits
    )


def test_medium_effort_is_k31s_alone_and_survives_saving(toy_k31, tmp_path):
    AutoProcessor.from_pretrained(toy_k31).save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hi"}]
    for encoder in (
        AutoProcessor.from_pretrained(toy_k31),
        AutoTokenizer.from_pretrained(toy_k31),
        kimi_hf.KimiK3Processor.from_pretrained(tmp_path),
    ):
        assert "`thinking_effort=medium`" in encoder.apply_chat_template(
            messages, tokenize=False, reasoning_effort="medium"
        )
    with pytest.raises(ValueError, match="not 'medium'"):
        AutoProcessor.from_pretrained(toy.MODEL_FOLDER).apply_chat_template(messages, thinking_effort="medium")


def test_the_real_config_gives_the_published_sizes(tmp_path, capsys):
    if not (file := release_folder().with_name("formats") / "Kimi-K3.1-Pro.config.json").exists():
        pytest.skip(f"{file} is missing")
    shutil.copy(file, tmp_path / "config.json")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    saved = {name: x for name, x, _ in as_stored(model, model.state_dict())}
    assert (len(saved), sum(prod(x.shape) * x.element_size() for x in saved.values())) == (497_340, 1_561_217_377_280)

    headers = {name: StoredTensor(name, tuple(x.shape), x.dtype, None) for name, x in saved.items()}
    headers |= {name: StoredTensor.held(name, torch.zeros(128)) for name in saved if name.endswith("A_log")}
    formats = (target_format("w4a8", model, weight) for weight in list_weights(model, Checkpoint(headers)))
    assert sum(len(form.layout(2, 32)) if form else 1 for form in formats) == 993_464
    assert main(["plan", str(tmp_path), "--devices", "16", "--memory", "64GiB", "--context", "1000000"]) == 0
    assert "reads the prompt in chunks" in capsys.readouterr().out


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    model = tiny_model(packed=False, top_k=TOP_K, q_lora_rank=32, n_routed_experts_per_layer=[12, 5, 12, 7])
    model.bfloat16().save_pretrained(folder / "model")
    return folder / "model"


def logits_of(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)(random_ids(2, 15)).logits


@pytest.mark.parametrize("recipe", K31_RECIPES)
def test_eco_techs_folders_with_bfloat16_for_float32(recipe, pruned, tmp_path):
    shutil.copytree(pruned, tmp_path / "narrow", ignore=shutil.ignore_patterns("*.py", "kernel*", "*.safetensors*"))
    write_weights(
        tmp_path / "narrow", {k: x if "dt_bias" in k else x.bfloat16() for k, x in read_weights(pruned).items()}
    )
    twin = quantize_checkpoint(tmp_path / "narrow", tmp_path / recipe, recipe)
    assert read_json(tmp_path / recipe / DESCRIPTION)[
        "language_model.model.layers.1.self_attn.indexer.wq_b.weight"
    ].startswith("W8A8")
    assert error(logits_of(tmp_path / recipe), logits_of(twin)) < OUTPUT_TOLERANCE


def test_convert_writes_eco_techs_recipe(pruned, tmp_path):
    convert(pruned, tmp_path / "ours", "w4a8")
    quantize_checkpoint(pruned, tmp_path / "theirs", "eco")
    ours, theirs = (
        {k: tag for k, tag in read_json(tmp_path / x / DESCRIPTION).items() if "." in k} for x in ("ours", "theirs")
    )
    assert ours == theirs


def test_a_count_of_experts_for_each_layer(pruned):
    model = AutoModelForCausalLM.from_pretrained(pruned, dtype=torch.float32)
    whole = tiny_model(packed=False, top_k=TOP_K, q_lora_rank=32)
    for name, x in model.state_dict().items():
        if "correction_bias" in name:
            whole.get_buffer(name).fill_(-100)  # those that were pruned are never chosen
        whole.state_dict()[name][: len(x)] = x
    expected = whole(random_ids(2, 15)).logits
    assert error(logits_of(pruned), expected) < OUTPUT_TOLERANCE
    assert error(logits_of(pruned, expert_offload="disk", expert_cache=0), expected) < OUTPUT_TOLERANCE
    load = kimi_hf.ExpertLoad(model.train())
    model(random_ids(4, 50))
    assert load.summary()["experts_idle"] < 0.2
    assert main(["plan", str(pruned), "--devices", "2", "--memory", "1GiB"]) == 0
    for counts in ([12, 5, 12], [12, 5, 3, 7]):
        with pytest.raises(ValueError, match="`n_routed_experts_per_layer`"):
            tiny_config(n_routed_experts_per_layer=counts)


@pytest.mark.parametrize(
    ("settings", "tensor", "name"),
    [
        ({"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}, None, "ModelOpt's NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, None, "NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, None, "FP8"),
        ({"group_size": 64, "bits": 8}, None, "MLX"),
        (None, "weight_global_scale", "NVFP4"),
        (None, "weight_scale_2", "NVFP4"),
        (None, "biases", "MLX"),
    ],
)
def test_other_formats_are_refused_by_their_names(settings, tensor, name, toy_k31, tmp_path):
    config = read_json(toy_k31 / "config.json") | ({"quantization_config": settings} if settings else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    further = {f"language_model.model.layers.1.block_sparse_moe.experts.0.w1.{tensor}": torch.ones(1)} if tensor else {}
    write_weights(tmp_path, read_weights(toy_k31) | further)
    with pytest.raises(ValueError, match=f"{name}.*does not read"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_so_is_gguf(tmp_path, capsys):
    (tmp_path / "IQ2").mkdir()
    (file := tmp_path / "IQ2" / "k3.gguf").touch()
    for path in (tmp_path, file):
        assert main(["verify", str(path)]) == 1
        assert "is in GGUF" in "".join(capsys.readouterr())
