"""Trainer and PEFT as they come, and the count of the experts' tokens."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from kimi_hf import ConversationCollator, ExpertLoad, read_conversations
from tests.models.test_forward import picture
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, tiny_model
from tests.training.samples import GradientLog, demo_model, gradients, joined, pictures, record, write_lines


def test_accumulation_equals_one_large_batch(processor, tmp_path):
    pictures(1)[0].save(tmp_path / "a.png")
    records = [record(["a.png"] * count, answer="A shape. " * (1 + 2 * count)) for count in (0, 1, 2, 0)]
    collator, results = ConversationCollator(processor, thinking=False), []
    data = read_conversations(write_lines(tmp_path / "a.jsonl", records), collator)
    for rows, steps in ((4, 1), (1, 4)):
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps, "max_steps": 1}
        arguments = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", max_grad_norm=0, **sizes)
        trainer = Trainer(demo_model(), arguments, collator, data, callbacks=[log := GradientLog()])
        results.append((torch.tensor(trainer.train().training_loss), joined(log.steps[0])))
    assert error(results[1][0], results[0][0]) < OUTPUT_TOLERANCE
    assert error(results[1][1], results[0][1]) < GRADIENT_TOLERANCE


def adapted():
    """With an adapter that is not zero on every linear module, and on the patch embedding."""
    torch.manual_seed(0)
    model = tiny_model()
    targets = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear | torch.nn.Conv2d)]
    return get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def prefill_and_step(model, inputs):
    output = model(**inputs, use_cache=True)
    return torch.cat([output.logits, model(input_ids=random_ids(1, 1), cache=output.cache).logits], 1)


@pytest.mark.parametrize("checkpointing", [{"use_reentrant": False}, {"use_reentrant": True}])
def test_every_adapter_is_trained_and_checkpointing_changes_nothing(checkpointing):
    inputs, found = picture(4, 4), []
    for checkpointed in (False, True):
        model = adapted().train()
        model.base_model.model.vision_tower.patch_embed.requires_grad_(False)
        if checkpointed:
            model.activation_checkpointing_enable(checkpointing)
        model(**inputs, labels=inputs["input_ids"], skip_logits=True).loss.backward()
        assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
        found.append(gradients(model))
    for part in ("self_attn.f_b_proj", "kv_b_proj", "shared_experts", "routed_expert_up_proj", "wqkv", "mm_projector"):
        assert any(part in name for name in found[0])
    assert error(*map(joined, found)) < GRADIENT_TOLERANCE


@torch.no_grad()
def test_prefill_and_decoding_with_adapters_equal_the_merged_and_the_reloaded_model(tmp_path):
    model, inputs = adapted(), picture(4, 4)
    logits = prefill_and_step(model, inputs)
    assert error(logits, prefill_and_step(tiny_model(), inputs)) > 0.1
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert torch.equal(prefill_and_step(PeftModel.from_pretrained(tiny_model(), tmp_path / "adapter"), inputs), logits)
    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert error(prefill_and_step(type(merged).from_pretrained(tmp_path / "merged"), inputs), logits) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("target", ["q_conv1d", "gate", "mlp_res_proj"])
def test_a_weight_that_a_fused_operator_reads_takes_no_adapter(target):
    with pytest.raises(ValueError, match="is not supported"):
        get_peft_model(tiny_model(), LoraConfig(target_modules=[target]))


def test_expert_load_counts_each_real_token_once():
    model, ids = tiny_model(), random_ids(2, 9)
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    load, always = ExpertLoad(model, training_only=True), ExpertLoad(model)
    logits = model(ids, attention_mask=mask, output_router_logits=True).router_logits  # not in training mode
    routers = [layer.block_sparse_moe.gate for layer in model.get_decoder().layers[1:]]
    scores = [
        x[mask.flatten()].sigmoid() + gate.e_score_correction_bias for x, gate in zip(logits, routers, strict=True)
    ]
    top_k = model.config.text_config.num_experts_per_token
    expected = torch.stack([x.topk(top_k).indices.flatten().bincount(minlength=12) for x in scores])

    model.train().activation_checkpointing_enable()
    model(ids, attention_mask=mask, labels=ids).loss.backward()
    assert torch.equal(load.counts(), expected)
    assert torch.equal(always.counts(), 2 * expected)
    assert torch.allclose(always.weights().sum(1), torch.tensor(2 * 13 * routers[0].weighting[2]))
    figures = {
        "expert_load_max": int(expected.max()) / (13 * top_k / 12),
        "experts_idle": int((expected == 0).sum()) / 36,
    }
    assert load.summary() == pytest.approx(figures)
    load.remove()
    model(ids)
    assert load.summary() == {}
