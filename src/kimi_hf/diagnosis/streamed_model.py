"""A model on the CPU that reads each module as it runs, and forgets it afterwards.

It has no cache, ranks, graphs or offloading, so it shares none of their faults.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoint.distributed import convert_whole
from ..checkpoint.files import Checkpoint
from ..checkpoint.load import fit_modules
from ..checkpoint.verify import match_checkpoint
from ..experts.device_products import Products
from ..experts.routed_experts import Experts, routed_experts
from ..formats.stored_tensors import Stored
from ..upstream.methods import Model


def streamed_model(
    model_class: type, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype, use_kernels: bool
) -> Any:
    """Gives a model that takes text. With `use_kernels`, the host's kernel multiplies the experts."""
    with torch.device("meta"):
        model = Model.from_config.of(model_class)(copy.deepcopy(config), dtype=dtype)
    mapping = get_model_conversion_mapping(model)
    match = match_checkpoint(model, checkpoint, fit_modules(model, checkpoint, mapping), mapping, all_offsets=False)
    convert_whole(model, match, mapping)
    stored = {name: next(iter(sources.values())) for name, sources in match.sources.items()}
    stored |= {name: stored[source] for name, source in model.all_tied_weights_keys.items() if name not in stored}

    model.eval().requires_grad_(False).set_use_kernels(False)
    for path, experts in routed_experts(model).items():
        stacks = {name: stored[f"{path}.{name}"] for name in experts.stack_names}
        model.set_submodule(path, StreamedExperts(experts, stacks, use_kernels))
    decoder = model.get_decoder()
    if hasattr(decoder, "rotary_emb"):  # its tensors are in no file
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
    parts = {*decoder.children(), *decoder.layers, model.get_output_embeddings()} - {decoder.layers}
    for path, module in model.named_modules():
        if module in parts:
            _read_for_each_call(module, {name: stored[f"{path}.{name}"] for name in module.state_dict()})
    return model


def _read_for_each_call(module: nn.Module, stored: Mapping[str, Stored]) -> None:
    empty = module.state_dict()

    def read(*_: Any) -> None:
        module.load_state_dict({name: x[...].to(empty[name].dtype) for name, x in stored.items()}, assign=True)

    def forget(*_: Any) -> None:
        module.load_state_dict(empty, assign=True)

    module.register_forward_pre_hook(read)
    module.register_forward_hook(forget)


class StreamedExperts(nn.Module):
    """Reads only the experts that are chosen, one at a time."""

    def __init__(self, experts: Experts, stored: Mapping[str, Stored], use_kernels: bool) -> None:
        super().__init__()
        self.products, self.stored = Products(experts.spec, use_kernels), stored
        self.dtypes = {name: stack.dtype for name, stack in experts.stacks.items()}

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, real: None = None) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            stacks = {name: self.stored[name][expert : expert + 1,].to(dtype) for name, dtype in self.dtypes.items()}
            tokens, places = (experts == expert).nonzero(as_tuple=True)
            first = experts.new_zeros(len(tokens), 1)
            out = self.products.multiply(stacks, x[tokens], first, weights[tokens, places, None])
            total.index_add_(0, tokens, out.float())
        return total.to(x.dtype)


def after_each_layer(model: Any, see: Callable[[int, Tensor], Tensor | None]) -> None:
    """Shows `see` each layer's index and the running sum after it, [tokens, hidden]. A result takes the sum's place."""

    def hook(index: int, layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor | None:
        other = see(index, hidden[0])
        return None if other is None else other[None].to(hidden.dtype)

    for index, layer in enumerate(model.get_decoder().layers):
        layer.register_forward_hook(partial(hook, index))
