"""Estimates how long a pass takes under each layout, part by part, from the model's shapes and the host's rates."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from transformers import DistributedConfig, PreTrainedModel

from ..cache.pages import MOST_STEP_TOKENS
from ..experts.cold_routes import FEW_TOKENS
from ..experts.host_products import host_covers
from ..experts.memory_budget import MOST_IN_TRANSIT
from ..experts.routed_experts import Experts
from ..experts.spec import expert_bytes
from ..experts.split_products import DENSE_ROWS
from ..formats.packed_linear import PackedLinear
from ..layers.kda import DeltaAttention
from ..layers.mla import LatentAttention
from ..layers.moe import MLP, MixtureOfExperts, Router
from ..layers.sparse_mla import Indexer, SparseAttention
from .expert_use import counts_on_a_rank, expert_use, mean_of_largest
from .hardware import PROFILES, Hardware
from .tensor import split_linears

_TRAINING_PASSES, _EXPERT_TRAINING_PASSES = 3.9, 3.2  # a checkpointed LoRA step, in forward passes
_TRAINING_EXCHANGES = 3  # forward, again, and backward
_HAND_OVER = 200e-6  # seconds to the host and back, where Python directs the cold experts
_SLICING_BANDWIDTH = 5e9  # bytes a second, at which one thread copies an expert from its file to cut a slice
_SAMPLED_CHUNKS = 16  # of a long prompt
# About how many kernels a step launches for each, with its norm. A quantised layer is merged with no other.
_LAUNCHES = {DeltaAttention: 5, LatentAttention: 13, Indexer: 8, MLP: 2, MixtureOfExperts: 8, PackedLinear: 1}
_ROTARY_LAUNCHES, _SORTING_LAUNCHES, _MASKING_LAUNCHES, _HOST_JOB_LAUNCHES = 16, 4, 4, 12


class Parts(NamedTuple):
    """The seconds of a pass, by part. The parts add up, so each counts only what the others do not hide."""

    dense: float = 0.0  # all weights but the routed experts, and the stream between them
    attention: float = 0.0
    experts: float = 0.0  # on the devices
    cold_experts: float = 0.0
    launches: float = 0.0  # with the small kernels and Python
    collectives: float = 0.0
    waiting: float = 0.0  # for the rank that has the most experts

    @property
    def total(self) -> float:
        return sum(self)


def _weighted(terms: Iterable[tuple[float, Parts]]) -> Parts:
    return Parts(*np.sum([weight * np.array(parts) for weight, parts in terms], 0).tolist())


class Split(NamedTuple):
    """Says how ranks share out a model. With one rank the devices take turns, as under a device map."""

    ranks: int = 1
    dense: int = 1  # the ranks that share out the other weights too: all of them, or 1
    slices: int = 1  # into which they cut each routed expert: one for each, or 1 if experts stay whole
    shares_tokens: bool = False  # whether each keeps a share of the tokens between the sub-layers
    batches: int = 1  # under FSDP, one for each

    @property
    def holders(self) -> int:
        """Gives the number of ranks that hold different experts."""
        return self.ranks // self.slices


def split_of(settings: DistributedConfig | None) -> Split:
    """Takes `tp_size` alone or with an equal `ep_size`, `fsdp_size` with an equal `ep_size`, or None for a map."""
    if settings is None:
        return Split()
    if settings.tp_size == 1 and settings.fsdp_size == settings.ep_size:
        return Split(settings.ep_size, batches=settings.ep_size)
    ranks = settings.tp_size
    dense, slices = 1 if settings.tp_plan == {} else ranks, 1 if settings.ep_size > 1 else ranks
    return Split(ranks, dense, slices, settings.enable_sequence_parallel)


class _Pass(NamedTuple):
    texts: int
    length: int  # new tokens of each
    context: int  # the tokens of each text, with the new ones
    trains: bool = False
    decodes: bool = False  # whether the hot set has followed its texts

    @property
    def tokens(self) -> int:
        return self.texts * self.length

    @property
    def is_step(self) -> bool:
        """Says whether the pass is replayed from a graph."""
        return not self.trains and (self.length == 1 or (self.texts == 1 and self.length <= MOST_STEP_TOKENS))

    @property
    def is_short(self) -> bool:
        """Says whether the pass's experts run on the kernels for few tokens."""
        return not self.trains and self.tokens <= FEW_TOKENS


