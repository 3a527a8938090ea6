"""However the tokens arrive, cached, padded, packed or in chunks, each gets the logits that it gets alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, CompileConfig, StaticCache

import kimi_hf  # noqa: F401
from kimi_hf.layers import sparse_mla
from kimi_hf.ops import attention as sparse_attention
from kimi_hf.ops import attention as window_attention
from tests.models.relatives.behaviour import GREEDY, LENGTH, behaviour, padded_prompts, token_ids
from tests.models.relatives.comparison import assert_same
from tests.models.relatives.tiny import TOP_K, WINDOW, media_inputs
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error


def decoded(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **GREEDY | options).logits, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 6},
        {"prefill_chunk_size": 6, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_each_row_of_a_padded_batch_decodes_as_it_does_alone(model, options):
    inputs = padded_prompts()
    reply = model.generate(**inputs, **GREEDY | options | {"max_new_tokens": 7})
    for row, padding in enumerate((inputs["attention_mask"] == 0).sum(1)):
        alone = model(reply.sequences[row : row + 1, padding:-1], use_cache=False).logits[0, -7:]
        assert error(torch.stack(reply.logits)[:, row], alone) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("static", [False, True])
def test_token_by_token_from_before_the_window_to_beyond_the_top_k(model, static):
    ids = token_ids(2, TOP_K + 4)
    cache, logits = StaticCache(model.config, 40) if static else None, []
    with torch.no_grad():
        for token in ids.split(1, 1):
            out = model(token, cache=cache)
            cache = out.cache
            logits.append(out.logits)
    assert error(torch.cat(logits, 1), model(ids).logits) < OUTPUT_TOLERANCE


def test_beams_and_guessed_tokens(model):
    inputs = {"input_ids": token_ids(1, 8).repeat(1, 3), "max_new_tokens": 6}
    assert torch.equal(model.generate(**inputs, num_beams=2), model.generate(**inputs, num_beams=2, use_cache=False))
    assert torch.equal(model.generate(**inputs, prompt_lookup_num_tokens=3), model.generate(**inputs))


def test_a_static_window_is_reused_after_a_reset_and_refuses_to_take_back_what_it_overwrote(folders):
    model = AutoModelForCausalLM.from_pretrained(folders["dots"])
    inputs, cache = {"input_ids": token_ids(1, LENGTH)}, StaticCache(model.config, 2 * LENGTH)
    first = decoded(model, inputs, cache=cache)
    cache.reset()
    assert torch.equal(decoded(model, inputs, cache=cache), first)
    with pytest.raises(ValueError, match="cannot take tokens back"):
        cache.layers[-1].crop(-1)


def test_a_later_turn_brings_media_that_the_cache_has_seen(model, family):
    media = media_inputs(family)
    first = model.generate(**media, **GREEDY)
    media["input_ids"] = torch.cat([first.sequences, token_ids(1, 3)], 1)
    expected = decoded(model, media)
    assert error(decoded(model, media, cache=first.cache), expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_packed_documents_do_not_leak(model, marks):
    lengths = [LENGTH, 1, WINDOW - 2, TOP_K + 3]
    ids = token_ids(1, sum(lengths))
    given = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None],
        "cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0),
    }
    alone = torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)
    assert error(model(ids, **{marks: given[marks]}).logits, alone) < OUTPUT_TOLERANCE
    assert error(model(ids).logits, alone) > 0.1


def test_blocks_of_queries_change_nothing(folders, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(folders["dots"])
    whole = behaviour(model)
    monkeypatch.setattr(sparse_mla, "QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(window_attention, "_QUERIES_AT_ONCE", 4)
    monkeypatch.setattr(sparse_attention, "_PRODUCTS_AT_ONCE", 1000)
    assert_same(behaviour(model), whole)


class Sizes(TorchDispatchMode):
    """The shapes of the tensors that are made."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.shapes |= {x.shape for x in tree_leaves(result) if torch.is_tensor(x)}
        return result


def test_only_the_indexer_reads_the_whole_context(folders, monkeypatch):
    model, context = AutoModelForCausalLM.from_pretrained(folders["dots"]).requires_grad_(False), 307
    monkeypatch.setattr(sparse_mla, "QUERIES_AT_ONCE", 50)
    monkeypatch.setattr(window_attention, "_QUERIES_AT_ONCE", 50)
    cache = StaticCache(model.config, context + 4)
    with Sizes() as prefill:
        model(token_ids(1, context), cache=cache)
    assert not [shape for shape in prefill.shapes if shape.count(context) > 1]

    with Sizes() as step:
        model(token_ids(1, 1), cache=cache)
    widths = {shape.numel() // (context + 4) for shape in step.shapes if context + 4 in shape}
    # The cache's own update, and the scores: each index head's, and their sum.
    sparse = model.config.per_layer_config[0]
    cached = {sparse.kv_lora_rank, sparse.qk_rope_head_dim + sparse.index_head_dim}
    assert widths == {*cached, sparse.index_n_heads, 1}
    assert sparse.num_attention_heads not in widths


def test_decoding_compiles_to_one_graph(model, family):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    compiled = decoded(model, padded_prompts(), cache_implementation="static", compile_config=config, max_new_tokens=5)
    assert error(compiled, decoded(model, padded_prompts(), max_new_tokens=5)) < OUTPUT_TOLERANCE
    assert len(graphs) == 1
    assert ("kimi_hf.mla_decode" if family == "k25" else "kimi_hf.sparse_mla") in graphs[0]


def test_the_kernels_run(model, family, kernels_run, device):
    ids = token_ids(1, TOP_K + 1).to(device)
    model.to(device)
    found = decoded(model, {"input_ids": ids}, max_new_tokens=2)
    assert kernels_run >= {"rms_norm", "residual_mix", "route", "glu"}
    assert kernels_run >= ({"mla_decode"} if family == "k25" else {"choose_tokens", "sparse_mla"})
    model.use_kernels = False
    assert error(found, decoded(model, {"input_ids": ids}, max_new_tokens=2)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_the_loss_in_pieces_keep_the_gradients(model, family, reentrant):
    inputs = media_inputs(family)
    inputs["labels"] = inputs["input_ids"] % 256

    def gradients(**options):
        model.train().zero_grad()
        out = model(**inputs, **options)
        out.loss.backward()
        return out, {name: x.grad for name, x in model.named_parameters() if x.requires_grad}

    plain, expected = gradients()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    out, found = gradients(skip_logits=True)
    assert out.logits is None
    assert error(out.loss, plain.loss) < OUTPUT_TOLERANCE
    for name, gradient in expected.items():
        assert "k_proj.bias" in name or error(found[name], gradient) < GRADIENT_TOLERANCE, name


def test_a_cast_keeps_the_rotation_and_the_routers_bias(model):
    before = {name: x.clone() for name, x in model.get_decoder().named_buffers()}
    model.bfloat16()
    assert all(torch.equal(x, before[name]) for name, x in model.get_decoder().named_buffers())
    assert decoded(model, padded_prompts()).isfinite().all()


def test_hidden_states_and_router_logits(model):
    out, config = model(token_ids(2, 5), output_hidden_states=True, output_router_logits=True), model.config.text_config
    assert [x.shape for x in out.hidden_states] == [(2, 5, 64)] * (config.num_hidden_layers + 1)
    assert [x.shape for x in out.router_logits] == [(10, 8)] * (config.num_hidden_layers - 1)
    assert torch.equal(model.lm_head(out.hidden_states[-1]), out.logits)
