"""A layer's routed experts: one module, in any format and any place."""

from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Shard
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedConfig, PreTrainedModel

from ..formats.packed_linear import PackedModule, in_autocast_type
from ..layers.checkpointing import checkpointed_call, results_in_parts
from ..layers.hooks import FusedIntoExperts
from ..layers.moe import activation_of
from ..layers.ranks import ALONE, Divided, Ranks, local
from ..ops.graph_cuts import graph_break
from ..ops.self_check.cases import Form
from ..upstream.methods import Module, Stock
from ..upstream.torch_internals import both_halves, own_parameters
from .cold_routes import FEW_TOKENS
from .device_products import Products
from .hot_experts import HotExperts
from .memory_budget import ExpertMemoryBudget, experts_lock
from .own_pairs import OwnPairs
from .spec import MATRICES, Adapter, Entry, ExpertSpec, Parts, Stacks, entries_of, layout_of, sliced
from .split_products import multiply_split
from .store import ExpertStore


class ExpertMatrix(FusedIntoExperts, nn.Module):
    """Stands for one matrix of every expert, so that PEFT has a module to wrap. It holds nothing, and is not called."""

    def adapters(self) -> list[Adapter]:
        return []

    def extra_repr(self) -> str:
        return "adapted by LoRA, after `import kimi_hf`"  # PEFT's refusal quotes this


