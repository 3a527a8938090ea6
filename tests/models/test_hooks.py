"""What hooks read and steer on K3. `relatives/test_stock.py` compares the other families with their native classes."""

from contextlib import ExitStack, suppress

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, StaticCache

import kimi_hf
from kimi_hf.upstream.torch_internals import TorchDispatchMode
from tests.models.relatives.tiny import WRITERS
from tests.support import GOLDEN, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, tiny_model

GREEDY = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def layers_and_norms(model):
    decoder = model.get_decoder()
    return [*decoder.layers, *(layer.input_layernorm for layer in decoder.layers), decoder.norm]


def watch(stack, modules):
    seen = {module: [] for module in modules}
    for module in modules:
        stack.enter_context(module.register_forward_hook(lambda at, args, out: seen[at].append((*args, out))))
    return seen


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("changes", [{}, {"top_k": 4}, {"attn_res_block_size": None}])
def test_hooks_read_the_hidden_states(use_cache, changes):
    model, ids = tiny_model(**changes), random_ids(2, 7)
    decoder, options = model.get_decoder(), GREEDY | {"use_cache": use_cache, "output_hidden_states": True}
    plain, raw, mixed = (
        model.generate(ids, **options, hidden_states_kind=kind).hidden_states for kind in (None, "raw", "materialized")
    )
    with ExitStack() as stack:
        seen = watch(stack, layers_and_norms(model))
        model.generate(ids, **GREEDY, use_cache=use_cache)
    for step in range(3):
        pairs = [*zip(seen[decoder.norm][step], (mixed[step][-1], plain[step][-1]), strict=True)]
        for index, layer in enumerate(decoder.layers):
            pairs += zip(seen[layer][step], raw[step][index : index + 2], strict=True)
            pairs.append((seen[layer.input_layernorm][step][0], mixed[step][index]))
        assert max(error(*pair) for pair in pairs) < OUTPUT_TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize("index", range(3))
def test_steering_a_layers_output_is_steering_the_next_ones_input(index):
    model, ids = tiny_model(), random_ids(1, 6)
    layers, push = model.get_decoder().layers, torch.randn(96, generator=torch.Generator().manual_seed(0))
    with layers[index].register_forward_hook(lambda _, __, out: out + push):
        reply = model.generate(ids, **GREEDY)
    with layers[index + 1].register_forward_pre_hook(lambda _, args: args[0] + push):
        whole = model(reply.sequences[:, :-1]).logits[:, -3:]
    assert error(torch.stack(reply.logits, 1), whole) < OUTPUT_TOLERANCE
    assert error(model(reply.sequences[:, :-1]).logits[:, -3:], whole) > 0.05


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_hooks_change_no_gradient_and_backward_hooks_get_the_hidden_states(reentrant):
    model, ids, gradients = tiny_model(packed=False, vision=False).train(), random_ids(1, 6), []
    out = model(ids, labels=ids, output_hidden_states=True)
    weights = {name: x for name, x in model.named_parameters() if "layers.0.self_attention_res" not in name}
    expected = torch.autograd.grad(out.loss, list(weights.values()))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_decoder().layers[1].register_full_backward_hook(lambda _, __, found: gradients.extend(found))
    with ExitStack() as stack:
        watch(stack, layers_and_norms(model))
        model(ids, labels=ids).loss.backward()
    assert max(error(x.grad, wanted) for x, wanted in zip(weights.values(), expected, strict=True)) < GRADIENT_TOLERANCE
    assert [x.shape for x in gradients] == [(1, 6, 96)]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.run = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.run.append(operation)
        return operation(*args, **kwargs or {})


@torch.no_grad()
def test_a_hook_costs_only_while_it_is_there():
    model, ids = tiny_model(), random_ids(1, 4)

    def operations():
        with Operations() as log:
            model(ids, use_cache=False)
        return log.run

    operations()
    before = operations()
    with model.get_decoder().layers[1].register_forward_hook(lambda *_: None):
        assert len(operations()) == len(before) + 2  # the sum after the layer, and its zero update
    assert operations() == before


