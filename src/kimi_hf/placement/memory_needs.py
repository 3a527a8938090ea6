"""What a workload needs beside the weights, worked out from shapes. The docs explain each term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..layers.moe import expert_shape
from ..layers.next_token_loss import LOSS_PIECE
from ..quantization.packed_linear import PackedLinear
from .device_planning import Block

PROMPT_PIECE = 8192  # tokens of a prompt, over all rows, that run at once
_RUNTIME_SHARE = 1 / 32  # of a device, for its runtime and for gaps between allocations
_TRAINED_BYTES = 16  # a float32 parameter, its gradient and Adam's two moments
_LOGIT_BYTES = 12  # in a piece of the loss: float32 log-probabilities, their gradient, and that of the logits
_BACKWARD_FACTOR = 3  # a layer's recomputed activations and their gradients, against its forward pass alone


@dataclass(frozen=True)
class Workload:
    model: Any  # on the meta device
    context: int
    batch: int
    lora_rank: int | None = None  # None for inference
    lora_experts: Collection[int] = ()  # the layers whose routed experts have adapters

    def usable(self, memory: int) -> int:
        """What is left for blocks on a device of this size."""
        return int(memory * (1 - _RUNTIME_SHARE)) - self._activations()

    def reserve(self, blocks: Sequence[Block]) -> list[Block]:
        """The blocks, each with the room that stays taken while others run."""
        reserved = {layer: self._kept(index) for index, layer in enumerate(self.model.get_decoder().layers)}
        reserved[self.model.get_output_embeddings()] = self._for_the_head()

        def total(block: Block) -> int:
            return sum(reserved.get(self.model.get_submodule(name), 0) for name in (block.name, *block.tied))

        return [replace(block, reserved=total(block)) for block in blocks]

    def adapter_parameters(self, index: int) -> int:
        """Of LoRA on every linear module of a layer and, if asked, on the three matrices of each routed expert."""
        modules = self.model.get_decoder().layers[index].modules()
        sides = sum(x.in_features + x.out_features for x in modules if isinstance(x, nn.Linear | PackedLinear))
        if index in self.lora_experts:
            experts, width, inner = expert_shape(self._config)
            sides += experts * 3 * (width + inner)
        return (self.lora_rank or 0) * sides

    @property
    def _config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def _tokens(self) -> int:
        return self.batch * self.context

    def _for_the_head(self) -> int:
        """A step's logits, or in training one piece of the loss, and the hidden states' copy and two gradients."""
        if not self.lora_rank:
            return self.batch * self._config.vocab_size * 4
        hidden = self._tokens * self._config.hidden_size * self.model.dtype.itemsize
        return min(self._tokens, LOSS_PIECE) * self._config.vocab_size * _LOGIT_BYTES + 3 * hidden

    def _kept(self, index: int) -> int:
        """A layer's part of the cache, or in training its adapters and what checkpointing keeps."""
        config, size = self._config, self.model.dtype.itemsize
        if self.lora_rank:
            kept = 2 * config.hidden_size + (expert_shape(config)[1] if config.num_experts else 0)  # inputs and experts
            return self.adapter_parameters(index) * _TRAINED_BYTES + self._tokens * kept * size
        if config.layer_types[index] == "full_attention":
            return self._tokens * (config.kv_lora_rank + config.qk_rope_head_dim) * size
        kda = config.linear_attn_config
        inner = kda["num_heads"] * kda["head_dim"]
        return self.batch * inner * (kda["head_dim"] * 4 + 3 * kda["short_conv_kernel_size"] * size)

    def _activations(self) -> int:
        """The residual bank and the widest sub-layer, for the tokens that run at once."""
        config, kda = self._config, self._config.linear_attn_config
        tokens = self._tokens if self.lora_rank else min(self._tokens, max(PROMPT_PIECE, self.batch))
        banked = -(-config.num_hidden_layers // config.attn_res_block_size) if config.attn_res_block_size else 0
        # MLA expands the keys and values of the whole context, whatever the length of the piece.
        expanded = self._tokens * (config.qk_nope_head_dim + config.v_head_dim + config.qk_head_dim)
        sub_layers = [
            config.num_attention_heads * (expanded + tokens * (config.qk_head_dim + 3 * config.v_head_dim)),
            tokens * 3 * config.intermediate_size,
            tokens * 12 * kda["num_heads"] * kda["head_dim"] if kda else 0,
        ]
        if config.num_experts:
            _, width, inner = expert_shape(config)
            sub_layers.append(tokens * config.num_experts_per_token * (2 * width + inner))
        values = tokens * (banked + 3) * config.hidden_size + max(sub_layers)
        return values * self.model.dtype.itemsize * (_BACKWARD_FACTOR if self.lora_rank else 1)
