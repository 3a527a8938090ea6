"""Random weights whose routing is like the real K3's. The embeddings carry it, so the model's own routers replay it.

A token's embedding holds eight independent rows of scores, and each router reads one row in an order of its own. The
six constants are fitted to statistics from five short traces of K3 (heyobi/LazyLora, docs/measurement_note.md).
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_hf.layers.moe import Router
from kimi_hf.layers.ranks import local

from .measuring import device

_OF_ALL_TEXTS, _OF_THE_TEXT, _OF_THE_PASSAGE = 0.678, 0.84, 0.887  # the weights of an expert's lasting popularity
_PASSAGE_MEMORY, _WORD_MEMORY, _WORD_SHARE = 0.97, 0.688, 0.793
_WRITERS = ("o_proj", "down_proj", "routed_expert_up_proj")  # of the residual stream


def _gumbel(normal: Tensor) -> Tensor:
    return -(-torch.special.log_ndtr(normal)).log()


def _drifting(noise: Tensor, memory: float) -> Tensor:
    """Makes noise drift along the tokens: each token keeps `memory` of the one before."""
    for token in range(1, noise.shape[1]):
        noise[:, token].mul_((1 - memory**2) ** 0.5).add_(noise[:, token - 1], alpha=memory)
    return noise


def scores(texts: int, length: int, width: int) -> Tensor:
    """Draws routing scores, [texts, length, width]."""

    def noise(*shape: int) -> Tensor:
        return torch.randn(*shape, width, device=device())

    word = _drifting(noise(texts, length), _WORD_MEMORY).mul_(_WORD_SHARE**0.5)
    word = _gumbel(word.add_(noise(texts, length), alpha=(1 - _WORD_SHARE) ** 0.5))
    word += _OF_ALL_TEXTS * _gumbel(noise(1, 1)) + _OF_THE_TEXT * _gumbel(noise(texts, 1))
    return word.add_(_drifting(noise(texts, length), _PASSAGE_MEMORY), alpha=_OF_THE_PASSAGE)


@dataclass
class Texts:
    """Token `n * length + i` is the `i`-th of text `n`. Those after the last text are routed evenly."""

    width: int
    count: int = 32
    length: int = 2048

    def __post_init__(self) -> None:
        self._taken = itertools.count()
        even = _gumbel(torch.randn(2 * self.length, self.width, device=device())) * 1.7 + 0.5
        self.table = torch.cat([scores(self.count, self.length, self.width).flatten(0, 1), even]).bfloat16()

    def new(self, rows: int, tokens: int) -> Tensor:
        """Gives ids [rows, tokens] of the texts that were read longest ago. A long row runs through several."""
        texts = [[next(self._taken) % self.count for _ in range(0, tokens, self.length)] for _ in range(rows)]
        ids = torch.tensor(texts).unsqueeze(2) * self.length + torch.arange(self.length)
        return ids.flatten(1)[:, :tokens].to(device())

    def even(self, rows: int, tokens: int) -> Tensor:
        return torch.randint(self.count * self.length, len(self.table), (rows, tokens), device=device())

    def plant(self, model) -> None:
        """Makes the model route these texts. A hook gives the embeddings, since a rank has only some columns."""
        model.get_input_embeddings().register_forward_hook(lambda _, ids, out: self.embed(ids[0]).to(out.dtype))
        routers = (module for module in model.modules() if isinstance(module, Router))
        for layer, router in enumerate(routers):
            experts = len(weight := local(router.weight).detach())
            columns = torch.randperm(experts) + layer % (self.width // experts) * experts
            weight.zero_().scatter_(1, columns.to(weight.device).unsqueeze(1), 1)
            router.e_score_correction_bias.zero_()

    def embed(self, ids: Tensor) -> Tensor:
        return self.table[local(ids) % len(self.table)]


def fill_packed(name: str, tensor: Tensor) -> None:
    if "offset" in name or "bias" in name:
        tensor.zero_()
    elif "scale" not in name:
        tensor.view(torch.uint8).random_(0, 256)
    elif tensor.is_floating_point():
        tensor.uniform_(0.001, 0.003)
    else:
        tensor.random_(118, 121)


@torch.no_grad()
def fill_weights(model) -> None:
    """Fills the model with random weights.

    The sub-layers add little to the stream, and the last mixture leaves the embedding out, so that they count.
    """
    for name, parameter in model.named_parameters():
        tensor, (*_, module, leaf) = local(parameter), name.split(".")
        if not tensor.is_floating_point() or leaf.endswith(("_scale", "_offset", "scale_bias")):
            fill_packed(leaf, tensor)
            if leaf == "weight_scale":  # of an 8-bit linear layer
                tensor.mul_(0.001 if module in _WRITERS else 0.1)
        elif module == "output_attn_res_proj":
            tensor.fill_(-72 / tensor.numel())
        elif "norm" in module:
            tensor.fill_(leaf == "weight")
        elif leaf in ("A_log", "dt_bias"):
            tensor.normal_(-3.0 * (leaf == "dt_bias"), 0.2)
        else:
            small = module in _WRITERS or module.endswith("res_proj")
            tensor.normal_(0, tensor.shape[-1] ** -0.5 * (0.02 if small else 1))
