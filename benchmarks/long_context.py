"""K3.1 at long contexts: decoding on the deep model, its attention against K3's, and a million tokens on the slice."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kimi_hf.cache.seen_tokens import remember
from kimi_hf.parallel.memory import Workload

from .deep_model import build_deep, deep_config
from .measuring import Ceilings, Row, device, peak_gigabytes, release_memory
from .replies import now
from .slice_model import build_slice, slice_config

INDEXERS = {"index_topk": 2048, "index_head_dim": 128, "index_num_heads": 32}


@dataclass(frozen=True)
class Lengths:
    short: int = 2048
    long: int = 131_072
    longest: int = 1_000_000
    timed: int = 24


def with_indexers(config, sizes: dict):
    latent = config.linear_attn_config["full_attn_layers"]
    switches = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}
    (config := copy.deepcopy(config)).dsa_config = {"dsa_layers": latent, **switches, **sizes}
    config.max_position_embeddings = 2**20
    return config


def _step(model, context: int, lengths: Lengths) -> float:
    """Times a step after a short prompt, with MLA's cache filled up at random. A real prefill takes a minute."""
    ids = torch.randint(model.config.vocab_size, (1, context + 2), device=device())
    cache = model(ids[:, : lengths.short], logits_to_keep=1).cache
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            shapes = ((1, 1, context - lengths.short, x.shape[3]) for x in (layer.keys, layer.values))
            layer.update(*(layer.keys.new_empty(shape).normal_() for shape in shapes))
        else:
            layer.cumulative_length_linear.fill_(context)
    remember(cache, ids.cpu())
    marks = []

    def stopwatch(_, scores):  # and random tokens, since a random model would repeat itself
        marks.append(now())
        return torch.rand_like(scores)

    model.generate(ids, cache=cache, max_new_tokens=lengths.timed + 8, logits_processor=[stopwatch])
    if cache.cached_tokens != context:
        raise RuntimeError("The cache was not used")
    return (marks[-1] - marks[-1 - lengths.timed]) / lengths.timed


def _decoding(config, lengths: Lengths) -> Row:
    model = build_deep(config)
    short, long = (_step(model, context, lengths) for context in (lengths.short, lengths.long))
    name, peer = f"K3.1's decode at {lengths.long:,} tokens", f"at {lengths.short:,}"
    return Row(name, long, limit=1.15 * short, target="1.15 x peer", peer=peer, peer_value=short)


def _in_attention(config, lengths: Lengths, **options) -> float:
    """Gives the milliseconds that a prompt spends in the slice's MLA layer."""
    model, times = build_slice(config), []
    ids = torch.randint(config.vocab_size, (1, lengths.long), device=device())
    model.generate(ids, max_new_tokens=1, **options)  # for Triton's compilation, and cuDNN's plan for each shape
    attention = model.get_decoder().layers[-1].self_attn
    attention.register_forward_pre_hook(lambda *_: times.append(-now()))
    attention.register_forward_hook(lambda *_: times.append(now()))
    model.generate(ids, max_new_tokens=1, **options)
    return sum(times)


def _longest(config, lengths: Lengths) -> Iterator[Row]:
    model, start = build_slice(config), now()
    ids = torch.randint(config.vocab_size, (1, lengths.longest), device=device())
    peak = peak_gigabytes(lambda: model.generate(ids, min_new_tokens=8, max_new_tokens=8))
    yield Row(f"K3.1's slice reads {lengths.longest:,} tokens, and decodes 8", now() - start)
    workload = Workload(model, lengths.longest + 8, 1)
    planned = workload.activations + workload.for_the_head() + sum(map(workload.kept, range(len(workload.layers))))
    yield Row("Its peak beyond the weights", peak, "GB", limit=planned / 1e9, target="`plan`'s estimate")


def measure(_: Ceilings, deep=None, part=None, indexers=INDEXERS, lengths: Lengths | None = None) -> Iterator[Row]:
    lengths = lengths or Lengths()
    yield _decoding(with_indexers(deep or deep_config(), indexers), lengths)
    release_memory()
    part = part or slice_config()
    part.max_position_embeddings = 2**20
    dense, sparse = (_in_attention(config, lengths) for config in (part, with_indexers(part, indexers)))
    name = f"K3.1's attention layer, a prompt of {lengths.long:,}"
    yield Row(name, sparse, limit=dense / 1.5, target="1.5 x as fast", peer="K3's", peer_value=dense)
    release_memory()
    yield Row("K3's, with the prompt in one piece", _in_attention(part, lengths, prefill_chunk_size=lengths.long))
    release_memory()
    yield from _longest(with_indexers(part, indexers), lengths)
