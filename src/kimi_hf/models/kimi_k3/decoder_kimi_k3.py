"""Kimi K3's decoder: KDA and MLA layers with mixtures of experts, joined by attention residuals."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.output_capturing import OutputRecorder, capture_outputs, selected_hidden_states

from ...experts.routed_experts import experts_for
from ...layers.decoder_inputs import DecoderInputs, document_offsets
from ...layers.decoder_loop import LayerPass, run_layers
from ...layers.documents import Documents, Step
from ...layers.kda import DeltaAttention
from ...layers.mla import LatentAttention
from ...layers.moe import MLP, MixtureOfExperts, Router
from ...layers.norms import ResidualRMSNorm
from ...layers.weights import Weight
from ...ops.normalization import mix_residuals
from ...placement.memory_room import room_for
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
            self.block_sparse_moe = MixtureOfExperts(config, experts_for(config))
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


class KimiK3TextModel(DecoderInputs, KimiK3PreTrainedModel):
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
        output_hidden_states: bool | int | Sequence[int] | None = None,
        past_key_values: Cache | None = None,
        hidden_states_kind: str | None = None,
        _on_hidden_states: Callable[[tuple[Tensor | None, ...]], object] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`position_ids` only mark where packed documents start. `past_key_values` is another name for `cache`.

        `output_hidden_states` may list indices: `i` is the boundary before layer `i`, and those not listed are None.
        `hidden_states_kind` is "raw", the running sum, or "materialized", the mixture that the next norm reads. Without
        it they are raw, but for the last, which is the output.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`")
        if kwargs.get("output_attentions"):
            raise ValueError("Kimi K3 never forms attention weights, so `output_attentions` is not available")
        if not torch.compiler.is_compiling():
            self._check_files()
        wanted = self._wanted_states(output_hidden_states, hidden_states_kind)
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        cu_seq_lens = document_offsets(kwargs)
        cache = past_key_values if cache is None else cache
        layout, cache = self._prepare(given, attention_mask, position_ids, cu_seq_lens, cache, use_cache)
        stream = self._embed(given, isinstance(layout, Step)) if inputs_embeds is None else given

        last, kind = len(self.layers), hidden_states_kind
        work = LayerPass((stream, None), layout, cache, {}, wanted, self._hidden_state, kind, self._records(kwargs))
        with room_for(self, work):
            (stream, update, *bank), states = run_layers(self.layers, work)

        _, out = self.norm(stream, update, bank, *self._scorer(last))
        if last in wanted:
            states[last] = self._hidden_state(last, kind, stream, update, *bank) if kind else out
        hidden_states = tuple(states.get(index) for index in range(last + 1)) if wanted else None
        if _on_hidden_states is not None and hidden_states:  # `generate` keeps only the output of a prompt's last chunk
            _on_hidden_states(hidden_states)
        return MoeModelOutputWithPast(last_hidden_state=out, cache=cache, hidden_states=hidden_states)

    def _wanted_states(self, selection: bool | int | Sequence[int] | None, kind: str | None) -> Sequence[int]:
        if kind not in (None, "raw", "materialized"):
            raise ValueError(f'`hidden_states_kind` is {kind!r}, and must be "raw" or "materialized"')
        selection = self.config.output_hidden_states if selection is None else selection
        count, indices = len(self.layers) + 1, selected_hidden_states(selection)
        if indices is None:
            return range(count if selection else 0)
        if not all(-count <= index < count for index in indices):
            raise ValueError(f"`output_hidden_states` is {indices}, but the model has the states 0 to {count - 1}")
        return [index % count for index in indices]

    def _hidden_state(
        self, index: int, kind: str | None, stream: Tensor, update: Tensor | None, *bank: Tensor
    ) -> Tensor:
        total = stream if update is None else stream + update
        if kind != "materialized" or not bank:
            return total
        score_norm, score_proj = (weight.to(total.device) for weight in self._scorer(index))
        return mix_residuals(total, list(bank), score_norm, score_proj, self.config.rms_norm_eps).to(total.dtype)

    def _scorer(self, index: int) -> tuple[Tensor, ...]:
        """The weights of the mixture before layer `index`, or after the last."""
        if not self.mixes:
            return ()
        if index == len(self.layers):
            return self.output_attn_res_norm(), self.output_attn_res_proj()
        layer: Any = self.layers[index]
        return layer.self_attention_res_norm(), layer.self_attention_res_proj()