class Experts(PackedModule, Divided):
    """Resident experts are its parameters: stacks with an entry for each expert.

    Offloaded ones are frozen, and are not in the state dict. `hot` then knows where each of them is.
    `num_experts` and `spec` are those of the whole layer, of which a rank may have a run or a slice.
    """

    holders = ALONE  # the ranks that share the experts out
    slices = 1  # into which they cut each
    exchange: Callable[..., Tensor] | None = None  # sends tokens to other batches' ranks, and brings the results

    def __init__(self, count: int, spec: ExpertSpec) -> None:
        super().__init__()
        self.num_experts, self.own, self.spec = count, range(count), spec
        self.hot: HotExperts | None = None
        self.stack_names = tuple(layout := spec.layout())
        for name, (shape, dtype) in layout.items():
            if spec.packed:
                self.add_packed(name, (count, *shape), dtype)
            else:
                self.register_parameter(name, nn.Parameter(torch.empty(count, *shape)))
        for name in MATRICES:
            self.add_module(name, ExpertMatrix())

    @property
    def own_spec(self) -> ExpertSpec:
        return self.spec if self.slices == 1 else sliced(self.spec, self.slices)  # torch.compile warns of its cache

    @property
    def stacks(self) -> Stacks:
        """Gives this rank's part of the parameters. For offloaded experts, these are tensors on the meta device."""
        return self.hot.like if self.hot else {name: local(getattr(self, name)) for name in self.stack_names}

    @property
    def placements(self) -> dict[str, Placement]:
        """Says how the `holders` split each stack that they do not all have whole."""
        if self.slices == 1:
            return dict.fromkeys(self.stack_names, Shard(0))
        axes = self.spec.slice_axes(self.slices) or {}
        return {x: both_halves(1) if x.startswith("gate_up") else Shard(axis + 1) for x, axis in axes.items()}

    def share_out(self, holders: Ranks, by_expert: bool) -> None:
        self.holders = holders
        if by_expert:
            self.own = holders.run_of(self.num_experts)
        else:
            self.slices = holders.size

    def forward(
        self,
        x: Tensor,  # [tokens, width]
        experts: Tensor,  # [tokens, top_k]
        weights: Tensor,  # [tokens, top_k]
        real: Tensor | None = None,  # for each token, false if it only fills a step up, and needs no experts
    ) -> Tensor:
        """Gives this rank's part of the weighted sum of each token's experts, [tokens, width]."""
        ranks, holders = self.ranks, self.holders
        if holders is ranks and self.exchange is None:
            return self._serve(x, experts, weights, real)
        x, weights = ranks.undivided(x), ranks.undivided(weights)
        if self.exchange is not None:
            with results_in_parts(checkpointed_call(), False):  # the gradient of `weights` needs each pair's result
                return ranks.as_partial(graph_break(self.exchange, x, experts.long(), weights).to(x.dtype))
        return ranks.as_partial(holders.leave(self._serve(holders.enter(x), experts, holders.enter(weights), real)))

    def _serve(self, x: Tensor, experts: Tensor, weights: Tensor, real: Tensor | None) -> Tensor:
        """Runs the choices that fall to this rank. The others get the number after its last expert."""
        count, some = len(self.own), len(self.own) < self.num_experts
        if some:
            experts = experts - self.own.start
            experts = experts.masked_fill((experts < 0) | (experts >= count), count)
        if real is not None:
            experts = torch.where(real.reshape(-1, 1), experts, count)
        if some and not self.hot and (len(x) > FEW_TOKENS or torch.is_grad_enabled()):
            return graph_break(self._serve_pairs, x, experts, weights)
        return self.serve_own(x, experts, weights, partial=some or real is not None)

    def _serve_pairs(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Runs each of the rank's own choices as a token, so that the others take no room."""
        count, own = len(self.own), OwnPairs.of(experts.int().cpu().numpy(), len(self.own))
        if not len(rows := np.flatnonzero(own.experts < count)):
            rows, weights = np.zeros(1, np.int64), weights * 0  # which keeps this rank in the backward pass

        def send(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(x.device)

        pairs, places = send(np.stack([own.pairs[rows], rows]))
        chosen = experts.clamp_max(count - 1).reshape(-1, 1)[pairs]
        outputs = self.serve_own(x[pairs // experts.shape[1]], chosen, weights.reshape(-1, 1)[pairs])
        by_row = outputs.new_zeros(len(own.pairs), x.shape[1]).index_copy(0, places, outputs)
        return own.by_token(by_row, send).to(outputs.dtype)

    def serve_own(self, x: Tensor, experts: Tensor, weights: Tensor, partial: bool = False) -> Tensor:
        """Runs choices that count from this rank's first expert. If `partial`, a choice may be past its last."""
        if self.spec.packed and is_parametrized(self):
            raise ValueError("PEFT's `target_parameters` cannot adapt packed experts: use `kimi_hf.prepare_lora`")
        adapters = [self._own_part(adapter) for name in MATRICES for adapter in getattr(self, name).adapters()]
        products, experts = Products(self.own_spec, self.kernels_enabled, adapters), experts.int()
        x = in_autocast_type(x) if self.spec.packed else x
        if self.hot is None:
            return products.multiply(self.stacks, x, experts, weights, partial=partial)
        if x.device != self.hot.budget.device:  # accelerate moves parameters without telling their modules
            self._move_to(self.hot.like, self.hot.budget.moved_to(x.device))
        return _multiply_split(self.hot, products, x, experts, weights)

    def _own_part(self, adapter: Adapter) -> Adapter:
        """Gives an adapter's part for this rank's channels. A rank with slices holds every expert's whole factors."""
        if self.slices == 1:
            return adapter
        a, b = (2, None) if adapter.matrix == "w2" else (None, 1)
        return adapter._replace(a=self.holders.part(adapter.a, a), b=self.holders.part(adapter.b, b))

    def calls(self) -> Iterator[tuple[str, Form]]:
        return Products(self.own_spec, self.kernels_enabled).calls(self.stacks)

    def offload(self, hot: HotExperts) -> None:
        """Replaces the parameters with `hot`."""
        for name in list(own_parameters(self)):
            delattr(self, name)
        self.hot = hot
        hot.budget.add(hot)

    def read(self, expert: int, stacks: Iterable[str]) -> Parts:
        """Gives an offloaded expert on the host, in the model's types. Later forward passes do not change it."""
        assert self.hot is not None
        with experts_lock:
            parts = self.hot.read(expert)
            moves = bool(self.hot.slot_of[expert] >= 0) or expert in self.hot.store.buffers
            return {name: [x.to("cpu", self.stacks[name].dtype, copy=moves) for x in parts[name]] for name in stacks}

    def writable_entries(self) -> list[Entry]:
        """Gives each expert's tensors, to be changed in place. Files and other copies of the model stay as they are."""
        if self.hot is None:
            return entries_of(self.stacks)
        with experts_lock:
            if self.hot.shared:
                self._move_to(self.hot.like, self.hot.budget)
            return self.hot.writable_entries()

    @Module.convert
    def _move_offloaded(self, stock: Stock, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (hot := self.hot) is not None:
            moved = fn(torch.empty(0, dtype=next(iter(hot.like.values())).dtype, device=hot.budget.device))
            like = hot.like if self.spec.packed else {name: x.to(moved.dtype) for name, x in hot.like.items()}
            if moved.device != hot.budget.device or layout_of(like) != layout_of(hot.like):
                self._move_to(like, hot.budget.moved_to(moved.device))
        return stock(fn, recurse)

    def _move_to(self, like: Stacks, budget: ExpertMemoryBudget) -> None:
        """Moves offloaded experts to another budget or type. All start cold, and take up slots at the next pass."""
        old = self.hot
        assert old is not None
        with experts_lock:
            store, memory = old.store, old.store.memory
            pinned_elsewhere = memory.pinned_for not in (None, budget.device)  # an NPU maps memory for itself alone
            if budget is not old.budget:
                memory = budget.layers[0].store.memory if budget.layers else memory.for_another_device()
            if old.shared or pinned_elsewhere or layout_of(like) != layout_of(old.like):
                store = ExpertStore(like, store.read_file, memory, store.place, store.mapped)
                store.keep(range(store.count), old.read)
            if not old.shared:
                old.budget.remove(old)
                for expert in list(old.store.buffers) if store is not old.store else ():
                    old.store.release(expert)
            store.move_to(memory)
            self.offload(HotExperts(store, budget, old.share, old.ranks))

    def extra_repr(self) -> str:
        formats = dict.fromkeys(str(form) for form in (self.spec.gate_up, self.spec.down) if form)
        where = [f"{hot.count} on {hot.budget.device} and the rest on {hot.store.place}"] if (hot := self.hot) else []
        return ", ".join([f"{self.num_experts} experts", *formats, *where])


_multiply_split = torch.compiler.disable(multiply_split)


def experts_for(config: PreTrainedConfig, count: int) -> Experts:
    """Builds experts in the config's format. Loading then fits each layer to its files."""
    width, form = config.routed_expert_hidden_size or config.hidden_size, config._expert_format
    return Experts(count, ExpertSpec(width, config.moe_intermediate_size, activation_of(config), form, form))


def routed_experts(model: PreTrainedModel) -> dict[str, Experts]:
    """Gives the decoder's routed experts, which can be offloaded, by their names in `model`."""
    inside = set(model.get_decoder().modules())
    return {name: module for name, module in model.named_modules() if isinstance(module, Experts) and module in inside}
