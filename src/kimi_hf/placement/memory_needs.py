"""What a workload needs beside the weights, worked out from shapes. The docs explain each term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from ..experts.routed_experts import Experts
from ..layers.kda import DeltaAttention
from ..layers.mla import KEYS_AT_ONCE, LatentAttention
from ..layers.moe import MLP
from ..layers.next_token_loss import LOSS_PIECE
from ..quantization.packed_linear import PackedLinear
from .device_planning import Block

PROMPT_PIECE = 8192  # tokens of a prompt, over all rows, that a plan runs at once
RUNTIME_SHARE = 1 / 32  # of a device, for its runtime and for gaps between allocations
_TRAINED_BYTES = 16  # a float32 parameter, its gradient and Adam's two moments
_LOGIT_BYTES = 12  # in a piece of the loss: float32 log-probabilities, their gradient, and that of the logits
_BACKWARD_FACTOR = 3  # a layer's recomputed activations and their gradients, against its forward pass alone


@dataclass(frozen=True)
class Workload:
    model: Any  # or its decoder
    context: int
    batch: int
    lora_rank: int | None = None  # None for inference, and 0 for training that adds no adapters
    lora_experts: Collection[int] = ()  # the layers whose routed experts have adapters
    ranks: int = 1  # that share out the experts, and so their adapters
    piece: int = PROMPT_PIECE  # tokens that run at once, in inference

    @property
    def trains(self) -> bool:
        return self.lora_rank is not None

    def usable(self, memory: int) -> int:
        """What is left for blocks on a device of this size."""
        return int(memory * (1 - RUNTIME_SHARE)) - self.activations

    def reserve(self, blocks: Sequence[Block]) -> list[Block]:
        """The blocks, each with the room that stays taken while others run."""
        reserved = {layer: self.kept(index) for index, layer in enumerate(self.layers)}
        reserved[self.model.get_output_embeddings()] = self.for_the_head()

        def total(block: Block) -> int:
            return sum(reserved.get(self.model.get_submodule(name), 0) for name in (block.name, *block.tied))

        return [replace(block, reserved=total(block)) for block in blocks]

    def adapter_parameters(self, index: int) -> int:
        """Of LoRA on every linear module of a layer and, if asked, on the three matrices of each routed expert."""
        sides = 0
        for module in self.layers[index].modules() if self.lora_rank else ():
            if isinstance(module, nn.Linear | PackedLinear):
                sides += module.in_features + module.out_features
            elif isinstance(module, Experts) and index in self.lora_experts:
                sides += module.num_experts // self.ranks * 3 * (module.spec.width + module.spec.inner)
        return (self.lora_rank or 0) * sides

    @cached_property
    def layers(self) -> Any:
        return self.model.get_decoder().layers

    @cached_property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @cached_property
    def _size(self) -> int:
        """Of an activation, in bytes."""
        return self.model.dtype.itemsize

    @property
    def tokens(self) -> int:
        return self.batch * self.context

    def for_the_head(self) -> int:
        """A step's logits, or in training one piece of the loss, and the hidden states' copy and two gradients."""
        if not self.trains:
            return self.batch * self.config.vocab_size * 4
        hidden = self.tokens * self.config.hidden_size * self._size
        return min(self.tokens, LOSS_PIECE) * self.config.vocab_size * _LOGIT_BYTES + 3 * hidden

    def kept(self, index: int) -> int:
        """A layer's part of the cache, or in training its adapters and what checkpointing keeps."""
        layer = self.layers[index]
        if self.trains:  # its inputs, and its routed experts' result
            kept = 2 * self.config.hidden_size + sum(x.spec.width for x in layer.modules() if isinstance(x, Experts))
            return self.adapter_parameters(index) * _TRAINED_BYTES + self.tokens * kept * self._size
        if isinstance(attention := getattr(layer, "self_attn", None), DeltaAttention):
            inner = attention.heads * attention.head_dim
            return self.batch * inner * (attention.head_dim * 4 + 3 * attention.taps * self._size)
        if attention is None:  # another pipeline stage's
            return 0
        index_key = attention.indexer.head_dim if hasattr(attention, "indexer") else 0
        slots = min(self.context, getattr(attention, "window", self.context))
        return self.batch * slots * (attention.rank + attention.shared_dim + index_key) * self._size

    @cached_property
    def activations(self) -> int:
        """The residual bank and the widest sub-layer, for the tokens that run at once."""
        config, block = self.config, getattr(self.config, "attn_res_block_size", None)
        tokens = self.tokens if self.trains else min(self.tokens, max(self.piece, self.batch))
        banked = -(-config.num_hidden_layers // block) if block else 0
        values = tokens * (banked + 3) * config.hidden_size + max(
            self._scratch(x, tokens) for x in self.layers.modules()
        )
        return values * self._size * (_BACKWARD_FACTOR if self.trains else 1)

    def _scratch(self, module: Any, tokens: int) -> int:
        """The values that a sub-layer holds at its peak."""
        if isinstance(module, DeltaAttention):
            return tokens * 12 * module.heads * module.head_dim
        if isinstance(module, LatentAttention):
            query, heads = module.key_dim + module.shared_dim, module.o_proj.in_features // module.value_dim
            # A prompt expands the keys and values of the whole context, a few heads at a time. A step expands none.
            keys = self.tokens * heads if self.trains else min(self.tokens * heads, max(self.tokens, KEYS_AT_ONCE))
            expanded = keys * (module.key_dim + module.value_dim + query) if tokens > self.batch else 0
            return expanded + heads * tokens * (query + 3 * module.value_dim)
        if isinstance(module, Experts):
            return tokens * self.config.num_experts_per_token * (2 * module.spec.width + module.spec.inner)
        return tokens * 3 * module.up_proj.out_features if isinstance(module, MLP) else 0
