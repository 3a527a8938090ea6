"""A mark of a model's weights and adapters, by which a cache knows what it was read with.

It reads the weights, since a fused optimiser or a write through `.data` leaves no other trace. Each matrix is
multiplied with one fixed vector, so a change that this misses is also within the rounding of the layer's output.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream.torch_internals import forward_hooks, local_part, module_tables
from .model_changes import Appearance

_SMALL = 1 << 18  # elements, up to which tensors are joined, and share a launch
_JOINED, _ROW = 256, 1024  # tensors, and the elements of a row of them
_PERIOD = 4 * 1021  # words of packed codes. Loads stay aligned, and no matrix's rows have that prime in their length.
_HEADS = ("lm_head", "score")


class Mark(NamedTuple):
    """A digest of each part that the model has."""

    decoder: bytes
    towers: bytes | None
    head: bytes | None

    def shares_caches_with(self, other: "Mark") -> bool:
        """A head leaves nothing in a cache, and a model without the towers may go on from what they have read."""
        return self.decoder == other.decoder and len({self.towers, other.towers} - {None}) < 2


@cache
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype) / 32


def _sketches(x: Tensor) -> list[Tensor]:
    """Gives a number for each row of floats. Packed codes are summed by their place in a period, so a move shows."""
    if x.is_floating_point():
        return [(x if x.dim() == 2 else x.reshape(-1, x.shape[-1])) @ _probe(x.shape[-1], x.dtype, x.device)]
    codes = (x if x.is_contiguous() else x.mT).flatten()  # an NPU may hold them transposed
    words = codes.view(torch.int32) if codes.nbytes % 4 == 0 and codes.storage_offset() % 4 == 0 else codes
    periods, rest = words.tensor_split([len(words) // _PERIOD * _PERIOD])
    return [periods.view(-1, _PERIOD).sum(0, dtype=torch.int32), rest.int()]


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
            for sketch in chain.from_iterable(map(_sketches, chain(self._large, map(_joined, self._small)))):
                found[sketch.device, sketch.dtype].append(sketch)
        for sketches in found.values():
            words = _joined(sketches).view(torch.int32)  # weighted, so that two changes do not cancel
            weights = _probe(words.shape[1], torch.float32, words.device).view(torch.int32) | 1
            digest.update((words * weights).sum(1, dtype=torch.int32).cpu().numpy().data)
        return digest.digest()


class _Reader:
    """Serves for as long as the model stays the same."""

    def __init__(self, parts: dict[nn.Module, str], decoder: nn.Module) -> None:
        own, heads = list(decoder.children()), [x for x, name in parts.items() if name in _HEADS]
        towers = [x for x in parts if x not in own and x not in heads]
        self._decoder, self._others = _Tensors(own), [_Tensors(group) if group else None for group in (towers, heads)]
        self.parts, self.appearance = parts, Appearance(nn.ModuleList(parts))

    def read(self) -> Mark:
        return Mark(self._decoder.digest(), *(None if group is None else group.digest() for group in self._others))


class _Kept:
    """Holds a reader on a model. A copy of the model gets none."""

    reader: _Reader | None = None

    def __reduce__(self) -> Any:
        return _Kept, ()


def _parts(model: nn.Module, decoder: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields all modules, with their names, but the decoder and the models around it.

    They have no weights, and would be kept alive past a `del`.
    """
    for name, child in model.named_children():
        around = isinstance(child, PreTrainedModel) and child.get_decoder() is decoder
        yield from _parts(child, decoder) if around or isinstance(child, nn.ModuleDict) else [(child, name)]


@torch.no_grad()
def weights_mark(model: PreTrainedModel) -> Mark:
    decoder = model.get_decoder()
    parts, kept = dict(_parts(model, decoder)), decoder._marks or _Kept()
    if kept.reader is None or kept.reader.parts != parts or kept.reader.appearance.has_changed():
        decoder._marks, kept.reader = kept, _Reader(parts, decoder)
    return kept.reader.read()


@torch.no_grad()
def base_mark(model: PreTrainedModel) -> bytes:
    """Gives a mark of the weights without the adapters. It lists the tensors afresh, so it is the slower."""
    return _Tensors([x for x, _ in _parts(model, model.get_decoder())], with_adapters=False).digest()
