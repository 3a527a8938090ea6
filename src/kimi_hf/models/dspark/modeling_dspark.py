"""DSpark drafts: a few dense layers that read the target's hidden states, and guess a block of tokens in one pass."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from ...layers.norms import RMSNorm
from ..loading.checkpoint_files import Checkpoint, Source
from ..loading.kernel_switch import KernelSwitch
from .attention_dspark import DraftGroupedAttention, DraftLatentAttention, Rope, Rotation
from .configuration_dspark import DSparkDraftConfig, K3DSparkConfig
from .proposer_dspark import DraftProposer, moved

_Part = tuple[Tensor, Rotation]  # tokens [batch, tokens, hidden], and the rotation at their positions


class DraftLayer(nn.Module):
    def __init__(self, config: Any, index: int, attention: type[DraftLatentAttention | DraftGroupedAttention]) -> None:
        super().__init__()
        self.index = index
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Qwen3MLP(config)

    def forward(self, context: _Part, block: _Part | None, cache: Cache | None, mask: Tensor | None) -> _Part | None:
        seen = self.self_attn.entries(*context)  # context passes through nothing else of the layer
        if cache is not None:
            seen = cache.update(*seen, self.index)
        if block is None:
            return None
        x, rotation = block
        normed = self.input_layernorm(x)
        entries = (torch.cat(pair, 2) for pair in zip(seen, self.self_attn.entries(normed, rotation), strict=True))
        x = x + self.self_attn(normed, rotation, *entries, mask)
        return x + self.mlp(self.post_attention_layernorm(x)), rotation


class MarkovHead(nn.Module):
    """A bias on a row's logits from the token before it, which the row itself could not know."""

    def __init__(self, vocab_size: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)

    def forward(self, previous: Tensor) -> Tensor:
        return self.markov_w2(self.markov_w1(previous))


class DraftModel(KernelSwitch, PreTrainedModel):
    """It has neither embeddings nor, as a rule, a head: it borrows the target's."""

    main_input_name = "target_states"
    _no_split_modules = ["DraftLayer", "MarkovHead"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = True
    _keys_to_ignore_on_load_unexpected = [r"^embed_tokens\.", r"^confidence_head\.", r"^t2d$"]

    d2t: Tensor
    _attention: ClassVar[type[DraftLatentAttention | DraftGroupedAttention]]
    _names: ClassVar[tuple[str, str, str]]  # of the context's projection, its norm and the final norm

    def __init__(self, config: Any) -> None:
        config._check()
        super().__init__(config)
        hidden, outputs = config.hidden_size, config._setting("draft_vocab_size", config.vocab_size)
        projection = nn.Linear(len(config._layer_ids) * config._setting("target_hidden_size", hidden), hidden, False)
        norms = RMSNorm(hidden, config.rms_norm_eps), RMSNorm(hidden, config.rms_norm_eps)
        for name, module in zip(self._names, (projection, *norms), strict=True):
            self.add_module(name, module)
        self.layers = nn.ModuleList(DraftLayer(config, i, self._attention) for i in range(config.num_hidden_layers))
        self.rope = Rope(config)

        rank = config._setting("markov_rank")
        self.markov_head = MarkovHead(config.vocab_size, rank, outputs) if rank else None
        self.lm_head = nn.Linear(hidden, outputs, bias=False) if config._setting("has_lm_head") else None
        # Output `i` of a reduced vocabulary stands for the target's id `i + d2t[i]`.
        reduced = config._setting("has_d2t", outputs != config.vocab_size)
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
        """The normalised state of each token of the block. Only the context stays in the cache."""
        project, context_norm, final_norm = (getattr(self, name) for name in self._names)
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

    @property
    def _target_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def _logits(self, hidden: Tensor, target: Any) -> Tensor:
        """Before the Markov bias, over the draft's vocabulary."""
        if self.lm_head is not None:
            return self.lm_head(hidden).to(hidden.device)
        head = target.get_output_embeddings()  # which may be quantised
        logits = head(moved(hidden, next(head.parameters()).device).to(target.dtype)).to(hidden.device)
        return logits if self.d2t is None else logits[..., self._target_ids.to(hidden.device)]

    def _proposer(self, *arguments: Any) -> DraftProposer:
        return DraftProposer(self, *arguments)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Refuses a checkpoint with tensors too few or too many, which would only show as a slow model."""
        Checkpoint.open(Source.of(pretrained_model_name_or_path, kwargs), kwargs.get("variant"))  # names a bad file
        options = kwargs | {"use_safetensors": True, "output_loading_info": True}
        model, report = super().from_pretrained(pretrained_model_name_or_path, *args, **options)
        for problem, key in (("lacks", "missing_keys"), ("has no use for", "unexpected_keys")):
            if names := sorted(report[key]):
                raise ValueError(
                    f"The draft {pretrained_model_name_or_path} {problem} {names[0]} ({len(names)} in all)"
                )
        for settings in (vars(model.config), getattr(model.config, "dflash_config", None) or {}):
            if settings.get("enable_confidence_head"):  # it was not read, so a saved copy must not promise it
                settings["enable_confidence_head"] = False
        return (model, report) if kwargs.get("output_loading_info") else model  # type: ignore[return-value]


class K3DSparkModel(DraftModel):
    config_class = K3DSparkConfig
    _attention = DraftLatentAttention
    _names = ("context_proj", "context_norm", "final_norm")


class DSparkDraftModel(DraftModel):
    config_class = DSparkDraftConfig
    _attention = DraftGroupedAttention
    _names = ("fc", "hidden_norm", "norm")
