"""A mark of a model's weights and adapters, by which a cache knows what it was read with.

It reads the weights, since a fused optimiser or a write through `.data` leaves no other trace. Each matrix is
multiplied with one fixed vector, so a change that this misses is also within the rounding of the layer's output.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream.torch_internals import forward_hooks, local_part, module_tables
from .model_changes import Appearance

_SMALL = 1 << 18  # elements, up to which tensors are joined, and share a launch
_JOINED, _ROW = 256, 1024  # tensors, and the elements of a row of them


@cache
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype) / 32


def _by_row(x: Tensor) -> Tensor:
    """Gives a number for each row."""
    if x.is_floating_point():
        return (x if x.dim() == 2 else x.reshape(-1, x.shape[-1])) @ _probe(x.shape[-1], x.dtype, x.device)
    rows = (x if x.is_contiguous() else x.mT).flatten(1)  # packed codes, which an NPU may hold transposed
    words = rows.shape[1] * rows.element_size() % 4 == 0 and rows.storage_offset() % 4 == 0
    return (rows.view(torch.int32) if words else rows).sum(1, dtype=torch.int32)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([*tensors, tensors[0].new_zeros(-sum(map(Tensor.numel, tensors)) % _ROW)]).view(-1, _ROW)


class _Tensors:
    """Lists some modules' tensors, which takes longer than reading them."""

    def __init__(self, parts: list[nn.Module], with_adapters: bool = True) -> None:
        model = nn.ModuleList(parts)
        settings, tensors, self._offloaded = [], dict[int, Tensor](), []
        for module in (x for name, x in model.named_modules() if with_adapters or "lora_" not in name):
            own, parameters, buffers, *_ = module_tables(module)
            tensors |= {id(x): local_part(x) for x in (*parameters.values(), *buffers.values()) if x is not None}
            if with_adapters and "base_layer" in own.get("_modules", ()):  # one of PEFT's
                settings += [getattr(module, name, None) for name in ("active_adapters", "disable_adapters", "scaling")]
                # PEFT hands a call's `adapter_names` over in a hook.
                given = (getattr(hook, "keywords", {}) for hook in forward_hooks(module)[0].values())
                settings += [x["adapter_names"] for x in given if "adapter_names" in x]
            self._offloaded += [own["hot"]] if own.get("hot") is not None else []
        if any(x.is_meta for x in tensors.values()):  # accelerate has them elsewhere
            settings.append(id(parts[0]))
        self._settings = repr(settings).encode()
        self._kind = next((x.device.type for x in tensors.values()), "cpu")  # a pipeline stage may have no head

        self._large: list[Tensor] = []
        small: dict[Any, list[Tensor]] = defaultdict(list)
        for x in (x.detach() for x in tensors.values() if not x.is_meta):
            if not x.is_contiguous() or (x.numel() > _SMALL and x.dim() > 1):
                self._large.append(torch.atleast_2d(x))
            else:
                small[x.device, x.dtype].append(x.view(-1))
        self._small = [group[at : at + _JOINED] for group in small.values() for at in range(0, len(group), _JOINED)]

    def digest(self) -> bytes:
        digest, found = hashlib.blake2b(self._settings, digest_size=16), defaultdict(list)
        for hot in self._offloaded:
            digest.update(hot.edition.bytes)
        with torch.autocast(self._kind.replace("meta", "cpu"), enabled=False):
            for sketch in map(_by_row, chain(self._large, map(_joined, self._small))):
                found[sketch.device, sketch.dtype].append(sketch)
        for sketches in found.values():
            words = _joined(sketches).view(torch.int32)  # weighted, so that two changes do not cancel
            weights = _probe(words.shape[1], torch.float32, words.device).view(torch.int32) | 1
            digest.update((words * weights).sum(1, dtype=torch.int32).cpu().numpy().data)
        return digest.digest()


class _Reader:
    """Serves for as long as the model stays the same."""

    def __init__(self, parts: list[nn.Module], decoder: nn.Module) -> None:
        own = list(decoder.children())
        self._groups = [_Tensors(group) for group in (own, [x for x in parts if x not in own]) if group]
        self.parts, self.appearance = parts, Appearance(nn.ModuleList(parts))

    def read(self) -> bytes:
        return b"".join(group.digest() for group in self._groups)


class _Kept:
    """Holds a reader on a model. A copy of the model gets none."""

    reader: _Reader | None = None

    def __reduce__(self) -> Any:
        return _Kept, ()


def _parts(model: nn.Module, decoder: nn.Module) -> Iterator[nn.Module]:
    """Yields all modules but the decoder and the models around it.

    They have no weights, and would be kept alive past a `del`.
    """
    for child in model.children():
        around = isinstance(child, PreTrainedModel) and child.get_decoder() is decoder
        yield from _parts(child, decoder) if around else [child]


@torch.no_grad()
def weights_mark(model: PreTrainedModel) -> bytes:
    """Gives a mark that starts with the one of the model's decoder, so that either can go on from the other's cache."""
    decoder = model.get_decoder()
    parts, kept = list(_parts(model, decoder)), decoder._marks or _Kept()
    if kept.reader is None or kept.reader.parts != parts or kept.reader.appearance.has_changed():
        decoder._marks, kept.reader = kept, _Reader(parts, decoder)
    return kept.reader.read()


@torch.no_grad()
def base_mark(model: PreTrainedModel) -> bytes:
    """Gives a mark of the weights without the adapters. It lists the tensors afresh, so it is the slower."""
    return _Tensors(list(_parts(model, model.get_decoder())), with_adapters=False).digest()
