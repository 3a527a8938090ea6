"""Counts what a workload needs beside the weights, and makes room for it among a device's experts."""

import atexit
import gc
import math
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from ..cache.interface import length_on_host, reserved_tokens
from ..experts.memory_budget import USABLE, ExpertMemoryBudget, experts_lock, free_memory
from ..experts.routed_experts import Experts
from ..experts.split_products import DENSE_ROWS, pairs_at_once
from ..formats.packed_linear import PackedLinear
from ..layers.decoder import LayerPass
from ..layers.documents import Documents
from ..layers.kda import DeltaAttention
from ..layers.loss import LOSS_PIECE
from ..layers.mla import KEYS_AT_ONCE, LatentAttention
from ..layers.moe import MLP
from ..layers.norms import running_device
from ..layers.ranks import Divided, local
from ..layers.sparse_mla import INDEX_SCORES_AT_ONCE, QUERIES_AT_ONCE, SparseAttention
from ..ops.host_limits import memory_left
from ..ops.self_check.compare import out_of_memory
from .device_maps import Block
from .ranks import Peers, end_if_abandoned, end_rank

PREFILL_CHUNK = 8192  # tokens of a prompt, over all rows, that a plan runs at once
RUNTIME_SHARE = 1 / 32  # of a device, for its runtime and for gaps between allocations
_TRAINED_BYTES = 16  # a float32 parameter, its gradient and Adam's two moments
_LOGIT_BYTES = 12  # in a piece of the loss: float32 log-probabilities, their gradient, and that of the logits
_BACKWARD_FACTOR = 3  # a layer's recomputed activations and their gradients, against its forward pass alone


