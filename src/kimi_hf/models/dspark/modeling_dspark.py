"""DSpark drafts: a few dense layers that read the target's hidden states, and guess a block of tokens in one pass.

Without a mask there is one block, after all the context. With one, as in training, the mask says who sees what,
within a sliding layer's window.
"""

import copy
import os
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicLayer, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, yarn_apply_mscale, yarn_get_mscale
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from ...cache.attention_layers import GrowingLayer
from ...checkpoint.files import Checkpoint, Source, read_settings
from ...checkpoint.pretrained import KernelSwitch
from ...formats.stored_tensors import StoredTensor
from ...layers.mla import product_by_head
from ...layers.norms import RMSNorm
from ...layers.projections import matrix_of
from ...ops.dispatch import OperatorModule
from .configuration_dspark import DSparkDraftConfig, K3DSparkConfig, from_speculators
from .proposer_dspark import DraftProposer, moved

_FEW_TOKENS = 32


class Rotation(NamedTuple):
    cos: Tensor  # [batch, tokens, 1, pairs], in float32
    sin: Tensor
    positions: Tensor  # [batch, tokens]

    def turn(self, x: Tensor, adjacent: bool) -> Tensor:
        """Rotates [batch, tokens, heads, dim]. A pair is two `adjacent` channels, or one from each half."""
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if adjacent else x.chunk(2, -1)
        turned = a * self.cos - b * self.sin, a * self.sin + b * self.cos
        return torch.stack(turned, -1 if adjacent else -2).flatten(-2).to(x.dtype)


class Rope:
    """Rotary position embeddings. This is no module, so that `.to(torch.bfloat16)` cannot round the frequencies."""

    def __init__(self, config: PreTrainedConfig) -> None:
        settings = config.rope_parameters
        with torch.device("cpu"):
            if settings["rope_type"] == "yarn":
                self.frequencies, self.gain = ROPE_INIT_FUNCTIONS["yarn"](config)
                if "mscale" in settings and "attention_factor" not in settings:  # transformers ignores it beside a 0
                    over, under = (settings.get(key, 0) for key in ("mscale", "mscale_all_dim"))
                    self.gain = yarn_get_mscale(settings["factor"], over) / yarn_get_mscale(settings["factor"], under)
                self.gain *= settings.get("attn_factor", 1.0)
            else:
                exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
                self.frequencies, self.gain = settings["rope_theta"] ** -exponents, 1.0

    def __call__(self, positions: Tensor) -> Rotation:
        self.frequencies = frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None, None].float() * frequencies
        return Rotation(angles.cos() * self.gain, angles.sin() * self.gain, positions)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`q` and the result are [batch, tokens, heads, dim]; `k` and `v` are [batch, heads, keys, dim]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask.unsqueeze(1), scale=scale).transpose(1, 2)


