"""The loss in pieces, and what else a training loop asks of the model itself."""

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers.trainer_utils import load_sharded_checkpoint

from tests.models.test_forward import LargestTensor, picture
from tests.parallel.scenarios import load
from tests.support import GOLDEN, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, tiny_model


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("kimi_hf.layers.loss.LOSS_PIECE", 5)


def loss_and_gradients(model, **inputs):
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    output.loss.backward()
    return output, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def partly_labelled():
    ids = random_ids(2, 16)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}


@pytest.mark.parametrize(
    "options", [{}, {"num_items_in_batch": torch.tensor(100)}, {"shift_labels": random_ids(2, 16, seed=1)}]
)
@pytest.mark.parametrize("scale", [None, 0.5])
def test_pieces_give_the_loss_and_gradients_of_all_the_logits(options, scale):
    model, inputs = tiny_model(logit_scale=scale).train(), partly_labelled() | options
    whole, expected = loss_and_gradients(model, **inputs)
    pieces, gradients = loss_and_gradients(model, **inputs, skip_logits=True)
    assert (whole.logits.shape[:2], pieces.logits) == ((2, 16), None)
    assert error(pieces.loss, whole.loss) < OUTPUT_TOLERANCE
    assert error(gradients, expected) < GRADIENT_TOLERANCE


def test_the_golden_gradients_come_out_of_pieces():
    model, expected = load(GOLDEN / "k3-mxfp4").train(), load_file(GOLDEN / "k3-mxfp4" / "expected.safetensors")
    model.activation_checkpointing_enable()
    model(expected["text.input_ids"], labels=expected["text.input_ids"], skip_logits=True).loss.backward()
    errors = [error(model.get_parameter(key[5:]).grad, expected[key]) for key in expected if key.startswith("grad.")]
    assert max(errors) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("head", ["adapted", "offloaded"])
def test_the_head_is_called(head):
    model, inputs = tiny_model(), partly_labelled()
    if head == "adapted":
        model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    else:
        model.get_output_embeddings().requires_grad_(False)
    whole, expected = loss_and_gradients(model, **inputs)
    if head == "offloaded":
        cpu_offload(model.get_output_embeddings(), "cpu")
    pieces, gradients = loss_and_gradients(model, **inputs, skip_logits=True)
    assert error(pieces.loss, whole.loss) < OUTPUT_TOLERANCE
    assert error(gradients, expected) < GRADIENT_TOLERANCE


def test_logits_are_neither_formed_at_once_nor_kept():
    vocabulary = 20_000
    model, ids, kept = tiny_model(vocab_size=vocabulary).requires_grad_(False), random_ids(1, 101), []
    model.get_decoder().norm.requires_grad_(True)
    with LargestTensor() as watch, torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(ids, labels=ids, skip_logits=True).loss.backward()
    assert watch.size <= model.get_output_embeddings().weight.nbytes < 100 * vocabulary * 4
    assert kept
    assert all(vocabulary not in x.shape for x in kept)


def test_a_batch_without_labels_adds_nothing():
    ids = random_ids(1, 4)
    output, gradients = loss_and_gradients(
        tiny_model(), input_ids=ids, labels=torch.full_like(ids, -100), skip_logits=True
    )
    assert (float(output.loss.detach()), float(gradients.abs().max())) == (0, 0)


def test_logits_are_skipped_only_for_a_loss():
    model, ids = tiny_model(), random_ids(1, 4)
    assert torch.equal(model(ids, skip_logits=True).logits, model(ids).logits)
    with pytest.raises(ValueError, match=r"input's shape, \[1, 4\], not \[1, 3\]"):
        model(ids, labels=ids[:, 1:], skip_logits=True)


def test_the_base_model_takes_images_and_stops_before_the_head():
    model, inputs = tiny_model(), picture(4, 4)
    hidden = model.base_model(**inputs).last_hidden_state
    assert torch.equal(model.get_output_embeddings()(hidden), model(**inputs).logits)
    assert set(model.parameters()) - set(model.base_model.parameters()) == {model.get_output_embeddings().weight}


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}])
def test_router_logits_have_gradients_and_the_bias_has_none(checkpointing):
    model, ids = tiny_model().train(), random_ids(1, 6)
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    output = model(ids, labels=ids, skip_logits=True, output_router_logits=True)
    output.router_logits[-1].sum().backward()
    assert [x.shape for x in output.router_logits] == [(6, 12)] * 3
    assert model.get_decoder().layers[3].block_sparse_moe.gate.weight.grad.abs().min() > 0
    assert not [name for name, _ in model.named_parameters() if "correction_bias" in name]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
def test_saved_tensors_load_as_trainer_loads_them(packed, sharded, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # after each shard, it would take most of the test's time
    saved, model = tiny_model(packed=packed), tiny_model(seed=1, packed=packed)
    saved.save_pretrained(tmp_path, max_shard_size="100KB" if sharded else "1GB")
    if sharded:
        load_sharded_checkpoint(model, tmp_path, strict=False)
    else:
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    assert [name for name, x in model.state_dict().items() if not torch.equal(x, saved.state_dict()[name])] == []
