"""Pipeline stages, for inference: each rank has a run of the layers, and passes on the stream with its bank.

Every stage has the embeddings, the vision side and the head, and receives the last stage's output. So each sees the
same logits, and `generate` runs unchanged on all of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import Cache, PreTrainedModel

from ..cache.interface import LayerCache
from ..layers.documents import Documents, Step
from ..layers.kda import DeltaAttention
from ..ops.graph_cuts import outside
from .ranks import wrap_forward


class LayerElsewhere(nn.Module):
    """Stands for another stage's layer. It counts tokens in the cache, whose length may be asked of any layer."""

    def __init__(self, index: int, recurrent: bool) -> None:
        super().__init__()
        self.index, self.recurrent = index, recurrent

    def forward(
        self, stream: Tensor, *_: Tensor | None, layout: Documents | Step, cache: Cache | None, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if cache is not None:
            batch, length = (layout.new.batch, layout.new.length) if isinstance(layout, Documents) else (len(stream), 1)
            outside(self._count, cache, stream, batch, length)
        return stream, stream

    def _count(self, cache: Cache, like: Tensor, batch: int, length: int) -> None:
        layer_cache, tokens = LayerCache(cache, self.index), like.new_zeros(batch, length, 1)
        if self.recurrent:
            layer_cache.advance(tokens, (1, 1), (1, 1, 1))
        else:
            layer_cache.append(tokens, tokens)


def stage_layers(layers: int, stages: int, stage: int) -> range:
    each, extra = divmod(layers, stages)
    return range(stage * each + min(stage, extra), (stage + 1) * each + min(stage + 1, extra))


def keep_stage(model: nn.Module, decoder: PreTrainedModel, mesh: DeviceMesh) -> None:
    group, stage, last = mesh.get_group(), mesh.get_local_rank(), mesh.size() - 1
    own = stage_layers(len(decoder.layers), mesh.size(), stage)
    banked = sum(layer.opens_block for layer in decoder.layers[: own.start])
    for index, layer in enumerate(decoder.layers):
        if index not in own:
            decoder.layers[index] = LayerElsewhere(index, isinstance(layer.self_attn, DeltaAttention))

    def received(like: Tensor) -> Tensor:
        states = like.new_empty(2 + banked, *like.shape)  # the stream, its update and the bank
        dist.recv(states, group=group, group_src=stage - 1)
        return states

    def receive(forward: Callable[..., Any], like: Tensor, *_: Tensor, **kwargs: Any) -> Any:
        return forward(*outside(received, like), **kwargs)

    def send(forward: Callable[..., Any], *args: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = forward(*args, **kwargs)
        stacked = torch.stack([state.detach().to(args[0].dtype) for state in states])
        outside(partial(dist.send, group=group, group_dst=stage + 1), stacked)
        return states[:2]

    def publish(forward: Callable[..., Any], stream: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        out = forward(stream, *args)[1].to(stream.dtype) if stage == last else torch.empty_like(stream)
        dist.broadcast(out := out.detach().contiguous(), group=group, group_src=last)
        return stream, out

    if stage > 0:
        wrap_forward(decoder.layers[own[0]], receive)
    if stage < last:
        wrap_forward(decoder.layers[own[-1]], send)
    wrap_forward(decoder.norm, publish)
    for module in model.modules():
        if hasattr(module, "lm_head"):
            module.loss_function = _refuse_labels  # type: ignore[assignment]


def _refuse_labels(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Pipeline stages are for inference, and take no `labels`. Train with `tp_size` or `fsdp_size`")