class DraftLatentAttention(OperatorModule):
    def __init__(self, config: PreTrainedConfig, causal: bool) -> None:
        super().__init__()
        self.rank, self.shared_dim = config.kv_lora_rank, config.qk_rope_head_dim
        self.key_dim, self.value_dim = config.qk_nope_head_dim, config.v_head_dim
        self.scale = yarn_apply_mscale(config.rope_parameters, (self.key_dim + self.shared_dim) ** -0.5)
        self.causal = causal

        hidden, heads = config.hidden_size, config.num_attention_heads
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (self.key_dim + self.shared_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, self.rank + self.shared_dim, bias=False)
        self.kv_a_layernorm = RMSNorm(self.rank, config.rms_norm_eps)
        self.kv_b_proj = nn.Linear(self.rank, heads * (self.key_dim + self.value_dim), bias=False)
        self.o_proj = nn.Linear(heads * self.value_dim, hidden, bias=False)

    def entries(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Gives what a cache holds of these tokens: latents and shared keys, each [batch, 1, tokens, dim]."""
        latents, shared_keys = self.kv_a_proj_with_mqa(x).unsqueeze(2).split([self.rank, self.shared_dim], -1)
        return self.kv_a_layernorm(latents).transpose(1, 2), rotation.turn(shared_keys, True).transpose(1, 2)

    def forward(
        self, x: Tensor, rotation: Rotation, latents: Tensor, shared_keys: Tensor, mask: Tensor | None
    ) -> Tensor:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(-1, (-1, self.key_dim + self.shared_dim))
        q, q_shared = q[..., : self.key_dim], rotation.turn(q[..., self.key_dim :], True)
        sizes = [self.key_dim, self.value_dim]
        if mask is not None:
            k, v = self.kv_b_proj(latents[:, 0]).unflatten(-1, (-1, sum(sizes))).transpose(1, 2).split(sizes, -1)
            k = torch.cat([k, shared_keys.expand(-1, k.shape[1], -1, -1)], -1)
            return self.o_proj(_masked(torch.cat([q, q_shared], -1), k, v, mask, self.scale).flatten(2))

        to_key, to_value = matrix_of(self.kv_b_proj, latents).unflatten(1, (-1, sum(sizes))).split(sizes, -1)
        q = product_by_head(q, to_key.permute(1, 2, 0))
        # Tokens that all see the same are just more heads of one token.
        queries = (q, q_shared) if self.causal else (q.flatten(1, 2), q_shared.flatten(1, 2))
        out = self.ops.mla_decode(
            queries[0], queries[1], latents[:, 0], shared_keys[:, 0], None, None, self.scale, None
        )
        return self.o_proj(product_by_head(out.reshape(q.shape), to_value.transpose(0, 1)).flatten(2))


class DraftGroupedAttention(nn.Module):
    def __init__(self, config: PreTrainedConfig, causal: bool) -> None:
        super().__init__()
        self.dim, self.causal = config.head_dim, causal
        self.group = config.num_attention_heads // config.num_key_value_heads

        hidden, inner, bias = config.hidden_size, config.num_attention_heads * self.dim, config.attention_bias
        self.q_proj = nn.Linear(hidden, inner, bias=bias)
        self.k_proj = nn.Linear(hidden, inner // self.group, bias=bias)
        self.v_proj = nn.Linear(hidden, inner // self.group, bias=bias)
        self.o_proj = nn.Linear(inner, hidden, bias=bias)
        self.q_norm = RMSNorm(self.dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.dim, config.rms_norm_eps)

    def entries(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Gives what a cache holds of these tokens: keys and values, each [batch, key heads, tokens, dim]."""
        k, v = (projection(x).unflatten(-1, (-1, self.dim)) for projection in (self.k_proj, self.v_proj))
        return rotation.turn(self.k_norm(k), False).transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, rotation: Rotation, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        q = rotation.turn(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.dim))), False)
        if mask is not None and x.shape[1] > _FEW_TOKENS:
            k, v = (entry.repeat_interleave(self.group, 1) for entry in (k, v))
            return self.o_proj(_masked(q, k, v, mask, self.dim**-0.5).flatten(2))

        # Plain products: the scores of a block are small, and cuDNN's attention plans anew for each number of keys.
        batch, tokens = x.shape[:2]
        q = (q * self.dim**-0.5).transpose(1, 2).reshape(batch, k.shape[1], self.group * tokens, self.dim)
        scores = q @ k.mT
        if mask is not None:
            scores = scores.masked_fill(~mask.repeat(1, self.group, 1).unsqueeze(1), -torch.inf)
        elif self.causal:
            later = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
            scores[..., -tokens:].masked_fill_(later.repeat(self.group, 1), -torch.inf)
        out = scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        return self.o_proj(out.view(batch, -1, tokens, self.dim).transpose(1, 2).flatten(2))


_Part = tuple[Tensor, Rotation]  # tokens [batch, tokens, hidden], and the rotation at their positions


