"""Pipeline stages, for inference: each rank has a run of the layers, and passes on the stream with its bank.

Every stage has the embeddings, the vision side and the head, and receives the last stage's output. So each sees the
same logits, and `generate` runs unchanged on all of them.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..cache.interface import LayerCache
from ..cache.pages import CachedState, CachedTokens
from ..layers.decoder import States
from ..layers.documents import Documents, Step
from ..layers.ranks import Ranks
from ..ops.graph_cuts import graph_break


class LayerElsewhere(nn.Module):
    """Stands for another stage's layer. It counts tokens in the cache, whose length may be asked of any layer.

    The stand-ins on either side of this stage's run receive its input, and send its output.
    """

    transfer: Callable[..., States] | None = None

    def __init__(self, index: int, cached: CachedState | CachedTokens) -> None:
        super().__init__()
        self.index, recurs = index, isinstance(cached, CachedState)
        self.cached = CachedState((1, 1), (1, 1, 1)) if recurs else CachedTokens((1, 1), cached.window)  # type: ignore[arg-type]

    def forward(self, *states: Tensor, layout: Documents | Step, cache: Cache | None, **_: Any) -> States:
        if cache is not None and not (isinstance(layout, Step) and layout.paged):
            grid = (layout.new.batch, layout.new.length) if isinstance(layout, Documents) else (len(states[0]), 1)
            layer_cache, tokens = LayerCache(cache, self.index), states[0].new_zeros(*grid, 1)
            if isinstance(self.cached, CachedState):
                layer_cache.advance(tokens, *self.cached)
            else:
                layer_cache.append(tokens, tokens)
        return (states[0], states[0]) if self.transfer is None else self.transfer(*states)


def stage_layers(layers: int, stages: int, stage: int) -> range:
    each, extra = divmod(layers, stages)
    return range(stage * each + min(stage, extra), (stage + 1) * each + min(stage + 1, extra))


def keep_stage(model: nn.Module, decoder: PreTrainedModel, stages: Ranks) -> None:
    group, stage, last = stages.group, stages.rank, stages.size - 1
    own = stage_layers(len(decoder.layers), stages.size, stage)
    banked = sum(layer.opens_block for layer in decoder.layers[: own.start])
    for index, layer in enumerate(decoder.layers):
        if index not in own:
            decoder.layers[index] = LayerElsewhere(index, layer.self_attn.cached)

    def received(like: Tensor) -> Tensor:
        states = like.new_empty(2 + banked, *like.shape)  # the stream, its update and the bank
        dist.recv(states, group=group, group_src=stage - 1)
        return states

    def send(*states: Tensor) -> States:
        stacked = torch.stack([state.detach().to(states[0].dtype) for state in states])
        graph_break(lambda x: dist.send(x, group=group, group_dst=stage + 1), stacked)
        return states[:2]

    def publish(_: nn.Module, inputs: Any, out: Tensor) -> Tensor:
        out = out.detach().to(inputs[0].dtype).contiguous()
        dist.broadcast(out, group=group, group_src=last)
        return out

    if stage > 0:
        decoder.layers[own.start - 1].transfer = lambda like, *_: tuple(graph_break(received, like))
    if stage < last:
        decoder.layers[own.stop].transfer = send
    decoder.norm.register_forward_hook(publish)
    for module in model.modules():
        if hasattr(module, "lm_head"):
            module.loss_function = _refuse_labels  # type: ignore[assignment]


def _refuse_labels(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Pipeline stages are for inference, and take no `labels`. Train with `tp_size` or `fsdp_size`")