@dataclass(frozen=True)
class Estimator:
    model: PreTrainedModel  # whole, on the meta device
    hardware: Hardware
    cold: float  # the share of an offloaded layer's routed experts that is off the devices
    split: Split = Split()  # noqa: RUF009 - a tuple
    even: bool = False  # whether routing is even, the worst case, and not like the real model's
    offloaded: float = 1.0  # the share of the layers whose experts are offloaded
    on_disk: float = 0.0  # the share of the layers whose cold experts are not in host memory either

    def step(self, batch: int, context: int, tokens: int = 1) -> Parts:
        """Estimates a decoding step, or with more `tokens` a step that checks a draft's guesses."""
        return self._parts(_Pass(batch, tokens, max(context, tokens), decodes=True))

    def decoding(self, batch: int, context: int) -> float:
        return self.step(batch, context).total

    def prompt(self, batch: int, length: int, chunk: int | None = None) -> float:
        return self.prompt_parts(batch, length, chunk).total

    def prompt_parts(self, batch: int, length: int, chunk: int | None = None) -> Parts:
        """Estimates a prefill in chunks of `chunk` tokens a row. Each chunk fetches the cold experts again."""
        size = min(chunk or length, length)
        count, rest = divmod(length, size)
        sampled = min(count, _SAMPLED_CHUNKS)
        ends = (round(size * ((index + 0.5) * count / sampled + 0.5)) for index in range(sampled))
        chunks = [(count / sampled, size, end) for end in ends] + [(1, rest, length)] * bool(rest)
        return _weighted((weight, self._parts(_Pass(batch, new, end))) for weight, new, end in chunks)

    def training(self, batch: int, length: int) -> float:
        return self.training_parts(batch, length).total

    def training_parts(self, batch: int, length: int) -> Parts:
        """Estimates a checkpointed LoRA step. Under FSDP, each rank has such a batch."""
        return self._parts(_Pass(batch, length, length, trains=True))

    @cached_property
    def _config(self) -> Any:
        return self.model.config.get_text_config()

    @cached_property
    def _kinds_of_layer(self) -> Counter[nn.Module]:
        """Gives one layer of each kind, with the number of layers that are like it."""
        first: dict[object, nn.Module] = {}
        return Counter(
            first.setdefault((type(layer.self_attn), *((x.shape, x.dtype) for x in layer.parameters())), layer)
            for layer in self.model.get_decoder().layers
        )

    def _parts(self, work: _Pass) -> Parts:
        places = {None: 1 - self.offloaded, "cpu": self.offloaded - self.on_disk, "disk": self.on_disk}
        layers = _weighted(
            (count * share, self._layer(layer, work, place if self.cold else None))
            for layer, count in self._kinds_of_layer.items()
            for place, share in places.items()
            if share > 0
        )
        head, rows = self.model.get_output_embeddings(), work.tokens if work.trains or work.decodes else work.texts
        dense = self._linear(head, rows, {head}) * (_TRAINING_PASSES if work.trains else 1)
        gathered = work.tokens * self._config.hidden_size, rows * self._config.vocab_size  # embeddings, and logits
        collectives = sum(map(self._collective, gathered)) if self.split.dense > 1 else 0
        if self.split.batches > 1:
            collectives = self._gathering(head) + self._gathering(self.model.get_input_embeddings())
        launches = layers.launches + self.hardware.kernels.step_python * work.is_step
        return layers._replace(
            dense=layers.dense + dense, launches=launches, collectives=layers.collectives + collectives
        )

    def _layer(self, layer: Any, work: _Pass, place: str | None) -> Parts:
        """Estimates one layer. `place` says where its cold experts are, and is None if it has none."""
        kernels, passes = self.hardware.kernels, _TRAINING_PASSES if work.trains else 1
        dense = passes * (self._linear(layer, work.tokens, split_linears(layer, self.split.dense)) + self._stream(work))
        attention = passes * self._attention(layer.self_attn, work)
        experts = next((module for module in layer.modules() if isinstance(module, Experts)), None)
        collectives = self._collectives(layer, experts, work)
        # In training the link starts on a layer's cold experts a whole layer ahead.
        before = dense + attention + (collectives + kernels.training_layer) * work.trains
        served = work._replace(texts=work.texts * self.split.batches)
        parts = Parts() if experts is None else self._experts(experts, served, place, before)
        parts = parts._replace(dense=dense, attention=attention, collectives=collectives)
        count = sum(count for x in layer.modules() for kind, count in _LAUNCHES.items() if isinstance(x, kind))
        count += _ROTARY_LAUNCHES * hasattr(self.model.get_decoder(), "rotary_emb")
        launches = parts.launches + count * kernels.launch + kernels.small_kernels
        if not work.is_step:  # Python runs ahead of the device, unless it must wait for the router's choice
            python = kernels.training_layer if work.trains else kernels.prompt_layer
            launches = max(launches, python - (0 if experts and place else parts.total))
        return parts._replace(launches=launches)

    def _roofline(self, size: Any, operations: Any, of_bandwidth: float, of_flops: float) -> Any:
        hardware = self.hardware
        return np.maximum(
            size / hardware.device_bandwidth / of_bandwidth, operations / hardware.device_flops / of_flops
        )

    def _linear(self, module: nn.Module, tokens: int, split: set[nn.Module]) -> float:
        size, weights, kernels = 0.0, 0.0, self.hardware.kernels
        for x in module.modules():
            if isinstance(x, nn.Linear | PackedLinear | Router):
                ranks = self.split.dense if x in split else 1
                size += sum(parameter.nbytes for parameter in x.parameters()) / ranks
                weights += (x.weight.numel() if isinstance(x, Router) else x.in_features * x.out_features) / ranks
        return self._roofline(size, 2 * tokens * weights, kernels.dense_bandwidth, kernels.dense_flops)

    def _stream(self, work: _Pass) -> float:
        """Gives a rank's seconds for a layer's two norms. Each reads and writes two terms, and reads the bank."""
        block = getattr(self._config, "attn_res_block_size", None)
        values = 2 * (4 + (self._config.num_hidden_layers / block / 2 if block else 0)) * self._config.hidden_size
        tokens = work.tokens / (self.split.dense if self.split.shares_tokens and not work.is_step else 1)
        return self._roofline(tokens * values * self.model.dtype.itemsize, 0, 1, 1)

    def _attention(self, module: Any, work: _Pass) -> float:
        (batch, length), ranks = work[:2], self.split.dense
        if not isinstance(module, LatentAttention):
            return self._roofline(8 * batch * module.heads * module.head_dim**2 / ranks, 0, 1, 1)
        latent, seen = module.rank + module.shared_dim, work.context - (length - 1) / 2
        keys = min(seen, getattr(module, "window", getattr(module, "top_k", seen)))
        absorbs, choosing = work.is_step, 0.0
        if isinstance(module, SparseAttention) and (work.is_step or work.context > module.top_k):
            absorbs, scored = True, batch * seen / (1 if work.is_step else ranks)  # in a prompt, the ranks take turns
            operations = 2 * length * scored * module.indexer.wq_b.out_features
            choosing = self._roofline(scored * (2 * module.indexer.head_dim + 16 * length), operations, 0.5, 0.3)
        width = latent + module.rank if absorbs else module.key_dim + module.shared_dim + module.value_dim
        operations = 2 * work.tokens * keys * module.heads / ranks * width
        return choosing + self._roofline(2 * batch * keys * latent, operations, 0.5, 0.2 if absorbs else 0.75)

    def _collectives(self, layer: nn.Module, experts: Experts | None, work: _Pass) -> float:
        passes = _TRAINING_EXCHANGES if work.trains else 1
        if self.split.batches > 1:  # backward gathers the weights once, for both of its passes
            return min(passes, 2) * self._gathering(layer) + (passes * self._dispatch(experts, work) if experts else 0)
        sent = self._exchanged(layer)
        if self.split.shares_tokens and work.trains:
            # A sub-layer's sum is a scatter and a gather. The second pass leaves out the last scatter, and has one
            # gather for the latent and the experts' sum.
            latent = sent[2:]
            sent = [self._config.hidden_size] * 11 + latent * 2 + [sum(latent) - x // 2 for x in latent[:1]]
            passes = 1
        return passes * sum(self._collective(work.tokens * width) for width in sent)

    def _gathering(self, module: nn.Module) -> float:
        """Gives the seconds in which FSDP gathers a module's weights, other than routed experts."""
        owners = (x for x in module.modules() if not isinstance(x, Experts))
        size = sum(weight.nbytes for x in owners for weight in x.parameters(recurse=False))
        return self.hardware.collective_seconds(size, self.split.ranks)

    def _dispatch(self, experts: Experts, work: _Pass) -> float:
        """Gives the seconds in which ranks exchange their counts, then each pair's input, and then its result."""
        size = work.tokens * self._config.num_experts_per_token * experts.spec.width * self.model.dtype.itemsize
        return sum(self.hardware.all_to_all_seconds(sent, self.split.ranks) for sent in (0, size, size))

    def _exchanged(self, layer: nn.Module) -> list[int]:
        """Gives the values that a rank sends for a token in each of a layer's collectives. A sum sends each twice."""
        mixtures: list[Any] = [module for module in layer.modules() if isinstance(module, MixtureOfExperts)]
        if self.split.dense == 1:
            return [2 * x.experts.spec.width for x in mixtures if self.split.ranks > 1]
        sent = [2 * self._config.hidden_size] * 2
        for x in mixtures:
            width = x.experts.spec.width
            sent += [2 * width] * x.has_latent + [width] * (x.has_latent and width % self.split.dense == 0)
        return sent

    def _collective(self, values: int) -> float:
        return self.hardware.collective_seconds(values * self.model.dtype.itemsize, self.split.ranks)

    def _experts(self, module: Experts, work: _Pass, place: str | None, before: float) -> Parts:
        """Times every count of hot and cold experts that a rank may meet. The layer's other parts take `before`."""
        count, top_k, holders = module.num_experts, self._config.num_experts_per_token, self.split.holders
        hot_share, pairs = 1 - self.cold * bool(place), work.tokens * top_k
        use = expert_use(count, top_k, hot_share, work.texts, work.length, followed=work.decodes, even=self.even)
        hot, hot_chances = counts_on_a_rank(use.hot, count * hot_share, holders)
        cold, cold_chances = counts_on_a_rank(use.cold, count * (1 - hot_share), holders)
        hot_rows = pairs * (1 - use.cold_share) / use.hot if use.hot else 1
        cold_rows = pairs * use.cold_share / use.cold if use.cold else 1

        on_device = self._multiplying(module, work, place, hot_rows) * hot[:, None]
        fetched = self._multiplying(module, work, place, cold_rows) * cold
        seconds, launches = on_device, _SORTING_LAUNCHES * (work.tokens > 1) + _MASKING_LAUNCHES * (holders > 1)
        if place and (share := self._link_share(module, work, place)) is not None:
            reads = cold_rows if self._unpacks(module, place) else 1  # on vector cores, each choice reads its expert
            size = cold * reads * self._bytes(module)
            routes: Any = self.hardware.rates_of_a_rank(self.split.ranks).step_seconds
            by_link = share * (fetched + np.array([routes(x)[1.0] for x in size]))  # its kernel waits for each read
            seconds = np.maximum(on_device + by_link, np.array([routes(x)[share] for x in size]))
            launches += _HOST_JOB_LAUNCHES * (share < 1)
        elif place:
            away = self._directed(module, work, place, use.cold / holders, cold_rows) * cold
            if place == "disk":  # all ranks share it, and each reads a whole expert to cut its slice
                whole = expert_bytes(module.stacks)
                slicing = cold * whole / _SLICING_BANDWIDTH * (self.split.slices > 1)
                away = np.maximum(away, use.cold * whole / self.hardware.disk_bandwidth) + slicing
            away *= 2 if work.trains else 1  # backward brings them in again
            if pairs / count >= DENSE_ROWS:  # the link starts while the rest of the layer runs
                ahead = np.minimum(cold * self._bytes(module), MOST_IN_TRANSIT) / self.hardware.link_bandwidth
                away = away - np.minimum(before, (2 if work.trains else 1) * ahead)
            seconds = np.maximum(on_device + fetched * (not work.is_short), away) + _HAND_OVER

        chances = np.outer(hot_chances, cold_chances)
        seconds = np.broadcast_to(seconds, chances.shape)
        mean, own = float((seconds * chances).sum()), float(on_device[:, 0] @ hot_chances)
        waiting = max(0, mean_of_largest(seconds, chances, holders) - mean) if holders > 1 else 0
        launching = launches * self.hardware.kernels.launch
        return Parts(experts=own, cold_experts=max(0, mean - own) * bool(place), launches=launching, waiting=waiting)

    def _bytes(self, module: Experts) -> float:
        """Gives the size of a rank's part of one expert."""
        return expert_bytes(module.stacks) / self.split.slices

    def _unpacks(self, module: Experts, place: str | None) -> bool:
        """Says whether vector cores limit these experts. torch_npu's product takes W4A8, and INT4 unless offloaded."""
        ours = module.spec.fused_operator == "mxfp4_experts" or bool(module.spec.fused_operator and place)
        return ours and self.hardware.kernels.step_weights < math.inf

    def _multiplying(self, module: Experts, work: _Pass, place: str | None, rows: float) -> float:
        """Gives the device's seconds for one expert with so many rows."""
        kernels, spec = self.hardware.kernels, module.spec
        weights = 3 * spec.width * spec.inner / self.split.slices
        seconds = self._roofline(
            self._bytes(module), 2 * rows * weights, kernels.expert_bandwidth, kernels.expert_flops
        )
        if self._unpacks(module, place) and work.is_short:
            seconds = max(seconds, rows * weights / kernels.step_weights)
        elif self._unpacks(module, place):
            seconds += weights / kernels.prompt_weights
        # Each row is read, written and summed at its full width, however thin the slice.
        seconds += self._roofline(3 * rows * spec.width * self.model.dtype.itemsize, 0, kernels.expert_bandwidth, 1)
        return seconds * (_EXPERT_TRAINING_PASSES if work.trains else 1)

    def _link_share(self, module: Experts, work: _Pass, place: str) -> float | None:
        """Gives the share of a step's cold experts that the device reads, as `route_for` has it.

        It is None if Python directs the cold experts.
        """
        hardware = self.hardware
        reads, calls = hardware.pins, hardware.calls_back and host_covers(module.spec)
        if not work.is_short or place == "disk" or not (reads or calls):
            return None
        if not (reads and calls):
            return float(reads)
        cold = (
            min(work.tokens * self._config.num_experts_per_token, module.num_experts) * self.cold / self.split.holders
        )
        return hardware.rates_of_a_rank(self.split.ranks).link_share(cold * self._bytes(module))

    def _directed(self, module: Experts, work: _Pass, place: str, cold: float, rows: float) -> float:
        """Gives the seconds for each of a rank's `cold` experts, when Python divides them between cores and link."""
        hardware, each, count = self.hardware, self._bytes(module), max(1, round(cold))
        rates = hardware.rates_of_a_rank(self.split.ranks)
        by_split = rates.seconds(np.full(count, rows), math.ceil(each), hardware.pins and place == "cpu")
        seconds = by_split.min() if host_covers(module.spec) and not work.trains else by_split[0]
        return max(seconds / count, each / rates.host_bandwidth)  # the cores and the link read the same memory


def with_other_ranks(
    seconds: float,
    model: PreTrainedModel,
    settings: DistributedConfig,
    cold: float,
    *,
    texts: int = 1,
    tokens: int = 1,
    even: bool = False,
    hardware: Hardware = PROFILES["hopper"],
) -> float:
    """Adds to the `seconds` of one rank that ran alone what the others would cost it.

    That is the collectives, waiting for the busiest, and sharing the bandwidth of the host's memory. `model` is whole
    and on the meta device, and `cold` is the share of the experts in host memory. More `tokens` of each text than a
    step takes are a prompt.
    """
    together = Estimator(model, hardware, cold, split := split_of(settings), even)
    alone = replace(together, hardware=replace(hardware, host_bandwidth=split.ranks * hardware.host_bandwidth))
    parts, own = (
        x.step(texts, tokens, tokens) if tokens <= MOST_STEP_TOKENS else x.prompt_parts(texts, tokens)
        for x in (together, alone)
    )
    return seconds + parts.collectives + parts.waiting + max(0, parts.cold_experts - own.cold_experts)