class DraftLayer(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, index: int, attention: type[DraftLatentAttention | DraftGroupedAttention]
    ) -> None:
        super().__init__()
        self.index, self.window = index, config.window_of(index)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention(config, config.is_causal_in(index))
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Qwen3MLP(config)

    def forward(self, context: _Part, block: _Part | None, cache: Cache | None, mask: Tensor | None) -> _Part | None:
        seen = self.self_attn.entries(*context)  # context passes through nothing else of the layer
        if cache is not None:
            seen = cache.update(*seen, self.index)
        if block is None:
            return None
        x, rotation = block
        own = self.self_attn.entries(normed := self.input_layernorm(x), rotation)
        if cache is not None and self.window is None:  # in the cache's spare room, since joining would copy it all
            entries = cache.update(*own, self.index)
            cache.layers[self.index].crop(-x.shape[1])
        else:
            entries = [torch.cat(pair, 2) for pair in zip(seen, own, strict=True)]
        if self.window is not None:
            end = seen[0].shape[2] if cache is None else cache.get_seq_length(self.index)
            mask = self._in_window(torch.arange(end - seen[0].shape[2], end, device=x.device), rotation.positions, mask)
        x = x + self.self_attn(normed, rotation, *entries, mask)
        return x + self.mlp(self.post_attention_layernorm(x)), rotation

    def _in_window(self, context: Tensor, block: Tensor, mask: Tensor | None) -> Tensor:
        """Gives the mask [batch, tokens, keys], from the positions of the context's keys and of the block."""
        ages = block.unsqueeze(2) - torch.cat([context.expand(len(block), -1), block], 1).unsqueeze(1)
        seen = (ages < self.window) & (ages >= 0) if self.self_attn.causal else ages < self.window
        return seen if mask is None else seen & mask[..., -seen.shape[2] :]


class ConfidenceHead(nn.Module):
    """The chance that a row's guess is accepted, if those before it were."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1, dtype=torch.float32)

    def forward(self, *features: Tensor) -> Tensor:
        return self.proj(torch.cat(features, -1).to(self.proj.weight.dtype)).float().sigmoid()


class MarkovHead(nn.Module):
    """A bias on a row's logits from the token before it, which the row itself could not know."""

    def __init__(self, vocab_size: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)

    def forward(self, previous: Tensor) -> Tensor:
        return self.markov_w2(self.markov_w1(previous))


