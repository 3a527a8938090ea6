"""A layer's routed experts: one module, in any format and any place."""

from collections.abc import Callable, Iterable, Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedConfig, PreTrainedModel

from ..formats.packed_linear import PackedModule, in_autocast_type
from ..layers.moe import activation_of
from ..ops.self_check.cases import Form
from ..upstream.methods import Module, Stock
from ..upstream.torch_internals import own_parameters
from .device_products import Products
from .device_room import DeviceRoom, experts_lock
from .hot_experts import HotExperts
from .spec import MATRICES, Adapter, Entry, ExpertSpec, Parts, Stacks, entries_of, layout_of
from .split_products import multiply_split
from .store import ExpertStore


class ExpertMatrix(nn.Module):
    """Stands for one matrix of every expert, so that PEFT has a module to wrap. It holds nothing, and is not called."""

    def adapters(self) -> list[Adapter]:
        return []

    def extra_repr(self) -> str:
        return "adapted by LoRA, after `import kimi_hf`"  # PEFT's refusal quotes this


class Experts(PackedModule):
    """Resident experts are its parameters: stacks with an entry for each expert.

    Offloaded ones are frozen, and are not in the state dict. `hot` then knows where each of them is.
    """

    def __init__(self, count: int, spec: ExpertSpec) -> None:
        super().__init__()
        self.num_experts, self.spec = count, spec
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
    def stacks(self) -> Stacks:
        """The parameters. For offloaded experts, their shapes and types on the meta device."""
        return self.hot.like if self.hot else {name: getattr(self, name) for name in self.stack_names}

    def forward(
        self,
        x: Tensor,  # [tokens, width]
        experts: Tensor,  # [tokens, top_k]
        weights: Tensor,  # [tokens, top_k]
        *,
        partial: bool = False,  # whether a choice may be `num_experts`: another rank's expert, which adds nothing
        meanwhile: Callable[[], object] = lambda: None,  # called once, where its work can overlap the host's
    ) -> Tensor:
        """The weighted sum of each token's experts, [tokens, width]."""
        if self.spec.packed and is_parametrized(self):
            raise ValueError("PEFT's `target_parameters` cannot adapt packed experts: use `kimi_hf.prepare_lora`")
        adapters = [adapter for name in MATRICES for adapter in getattr(self, name).adapters()]
        products = Products(self.spec, self.kernels_enabled, adapters)
        x = in_autocast_type(x) if self.spec.packed else x
        if self.hot is None:
            meanwhile()
            return products.multiply(self.stacks, x, experts, weights, partial=partial)
        if x.device != self.hot.room.device:  # accelerate moves parameters without telling their modules
            self._rehouse(self.hot.like, self.hot.room.moved_to(x.device))
        return _multiply_split(self.hot, products, x, experts, weights, meanwhile)

    def calls(self) -> Iterator[tuple[str, Form]]:
        return Products(self.spec, self.kernels_enabled).calls(self.stacks)

    def offload(self, hot: HotExperts) -> None:
        """`hot` takes the place of the parameters."""
        for name in list(own_parameters(self)):
            delattr(self, name)
        self.hot, self.num_experts = hot, hot.store.count
        hot.room.add(hot)

    def read(self, expert: int, stacks: Iterable[str]) -> Parts:
        """An offloaded expert on the host, in the model's types. Later calls of the model do not change it."""
        assert self.hot is not None
        with experts_lock:
            parts = self.hot.read(expert)
            moves = bool(self.hot.slot_of[expert] >= 0) or expert in self.hot.store.rooms
            return {name: [x.to("cpu", self.stacks[name].dtype, copy=moves) for x in parts[name]] for name in stacks}

    def writable_entries(self) -> list[Entry]:
        """Each expert's tensors, to be changed in place. Files and other copies of the model stay as they are."""
        if self.hot is None:
            return entries_of(self.stacks)
        with experts_lock:
            if self.hot.shared:
                self._rehouse(self.hot.like, self.hot.room)
            return self.hot.writable_entries()

    @Module.convert
    def _move_offloaded(self, stock: Stock, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (hot := self.hot) is not None:
            moved = fn(torch.empty(0, dtype=next(iter(hot.like.values())).dtype, device=hot.room.device))
            like = hot.like if self.spec.packed else {name: x.to(moved.dtype) for name, x in hot.like.items()}
            if moved.device != hot.room.device or layout_of(like) != layout_of(hot.like):
                self._rehouse(like, hot.room.moved_to(moved.device))
        return stock(fn, recurse)

    def _rehouse(self, like: Stacks, room: DeviceRoom) -> None:
        """Starts afresh with all experts cold. They take up their slots at the next pass."""
        old = self.hot
        assert old is not None
        with experts_lock:
            store = old.store
            if old.shared or layout_of(like) != layout_of(old.like):
                store = ExpertStore(like, store.read_file, store.memory, store.place, store.mapped)
                store.keep(range(store.count), old.read)
            if not old.shared:
                old.room.remove(old)
                for expert in list(old.store.rooms) if store is not old.store else ():
                    old.store.release(expert)
            self.offload(HotExperts(store, room, old.first, old.share))

    def extra_repr(self) -> str:
        formats = dict.fromkeys(str(form) for form in (self.spec.gate_up, self.spec.down) if form)
        where = [f"{hot.count} on {hot.room.device} and the rest on {hot.store.place}"] if (hot := self.hot) else []
        return ", ".join([f"{self.num_experts} experts", *formats, *where])


_multiply_split = torch.compiler.disable(multiply_split)


def experts_for(config: PreTrainedConfig, count: int) -> Experts:
    """In the config's format. Loading then fits each layer to its files."""
    width, form = config.routed_expert_hidden_size or config.hidden_size, config._expert_format
    return Experts(count, ExpertSpec(width, config.moe_intermediate_size, activation_of(config), form, form))


def routed_experts(model: PreTrainedModel) -> dict[str, Experts]:
    """The decoder's, which can be offloaded, by their names in `model`."""
    inside = set(model.get_decoder().modules())
    return {name: module for name, module in model.named_modules() if isinstance(module, Experts) and module in inside}