@dataclass(frozen=True)
class Workload:
    model: PreTrainedModel  # or its decoder
    context: int
    batch: int
    lora_rank: int | None = None  # None for inference, and 0 for training that adds no adapters
    lora_experts: Collection[int] = ()  # the layers whose routed experts have adapters
    ranks: int = 1  # that share out the experts, and so their adapters
    chunk: int = PREFILL_CHUNK  # tokens that run at once, in inference
    full: bool = False  # whether every float weight is trained
    # How a rank trains. `HostPlan` sets them, as it does `ranks`.
    dense: int = 1  # the ranks that divide heads and channels
    shares_tokens: bool = False  # whether each of those keeps a share of the tokens between the sub-layers
    sends_tokens: bool = False  # whether the `ranks` have a batch each, and send each pair to its expert
    offloads: bool = False  # whether the experts are sure to be offloaded, and so multiplied in pieces

    @property
    def trains(self) -> bool:
        return self.lora_rank is not None

    def usable(self, memory: int) -> int:
        """Gives the bytes that are left for blocks on a device of this size."""
        return int(memory * (1 - RUNTIME_SHARE)) - self.activations

    def reserve(self, blocks: Sequence[Block]) -> list[Block]:
        """Gives the blocks, each with the room that stays taken while others run."""
        reserved = {layer: self.kept(index) for index, layer in enumerate(self.layers)}
        reserved[self.model.get_output_embeddings()] = self.for_the_head()

        def total(block: Block) -> int:
            return sum(reserved.get(self.model.get_submodule(name), 0) for name in (block.name, *block.tied))

        return [replace(block, reserved=total(block)) for block in blocks]

    def adapter_parameters(self, index: int) -> int:
        """Counts LoRA's parameters on a layer's linear modules and, if asked, on each expert's three matrices."""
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
        """Gives the bytes of one value of an activation."""
        return self.model.dtype.itemsize

    @property
    def tokens(self) -> int:
        return self.batch * self.context

    @property
    def _own_tokens(self) -> int:
        """Gives the number of tokens that a rank keeps between the sub-layers."""
        return -(-self.tokens // self.dense) if self.shares_tokens else self.tokens

    def for_the_head(self) -> int:
        """Gives the bytes that the head needs.

        They hold a step's logits, or in training one piece of the loss, and the hidden states' copy and two gradients.
        """
        if not self.trains:
            return self.batch * self.config.vocab_size * 4
        hidden = self.tokens * self.config.hidden_size * self._size
        loss = min(self.tokens, LOSS_PIECE) * self.config.vocab_size * _LOGIT_BYTES + 3 * hidden
        return max(0, loss - self.activations // 2) if self.shares_tokens else loss  # no layer is at work meanwhile

    def kept(self, index: int) -> int:
        """Gives the bytes of a layer's cache, or in training those of its adapters and of what checkpointing keeps."""
        layer = self.layers[index]
        if self.trains:  # its inputs, and its routed experts' result
            result = sum(x.spec.width for x in layer.modules() if isinstance(x, Experts))
            result *= self.config.num_experts_per_token if self.sends_tokens and result else 1  # that of each pair
            kept = (1 if self.shares_tokens else 2) * self.config.hidden_size + result
            moments = 3 * sum(x.nbytes for x in layer.parameters() if x.is_floating_point()) if self.full else 0
            return moments + self.adapter_parameters(index) * _TRAINED_BYTES + self._own_tokens * kept * self._size
        if isinstance(attention := getattr(layer, "self_attn", None), DeltaAttention):
            inner = attention.own_heads * attention.head_dim
            return self.batch * inner * (attention.head_dim * 4 + 3 * attention.taps * self._size)
        if attention is None:  # another pipeline stage's
            return 0
        index_key = attention.indexer.head_dim if hasattr(attention, "indexer") else 0
        slots = min(self.context, getattr(attention, "window", self.context))
        return self.batch * slots * (attention.rank + attention.shared_dim + index_key) * self._size

    @cached_property
    def activations(self) -> int:
        """Gives the bytes of the residual bank and the widest sub-layer, for the tokens that run at once."""
        config, block = self.config, getattr(self.config, "attn_res_block_size", None)
        tokens = self.tokens if self.trains else min(self.tokens, max(self.chunk, self.batch))
        banked = -(-config.num_hidden_layers // block) if block else 0
        # With shares of the stream, a sub-layer's input, its output and a term of that are still whole.
        rows = self._own_tokens * (banked + 3) + 3 * tokens if self.shares_tokens else tokens * (banked + 3)
        values = rows * config.hidden_size + max(self._scratch(x, tokens) for x in self.layers.modules())
        return values * self._size * (_BACKWARD_FACTOR if self.trains else 1)

    def largest_chunk(self, room: float) -> int:
        """Gives the tokens of each row whose activations fit `room` bytes, and at least what a plan leaves room for."""
        sizes = range(PREFILL_CHUNK, self.tokens + PREFILL_CHUNK, PREFILL_CHUNK)
        fitting = bisect(sizes, room, key=lambda size: replace(self, chunk=size).activations)
        return max(1, max(1, fitting) * PREFILL_CHUNK // self.batch)

    def _scratch(self, module: Any, tokens: int) -> int:
        """Counts the values that a sub-layer holds at its peak."""
        ranks = max(self.dense, module.ranks.size if isinstance(module, Divided) else 1)
        if isinstance(module, DeltaAttention):
            return tokens * 12 * (module.heads // ranks) * module.head_dim
        if isinstance(module, LatentAttention):
            query, heads = module.key_dim + module.shared_dim, module.heads // ranks
            # A prompt expands the keys and values of the whole context, a few heads at a time. A step expands none.
            keys = self.tokens * heads if self.trains else min(self.tokens * heads, max(self.tokens, KEYS_AT_ONCE))
            expanded = keys * (module.key_dim + module.value_dim + query) if tokens > self.batch else 0
            if isinstance(module, SparseAttention) and self.context > module.top_k:  # a block's scores, in float32
                queries = min(tokens, QUERIES_AT_ONCE)
                expanded = 4 * min(queries * self.context, max(INDEX_SCORES_AT_ONCE, self.tokens))
                expanded += (
                    queries * heads * (2 * module.top_k + 3 * module.rank) + tokens * module.indexer.wq_b.out_features
                )
                expanded += self.tokens * (module.rank + 3 * module.indexer.head_dim) * (self.batch > 1)  # joined rows
            return expanded + heads * tokens * (query + 3 * module.value_dim)
        if isinstance(module, Experts):
            return self._experts_scratch(module, tokens)
        return tokens * 3 * module.up_proj.out_features // ranks if isinstance(module, MLP) else 0

    def _experts_scratch(self, module: Experts, tokens: int) -> int:
        width, pairs = module.spec.width, tokens * self.config.num_experts_per_token
        for_a_pair = 2 * width + module.own_spec.inner
        if not self.trains or self.ranks == self.dense == 1:
            return pairs * for_a_pair
        at_once = min(pairs, pairs_at_once(1 if self.sends_tokens else 1 / self.ranks)) if self.offloads else pairs
        if self.sends_tokens:  # a rank receives about as many pairs as it sends
            return 2 * pairs * width + at_once * for_a_pair
        # Their input and their sum, the rank's own pairs, and in one direction at a time the rows to be summed.
        rows = 2 * at_once // self.ranks if self.ranks > 3 else at_once
        return 2 * tokens * width + at_once * for_a_pair // self.ranks + rows * width // _BACKWARD_FACTOR


_USABLE = " The model is still usable."
_ON_DEVICE = (
    "A device ran out of memory. Use a smaller batch or a small `prefill_chunk_size`, or train "
    "with activation checkpointing. To leave more room beside the weights, load with a lower `max_memory` or "
    f"`expert_cache`.{_USABLE}"
)
_ON_DEVICE_LOADING = (
    'A device ran out of memory. Pass `device_map="auto"` to keep experts in host memory or on disk, or lower '
    "`max_memory` or `expert_cache`."
)
_ON_RANK_LOADING = (
    "A device ran out of memory. Lower `max_memory` or `expert_cache`, which leaves more experts in host memory, or "
    "use more ranks."
)
_ON_HOST = (
    'The host ran out of memory. Use a smaller batch or prompt, or load with `expert_offload="disk"` or a lower '
    '`max_memory["cpu"]`, which leave more experts in their files.'
)


def freeze_objects() -> None:
    """Keeps later garbage collections from going through the millions of objects of a model that stays to the end."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings would report theirs as leaked


def available_on_host() -> int:
    """Gives the host's available bytes. A control group's limit counts, since the system kills a process at it."""
    return int(min(psutil.virtual_memory().available, memory_left()))


@contextmanager
def advising_on_memory(peers: Peers | None = None, loading: bool = False) -> Iterator[None]:
    """Adds advice to an out-of-memory error. The error keeps its type, which accelerate and Trainer look for.

    A rank that ran out alone exits instead, so that its launcher ends the others, which are waiting for it.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        on_ranks = peers is not None and not peers.alone
        when_loading = _ON_RANK_LOADING if on_ranks else _ON_DEVICE_LOADING
        advice = _ON_HOST if on_host else when_loading if loading else _ON_DEVICE
        if (on_host or out_of_memory(error)) and not any(x in str(error) for x in (advice, _ON_RANK_LOADING)):
            if peers is not None and not peers.failed_alike():
                reason = "ran out of memory alone, so all ranks must start again."
                end_rank(f"{reason} {error}\n{advice.removesuffix(_USABLE)}", error)
            error.args = (f"{error}\n{advice}",)
        elif on_ranks:
            end_if_abandoned(error)
        raise


def room_for(decoder: PreTrainedModel, work: LayerPass) -> AbstractContextManager[None]:
    """Makes room among the hot experts for a forward pass. Threads take turns with offloaded experts."""
    return nullcontext() if torch.compiler.is_compiling() else _room_for(decoder, work)


@contextmanager
def _room_for(decoder: PreTrainedModel, work: LayerPass) -> Iterator[None]:
    with advising_on_memory(decoder._peers), experts_lock if decoder._offloaded else nullcontext():
        budgets = dict.fromkeys(experts.hot.budget for experts in decoder._offloaded)
        stream: Any = work.states[0]
        batch, length = work.layout.shares.grid or stream.shape[:2]
        trains = _belongs_to_training(decoder, work, budgets)
        for budget in budgets:
            budget.hot_set.follows_use = not (trains and _needs_all_experts(decoder, batch * length))
        if due := [x for x in budgets if isinstance(work.layout, Documents) or x.is_due(batch * length)]:
            _fit(decoder, work, due, batch, length)
        for budget in budgets:
            budget.link.enter()
            budget.forget_waves()
            budget.hot_set.before_pass(length)
        yield
        for budget in budgets:
            budget.hot_set.after_pass()


def _belongs_to_training(decoder: PreTrainedModel, work: LayerPass, budgets: Collection[ExpertMemoryBudget]) -> bool:
    """Says whether a pass is a training step's, or a reference's or an evaluation's between such steps."""
    trains = decoder.training and torch.is_grad_enabled()
    return trains or (work.cache is None and any(budget.training_need for budget in budgets))


def _needs_all_experts(decoder: PreTrainedModel, tokens: int) -> bool:
    return bool(tokens * decoder.config.num_experts_per_token >= DENSE_ROWS * decoder._offloaded[0].num_experts)


def _fit(decoder: PreTrainedModel, work: LayerPass, budgets: list[ExpertMemoryBudget], batch: int, length: int) -> None:
    trains, cache = decoder.training and torch.is_grad_enabled(), work.cache
    past = 0 if cache is None else length_on_host(cache)
    context = cache.get_max_length() if cache is not None and past is None else (past or 0) + length
    context = max(context, 0 if cache is None else reserved_tokens(cache))
    inference = Workload(decoder, context, batch, chunk=batch * length)
    workloads = [] if trains else [inference]
    # A reference's pass, or an evaluation's, needs no more than a step. Its own estimate could move experts each time.
    if _belongs_to_training(decoder, work, budgets):
        workloads.append(_as_divided(replace(inference, lora_rank=0), decoder))
    needs = [(_kept_by_device(decoder, workload), workload.activations) for workload in workloads]
    for budget in budgets:
        need = min(kept[budget.device] + running for kept, running in needs) + int(RUNTIME_SHARE * budget.total)
        budget.training_need = max(budget.training_need, need * trains)
        budget.fit(need + (decoder._runner.kept_on(budget.device) if decoder._runner else 0))


def _as_divided(workload: Workload, decoder: PreTrainedModel) -> Workload:
    experts = decoder._offloaded[0]
    sends = experts.exchange is not None and experts.holders.size > experts.ranks.size
    ranks = {"ranks": experts.holders.size // experts.slices, "dense": decoder._ranks.size}
    return replace(workload, **ranks, shares_tokens=decoder._shares_tokens, sends_tokens=sends, offloads=True)


def _kept_by_device(decoder: PreTrainedModel, workload: Workload) -> Counter[torch.device]:
    needs: Counter[torch.device] = Counter()
    for index, layer in enumerate(decoder.layers):
        if hasattr(layer, "input_layernorm"):  # not another pipeline stage's
            device = running_device(layer.input_layernorm)
            needs[device] += workload.kept(index)
            if workload.trains:  # gradients and Adam's two moments, and without checkpointing all that it computes
                needs[device] += 3 * sum(local(x).nbytes for x in layer.parameters() if x.requires_grad)
                needs[device] += 0 if decoder.gradient_checkpointing else workload.activations // 2
    needs[running_device(decoder.norm)] += workload.for_the_head()
    return needs


def prefill_chunk_size(decoder: PreTrainedModel, batch: int, context: int, new: int) -> int:
    """Gives each row's tokens in a prefill chunk. Chunks are larger with cold experts, which each one fetches again."""
    least, layers = max(1, PREFILL_CHUNK // batch), [experts.hot for experts in decoder._offloaded]
    if new <= least or all(hot.count == hot.store.count or hot.budget.headroom is None for hot in layers):
        return least
    workload, budgets = Workload(decoder, context, batch), {hot.budget.device: hot.budget for hot in layers}
    spare = (
        (budgets[device].most_for_a_pass if device in budgets else USABLE * (free_memory(device) or math.inf))
        - (RUNTIME_SHARE * budgets[device].total if device in budgets else 0)
        - kept
        for device, kept in _kept_by_device(decoder, workload).items()
    )
    return workload.largest_chunk(min(spare))
