import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

from kimi_hf.experts.device_products import Products
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

PLACEHOLDER = 277
GREEDY = {"max_new_tokens": 6, "suppress_tokens": [PLACEHOLDER]}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def left_padded(rows):
    longest = max(map(len, rows))
    ids = torch.stack([torch.nn.functional.pad(row, (longest - len(row), 0)) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(longest) >= torch.tensor([[longest - len(r)] for r in rows])).long(),
    }


def with_images(count, seed):
    """A row of ids with `count` images of six features each."""
    pieces = [
        piece for index in range(count) for piece in (random_ids(3, seed=seed + index), torch.full((6,), PLACEHOLDER))
    ]
    pixels = torch.randn(24 * count, 3, 14, 14, generator=torch.Generator().manual_seed(seed))
    return torch.cat([*pieces, random_ids(4, seed=seed)]), pixels, torch.tensor([[1, 4, 6]] * count).view(-1, 3).long()


def batch_of(samples):
    rows, pixels, grids = zip(*samples, strict=True)
    images = {"pixel_values": torch.cat(pixels), "grid_thws": torch.cat(grids)}
    return left_padded(rows) | (images if len(images["grid_thws"]) else {})


def compiling(backend=None):
    """A config that compiles on the CPU, and the graphs that it will have made."""
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return (backend or torch._dynamo.lookup_backend("aot_eager"))(graph, inputs)

    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=record, mode=None)
    config._compile_all_devices = True
    return config, graphs