def test_a_hook_that_returns_a_tuple_is_named():
    model = tiny_model()
    model.get_decoder().layers[1].register_forward_hook(lambda _, __, out: (out,))
    with pytest.raises(TypeError, match="must return a tensor or None, not a tuple"):
        model(random_ids(1, 3))


@pytest.mark.parametrize("family", ["k3", *WRITERS])
def test_every_hook_fires_in_each_pass_or_is_refused(family, tmp_path):
    folder = GOLDEN / "k31-mxfp4" if family == "k3" else WRITERS[family](tmp_path)
    model, passes = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for name, module in model.get_decoder().named_modules():
        if not isinstance(module, torch.nn.ModuleList):
            with suppress(ValueError):
                module.register_forward_hook(lambda *_, name=name: passes[name].append(1))
                passes[name] = []
    model.generate(random_ids(1, 9), eos_token_id=None, **GREEDY)
    assert len(passes) > 30
    assert [name for name, fired in passes.items() if len(fired) < 3] == []


@pytest.mark.parametrize("adapted", [False, True])
def test_a_hook_on_one_matrix_of_the_experts_is_refused(adapted):
    model = tiny_model()
    if adapted:
        get_peft_model(model, kimi_hf.prepare_lora(model, LoraConfig(r=2, target_modules=["w1"])))
    matrix = model.get_decoder().layers[1].block_sparse_moe.experts.w1
    for register in (matrix.register_forward_hook, matrix.register_full_backward_hook):
        with pytest.raises(ValueError, match="would never fire"):
            register(print)
    with pytest.raises(ValueError, match="hook on one matrix"), matrix.register_forward_pre_hook(print):
        model(random_ids(1, 3))


@torch.no_grad()
@pytest.mark.parametrize("top_k", [None, 4])
@pytest.mark.parametrize("static", [False, True])
def test_eager_attention_gives_mlas_weights(top_k, static):
    model, mask = tiny_model(top_k=top_k), (torch.arange(7) >= torch.tensor([[0], [2]])).long()
    inputs = {"input_ids": random_ids(2, 7), "attention_mask": mask}
    with pytest.raises(ValueError, match='attn_implementation="eager"'):
        model(**inputs, output_attentions=True)
    fused = model.generate(**inputs, **GREEDY)
    model.set_attn_implementation("eager")
    cache = {"cache": StaticCache(model.config, 16)} if static else {}
    reply = model.generate(**inputs, **GREEDY, **cache, output_attentions=True)
    assert error(torch.stack(reply.logits), torch.stack(fused.logits)) < OUTPUT_TOLERANCE

    mask = torch.cat([mask, mask.new_ones(2, 2)], 1)
    whole = model(reply.sequences[:, :-1], attention_mask=mask, output_attentions=True).attentions
    assert len(whole) == model.config.text_config.layer_types.count("full_attention")
    for weights, prompt, step in zip(whole, reply.attentions[0], reply.attentions[-1], strict=True):
        assert max(error(prompt, weights[:, :, :7, :7]), error(step, weights[:, :, -1:])) < OUTPUT_TOLERANCE
        assert error(weights.sum(-1), mask[:, None].expand(weights.shape[:3])) < OUTPUT_TOLERANCE
        assert torch.equal((weights[:, 0] > 0).sum(-1), mask.cumsum(1).clamp_max(top_k or 9))


@torch.no_grad()
def test_packed_documents_have_no_weight_on_each_other():
    model, ids = tiny_model(), random_ids(1, 7)
    model.set_attn_implementation("eager")
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), output_attentions=True).attentions[1][0, 0]
    alone = (model(part, output_attentions=True).attentions[1][0, 0] for part in ids.split([3, 4], 1))
    assert error(packed, torch.block_diag(*alone)) < OUTPUT_TOLERANCE