class DraftModel(KernelSwitch):
    """The base of both drafts. A draft has neither embeddings nor, as a rule, a head: it borrows the target's."""

    main_input_name = "target_states"
    _no_split_modules = ["DraftLayer", "MarkovHead"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = True
    _keys_to_ignore_on_load_unexpected = [r"^embed_tokens\.", r"^confidence_head\.", r"^(t2d|d2t)$"]
    _keep_in_fp32_modules_strict = ["confidence_head"]

    d2t: Tensor
    _attention: ClassVar[type[DraftLatentAttention | DraftGroupedAttention]]
    _names: ClassVar[tuple[str, str, str]]  # of the context's projection, its norm and the final norm

    def __init__(self, config: PreTrainedConfig) -> None:
        config._check()
        super().__init__(config)
        hidden, outputs = config.hidden_size, config.setting("draft_vocab_size", config.vocab_size)
        states, width = len(config._layer_ids), config.setting("target_hidden_size", hidden)
        projection = nn.Linear(states * width, hidden, False)
        norms = RMSNorm(hidden, config.rms_norm_eps), RMSNorm(hidden, config.rms_norm_eps)
        for name, module in zip(self._names, (projection, *norms), strict=True):
            self.add_module(name, module)
        self.layers = nn.ModuleList(DraftLayer(config, i, self._attention) for i in range(config.num_hidden_layers))
        self.rope = Rope(config)
        each = (RMSNorm(width, config.rms_norm_eps) for _ in range(states))
        self.fc_norm = nn.ModuleList(each) if config.setting("fc_norm") else None

        rank = config.setting("markov_rank")
        self.markov_head = MarkovHead(config.vocab_size, rank, outputs) if rank else None
        self.lm_head = nn.Linear(hidden, outputs, bias=False) if config.setting("has_lm_head") else None
        self.confidence_reads_markov = bool(rank and config.setting("confidence_head_with_markov"))
        inputs = hidden + rank if self.confidence_reads_markov else hidden
        self.confidence_head = ConfidenceHead(inputs) if config.setting("enable_confidence_head") else None
        # Output `i` of a reduced vocabulary stands for the target's id `i + d2t[i]`.
        reduced = outputs < config.vocab_size
        self.register_buffer("d2t", torch.zeros(outputs, dtype=torch.long) if reduced else None)
        self.post_init()

    def forward(
        self,
        target_states: Tensor,  # [batch, context, layers * hidden], of the tokens that are not in the cache
        inputs_embeds: Tensor | None = None,  # [batch, tokens, hidden]
        cache: Cache | None = None,
        position_ids: Tensor | None = None,  # [batch, tokens]; by default they follow the context
        attention_mask: Tensor | None = None,  # [batch, tokens, all context + tokens], true where a token may look
    ) -> Tensor | None:
        """Gives the normalised state of each token of the block. Only the context stays in the cache."""
        project, context_norm, final_norm = (getattr(self, name) for name in self._names)
        if self.fc_norm is not None:
            states = target_states.chunk(len(self.fc_norm), -1)
            target_states = torch.cat([norm(x) for norm, x in zip(self.fc_norm, states, strict=True)], -1)
        context = context_norm(project(target_states))
        past = 0 if cache is None else cache.get_seq_length()
        end, block = past + context.shape[1], None
        rotation = self.rope(torch.arange(past, end, device=context.device)[None])
        if inputs_embeds is not None:
            if position_ids is None:
                position_ids = torch.arange(end, end + inputs_embeds.shape[1], device=inputs_embeds.device)[None]
            block = inputs_embeds, self.rope(position_ids)
        for layer in self.layers:
            block = layer((context, rotation), block, cache, attention_mask)
        return None if block is None else final_norm(block[0])

    def new_cache(self) -> Cache:
        windows = (layer.window for layer in self.layers)
        return Cache([GrowingLayer(DynamicLayer()) if x is None else DynamicSlidingWindowLayer(x) for x in windows])

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """Gives the confidence for rows [..., hidden] and the token before each."""
        if self.confidence_head is None:
            return None
        if not self.confidence_reads_markov or self.markov_head is None:
            return self.confidence_head(hidden).squeeze(-1)
        embed = self.markov_head.markov_w1
        return self.confidence_head(hidden, embed(moved(previous, embed.weight.device)).to(hidden)).squeeze(-1)

    @property
    def target_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def block_logits(self, hidden: Tensor, target: PreTrainedModel) -> Tensor:
        """Gives the logits before the Markov bias, over the draft's vocabulary."""
        if self.lm_head is not None:
            return self.lm_head(hidden).to(hidden.device)
        head = target.get_output_embeddings()  # which may be quantised
        logits = head(moved(hidden, next(head.parameters()).device).to(target.dtype)).to(hidden.device)
        return logits if self.d2t is None else logits[..., self.target_ids.to(hidden.device)]

    def _proposer(self, *arguments: Any) -> DraftProposer:
        return DraftProposer(self, *arguments)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Refuses a checkpoint with tensors too few or too many, which would only show as a slow model."""
        path = pretrained_model_name_or_path
        tensors = Checkpoint.open(Source.of(path, kwargs), kwargs.get("variant")).tensors
        config = copy.deepcopy(kwargs.get("config")) or read_draft_config(path, **kwargs)[1]
        _fit_config(config, tensors)
        options = kwargs | {"config": config, "use_safetensors": True, "output_loading_info": True}
        if f"{cls._names[0]}.weight" not in tensors:  # some exporters give both kinds the same names
            options["key_mapping"] = {
                rf"^{a}\.": f"{b}." for a, b in zip(DSparkDraftModel._names, cls._names, strict=True)
            }
        if isinstance(places := options.get("device_map"), dict) and config.setting("enable_confidence_head"):
            named = "" in places or any(name.startswith("confidence_head") for name in places)
            options["device_map"] = places if named else places | {"confidence_head": next(iter(places.values()))}
        model, report = super().from_pretrained(path, *args, **options)
        for problem, key in (("lacks", "missing_keys"), ("has no use for", "unexpected_keys")):
            if names := sorted(report[key]):
                raise ValueError(f"The draft {path} {problem} {names[0]} ({len(names)} in all)")
        if model.d2t is not None:
            ids = tensors["d2t"].read() + torch.arange(len(model.d2t))
            if ids.min() < 0 or ids.max() >= config.vocab_size or len(ids.unique()) < len(ids):
                raise ValueError(f"`d2t` of the draft {path} must hold offsets to different ids of the vocabulary")
        return (model, report) if kwargs.get("output_loading_info") else model  # type: ignore[return-value]


def _fit_config(config: PreTrainedConfig, tensors: Mapping[str, StoredTensor]) -> None:
    """Fits a draft's config to its tensors.

    A config does not say whether its draft has a head of its own, and may promise a confidence head in vain.
    """
    if "lm_head.weight" in tensors:
        config.has_lm_head = True
    for name in tensors.keys() & {"lm_head.weight", "d2t"}:
        config.draft_vocab_size = tensors[name].shape[0]
    head, rank = tensors.get("confidence_head.proj.weight"), config.setting("markov_rank", 0)
    further = None if head is None else head.shape[-1] - config.hidden_size  # of its inputs
    for settings in (vars(config), getattr(config, "dflash_config", None) or {}):
        if settings.get("enable_confidence_head"):
            settings.update(enable_confidence_head=further in (0, rank), confidence_head_with_markov=bool(further))


class K3DSparkModel(DraftModel):
    config_class = K3DSparkConfig
    _attention = DraftLatentAttention
    _names = ("context_proj", "context_norm", "final_norm")


class DSparkDraftModel(DraftModel):
    config_class = DSparkDraftConfig
    _attention = DraftGroupedAttention
    _names = ("fc", "hidden_norm", "norm")


def load_draft(path: str | os.PathLike[str], *, hidden_states_kind: str | None = None, **kwargs: Any) -> DraftModel:
    """Loads a DSpark draft from a folder or the Hub, for `model.generate(..., assistant_model=draft)`.

    `hidden_states_kind`, "raw" or "materialized", overrides which of the target's states it reads. Other arguments,
    such as `dtype` and `device_map`, go to `from_pretrained`.
    """
    model_class, config = read_draft_config(path, **kwargs)
    if hidden_states_kind is not None:
        config.hidden_states_kind = hidden_states_kind
    return model_class.from_pretrained(path, config=config, **kwargs)


def read_draft_config(path: str | os.PathLike[str], /, **options: Any) -> tuple[type[DraftModel], Any]:
    settings = read_settings(path, "a DSpark draft", **options)
    if (kind := settings.get("speculators_model_type")) == "dspark":
        settings = from_speculators(settings)
    elif kind is not None:
        raise ValueError(f"{path} is not a DSpark draft: its `speculators_model_type` is {kind!r}")
    model_type = settings.get("model_type")
    if model_type == "k3_dspark":
        return K3DSparkModel, K3DSparkModel.config_class.from_dict(settings)
    if model_type == "qwen3" and "DSparkDraftModel" in (settings.get("architectures") or ()):
        return DSparkDraftModel, DSparkDraftModel.config_class.from_dict(settings)
    raise ValueError(f"{path} is not a DSpark draft: it is a {model_type!r} model, {settings.get('architectures')}")