def logits_of(model, **inputs):
    return torch.stack(model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True).logits, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 5},
        {"prefill_chunk_size": 7, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_a_padded_batch_with_images_equals_its_rows_uncached(model, options):
    samples = [with_images(count, seed=10 * count) for count in (1, 0, 3)]
    batched = logits_of(model, **batch_of(samples), **options)
    for row, sample in zip(batched, samples, strict=True):
        assert error(row, logits_of(model, **batch_of([sample]), use_cache=False)[0]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beams_equal_uncached_beams(model, cache):
    inputs = batch_of([with_images(2, seed=1), with_images(1, seed=2)]) | GREEDY
    beams = {"num_beams": 3, "num_return_sequences": 2}
    cached = model.generate(**inputs, **beams, cache_implementation=cache)
    assert len(cached) == 4
    assert torch.equal(cached, model.generate(**inputs, **beams, use_cache=False))


def test_sampling_several_sequences_equals_uncached_sampling(model):
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        inputs = batch_of([with_images(1, seed=3)]) | GREEDY
        results.append(model.generate(**inputs, do_sample=True, num_return_sequences=3, use_cache=use_cache))
    assert torch.equal(*results)
    assert len(results[0].unique(dim=0)) == 3


def test_a_streamer_gets_every_token(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.ended = True

    tokens = model.generate(random_ids(1, 5), streamer=(streamer := Streamer()), **GREEDY)
    assert torch.cat([piece.flatten() for piece in streamer]).tolist() == tokens[0].tolist()
    assert streamer.ended


@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("kind", ["dynamic", "bare", "static"])
def test_a_cache_continues_over_turns_with_images_and_padding(model, kind, chunk):
    caches = {
        "dynamic": DynamicCache(config=model.config),
        "bare": DynamicCache(),
        "static": StaticCache(model.config, 99),
    }
    first, second = [with_images(1, seed=1), with_images(0, seed=2)], [with_images(1, seed=3), with_images(2, seed=4)]
    opening, follow_up = batch_of(first), batch_of(second)
    tokens = model.generate(**opening, **GREEDY, cache=caches[kind])
    in_order = [first[0], second[0], first[1], second[1]]
    whole = {
        "input_ids": torch.cat([tokens, follow_up["input_ids"]], 1),
        "attention_mask": torch.cat(
            [opening["attention_mask"], torch.ones(2, 6).long(), follow_up["attention_mask"]], 1
        ),
        "pixel_values": torch.cat([sample[1] for sample in in_order]),
        "grid_thws": torch.cat([sample[2] for sample in in_order]),
    }
    continued = logits_of(model, **whole, cache=caches[kind], prefill_chunk_size=chunk)
    assert error(continued, logits_of(model, **whole, use_cache=False)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_forward_takes_the_cache_under_either_name(model, name):
    ids = random_ids(2, 9)
    step = model(ids[:, 8:], **{name: model(ids[:, :8]).cache}).logits
    assert error(step, model(ids).logits[:, 8:]) < OUTPUT_TOLERANCE


def test_the_cache_holds_latents_and_decoding_does_not_expand_them(model):
    cache = model(random_ids(2, 9)).cache
    assert (cache.layers[1].keys.shape, cache.layers[1].values.shape) == ((2, 1, 9, 32), (2, 1, 9, 16))
    expansion = model.language_model.model.layers[1].self_attn.kv_b_proj
    with patch.object(expansion, "forward", wraps=expansion.forward) as expand:
        model(random_ids(2, 1), cache=cache)
        assert not expand.called
        model(random_ids(2, 9))
        assert expand.called


def test_only_the_last_positions_logits_are_computed(model):
    lengths = []
    with model.get_output_embeddings().register_forward_hook(lambda _, x, out: lengths.append(out.shape[1])):
        model.generate(random_ids(1, 9), **GREEDY)
    assert set(lengths) == {1}


@pytest.mark.filterwarnings("error:Dynamo detected")
@pytest.mark.parametrize("padded", [False, True])
def test_decoding_compiles_to_one_graph(model, padded):
    config, graphs = compiling()
    inputs = left_padded([random_ids(9), random_ids(5 if padded else 9, seed=1)])
    compiled = logits_of(model, **inputs, cache_implementation="static", compile_config=config, prefill_chunk_size=4)
    assert error(compiled, logits_of(model, **inputs)) < OUTPUT_TOLERANCE
    assert len(graphs) == 1
    assert "kimi_hf.kda_step" in graphs[0].code


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_get_the_answers_they_get_alone(model, compiled):
    running, overlaps = [], []

    def backend(graph, inputs):  # like a captured graph, it must not be entered twice at once
        def run(*arguments):
            running.append(None)
            outputs = graph(*arguments)
            overlaps.append(len(running) > 1)
            running.pop()
            return outputs

        return run

    static = {"cache_implementation": "static", "max_cache_len": 99}
    if compiled:
        static["compile_config"] = compiling(backend)[0]
    jobs = [{"input_ids": random_ids(1, 8 + seed, seed=seed)} | (static if seed else {}) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda job: logits_of(model, **job), jobs))
    for job, answer in zip(jobs, answers, strict=True):
        assert error(answer, logits_of(model, input_ids=job["input_ids"])) < OUTPUT_TOLERANCE
    assert overlaps == [False] * (15 if compiled else 0)


@pytest.mark.parametrize(
    ("problem", "setting"),
    [(KeyboardInterrupt, "dynamic"), (torch.OutOfMemoryError, "static"), (KeyboardInterrupt, "offloaded experts")],
)
def test_an_error_or_an_interrupt_leaves_the_model_usable(model, problem, setting, tmp_path, monkeypatch):
    inputs, calls = batch_of([with_images(1, seed=1)]), itertools.count()
    expected, cache = logits_of(model, **inputs), DynamicCache()
    if setting == "offloaded experts":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, expert_offload="disk", expert_cache="50KB")
    elif setting == "static":
        inputs["cache_implementation"], cache = "static", StaticCache(model.config, 40)

    def fail(*arguments, **options):  # in a decoding step
        if next(calls) == 4:
            raise problem
        return forward(*arguments, **options)

    forward = Products.multiply
    with monkeypatch.context() as patch, pytest.raises(problem):  # noqa: PT012
        patch.setattr(Products, "multiply", fail)
        logits_of(model, **inputs | {"cache_implementation": None}, cache=cache)
    with ThreadPoolExecutor(1) as thread:  # which would wait for ever on a lock that was left held
        assert error(thread.submit(logits_of, model, **inputs).result(60), expected) < OUTPUT_TOLERANCE


def test_a_cache_that_cannot_be_continued_is_refused(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = model(random_ids(1, 5)).cache
    first_layer = model.get_decoder().layers[0].self_attn.o_proj
    with first_layer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.generate(random_ids(1, 6), cache=cache, **GREEDY)
    with pytest.raises(ValueError, match="layers hold from 5 to 6 tokens"):
        model.generate(random_ids(1, 9), cache=cache, **GREEDY)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_a_bad_prompt_is_refused_before_any_layer_runs(model, options):
    context, calls = model.config.text_config.max_position_embeddings, []
    for inputs, message in [
        ({"input_ids": random_ids(1, context + 1)}, f"has {context + 1} tokens, and the model's context is {context}"),
        ({"input_ids": random_ids(1, 0)}, "no tokens"),
        ({"input_ids": random_ids(0, 3)}, "no tokens"),
        ({"inputs_embeds": torch.zeros(1, 0, 96)}, "no tokens"),
        ({"input_ids": random_ids(3)}, r"must be integers \[batch, tokens\]"),
        ({"input_ids": torch.tensor([[320]])}, "id 320, outside the vocabulary"),
        ({"input_ids": torch.tensor([[5, -100]])}, "id -100, outside the vocabulary"),
        ({"input_ids": random_ids(1, 3), "attention_mask": torch.zeros(1, 3)}, "Row 0 of the prompt is all padding"),
        ({"input_ids": torch.tensor([[7, 7]]), "pad_token_id": 7}, "Row 0 of the prompt is all padding"),
    ]:
        with model.register_forward_pre_hook(lambda *_: calls.append(None)), pytest.raises(ValueError, match=message):
            model.generate(**inputs, **options, **GREEDY)
    assert not calls


def test_bad_input_is_named(model):
    ids, pixels, grids = with_images(1, seed=0)
    with pytest.raises(ValueError, match="6 image placeholders, but the images give 12"):
        model(ids[None], pixels.repeat(2, 1, 1, 1), grids.repeat(2, 1))
    with pytest.raises(ValueError, match="image placeholders, but no images"):
        model.generate(ids[None], **GREEDY)
    with pytest.raises(ValueError, match="`pixel_values` is"):
        model(ids[None], pixels[1:], grids)
    with pytest.raises(ValueError, match="1 to 4 frames"):
        model(ids[None], pixels.repeat(5, 1, 1, 1), torch.tensor([[5, 4, 6]]))
    with pytest.raises(ValueError, match="no tokens"):
        model(random_ids(1, 0))
    with pytest.raises(ValueError, match="Row 1 of the prompt is all padding"):
        model.generate(random_ids(2, 3), attention_mask=torch.tensor([[1, 1, 1], [0, 0, 0]]), **GREEDY)
    with pytest.raises(ValueError, match="`attention_mask` must be"):
        model(random_ids(2, 3), attention_mask=torch.ones(2, 1, 3, 3))
    with pytest.raises(ValueError, match="`attention_mask` must be"):
        model(random_ids(2, 1), attention_mask=torch.ones(2, 1), cache=model(random_ids(2, 3)).cache)
    with pytest.raises(ValueError, match="id 320, outside the vocabulary"):
        model(torch.tensor([[1, 320]]))
    with pytest.raises(ValueError, match="room for 4 tokens"):
        model(random_ids(1, 5), cache=StaticCache(model.config, 4))
