"""Kimi K3's decoder: KDA and MLA layers with mixtures of experts, joined by attention residuals."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from ...layers.documents import Documents, Step, describe_documents, describe_step
from ...layers.kda import DeltaAttention
from ...layers.mla import LatentAttention
from ...layers.moe import MLP, Experts, MixtureOfExperts, Router, activation_of, expert_shape
from ...layers.norms import ResidualRMSNorm
from ...layers.weights import Weight
from ...quantization.mxfp4_format import Mxfp4
from ...quantization.packed_experts import PackedExperts
from .configuration_kimi_k3 import KimiK3TextConfig
from .pretrained_kimi_k3 import KimiK3PreTrainedModel


class KimiK3DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: KimiK3TextConfig, index: int) -> None:
        super().__init__()
        hidden, block = config.hidden_size, config.attn_res_block_size
        self.mixes = block is not None
        self.opens_block = block is not None and index % block == 0
        self.sparse = config._is_moe_layer(index)

        self.input_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        attention = DeltaAttention if config.layer_types[index] == "linear_attention" else LatentAttention
        self.self_attn = attention(config, index)
        self.post_attention_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        if self.sparse:
            packed = expert_shape(config), activation_of(config), Mxfp4(), Mxfp4()
            experts = PackedExperts(*packed) if config._expert_quantization else Experts(config)
            self.block_sparse_moe = MixtureOfExperts(config, experts)
        else:
            self.mlp = MLP(config, config.intermediate_size)
        if self.mixes:
            self.self_attention_res_norm, self.self_attention_res_proj = Weight(hidden), Weight(1, hidden)
            self.mlp_res_norm, self.mlp_res_proj = Weight(hidden), Weight(1, hidden)

    def forward(
        self, stream: Tensor, update: Tensor | None, *bank: Tensor, layout: Documents | Step, cache: Cache | None
    ) -> tuple[Tensor, ...]:
        """Takes and returns (stream, update, *bank), each [batch, length, hidden].

        The running sum is `stream + update`: each add is left to the norm that follows, which reads both anyway.
        """
        scorer = (self.self_attention_res_norm(), self.self_attention_res_proj()) if self.mixes else ()
        stream, x = self.input_layernorm(stream, update, bank, *scorer)
        update = self.self_attn(x, layout, cache)
        if self.opens_block:
            bank, stream, update = (*bank, stream), update.to(stream.dtype), None

        scorer = (self.mlp_res_norm(), self.mlp_res_proj()) if self.mixes else ()
        stream, x = self.post_attention_layernorm(stream, update, bank, *scorer)
        return stream, self.block_sparse_moe(x) if self.sparse else self.mlp(x), *bank


class KimiK3TextModel(KimiK3PreTrainedModel):
    """The decoder, without a head."""

    config_class = KimiK3TextConfig
    base_model_prefix = "model"
    _auto_classes = ("AutoModel",)
    _keys_to_ignore_on_load_unexpected = [r"^(language_model\.)?lm_head\.", r"^vision_tower\.", r"^mm_projector\."]
    _can_record_outputs = {"router_logits": OutputRecorder(Router, index=0)}

    def __init__(self, config: KimiK3TextConfig) -> None:
        config.check()  # `from_pretrained` may have changed it since it was read
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.mixes = config.attn_res_block_size is not None
        if self.mixes:
            self.output_attn_res_norm = Weight(config.hidden_size)
            self.output_attn_res_proj = Weight(1, config.hidden_size)
        self.norm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`position_ids` only mark where packed documents start. `past_key_values` is another name for `cache`."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`")
        if kwargs.get("output_attentions"):
            raise ValueError("Kimi K3 never forms attention weights, so `output_attentions` is not available")
        stream = self._embed(input_ids) if inputs_embeds is None else inputs_embeds
        cu_seq_lens = kwargs.get("cu_seq_lens", kwargs.get("cu_seq_lens_q"))
        cache = past_key_values if cache is None else cache
        layout, cache = self._prepare(stream, attention_mask, position_ids, cu_seq_lens, cache, use_cache)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        update, hidden_states = None, []
        bank: list[Tensor] = []
        for layer in self.layers:
            if output_hidden_states:
                hidden_states.append(stream if update is None else stream + update)
            stream, update, *bank = layer(stream, update, *bank, layout=layout, cache=cache)

        scorer = (self.output_attn_res_norm(), self.output_attn_res_proj()) if self.mixes else ()
        _, out = self.norm(stream, update, bank, *scorer)
        return MoeModelOutputWithPast(
            last_hidden_state=out, cache=cache, hidden_states=(*hidden_states, out) if output_hidden_states else None
        )

    def _embed(self, input_ids: Any) -> Tensor:
        # On an accelerator a bad id would end the process. Single tokens go unchecked, so decoding never waits.
        if input_ids.shape[-1] > 1 and not torch.compiler.is_compiling() and not input_ids.is_meta:
            outside = (input_ids < 0) | (input_ids >= self.config.vocab_size)
            if outside.any():
                bad = int(input_ids[outside][0])
                raise ValueError(f"`input_ids` has the id {bad}, outside the vocabulary of {self.config.vocab_size}")
        return self.embed_tokens(input_ids)

    def _prepare(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cu_seq_lens: Tensor | None,
        cache: Cache | None,
        use_cache: bool | None,
    ) -> tuple[Documents | Step, Cache | None]:
        batch, length = x.shape[:2]
        if not batch or not length:
            raise ValueError("The input has no tokens")
        checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None or checkpointing:
            documents = describe_documents(batch, length, 0, attention_mask, position_ids, cu_seq_lens)
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            possible = not checkpointing and not documents.packed
            return documents, DynamicCache(config=self.config) if wanted and possible else None

        if not cache.layers:  # a `DynamicCache()`, which cannot know the layers' kinds
            cache.layers = DynamicCache(config=self.config).layers
        if length == 1:
            return describe_step(attention_mask, batch, cache), cache
        past = int(cache.get_seq_length())
        documents = describe_documents(batch, length, past, attention_mask, position_ids, cu_seq_lens)
        if documents.packed:
            raise ValueError("A cache holds one document per row, but `position_ids` or `cu_seq_lens` mark several")
        if 0 <= cache.get_max_length() < documents.seen.length:
            raise ValueError(f"The cache has room for {cache.get_max_length()} tokens, not {documents.seen.length}")
        return documents, cache
