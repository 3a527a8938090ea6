"""Compares what the real layout gave with the reference, one layer at a time.

In 16 bits a near tie sends a token to other experts, and all later values then differ. So each layer of the reference
starts from the layout's own input, and takes the layout's choice of experts, which is judged apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers.moe import Router
from ..ops.dispatch import TORCH_ONLY
from ..ops.self_check.compare import TOLERANCES
from .fingerprints import for_json
from .first_layers import PROMPT, STEPS, Observed
from .streamed_model import after_each_layer

_OPERATORS = 2  # times one operator's tolerance, for a layer
_ROUNDING = 3  # times the error that torch's own operators have in the same type, where that is more
_LEAST_OF_SUM = 1 / 4  # a smaller update counts as this much of the running sum, whose rounding it shares
_LEAST_AGREEMENT = 0.85  # the share of the choices of experts that the reference makes too


class _Part(NamedTuple):
    output: Tensor  # [tokens, width]
    size: Tensor  # [tokens], against which an error counts
    agreement: float | None = None

    def errors(self, other: Tensor) -> Tensor:
        return (other.float() - self.output).norm(dim=1) / self.size.clamp_min(1e-30)


def compare_layers(
    reference: Callable[[torch.dtype], Any], ranks: list[Observed], dtype: torch.dtype
) -> list[dict[str, Any]]:
    """Gives an entry for the embeddings, each layer and the head. `reference` makes a streamed model of a type."""
    exact = _follow(reference(torch.float32), ranks[0])
    outputs = zip(*([*rank.hidden, rank.logits] for rank in ranks), strict=True)
    errors = [torch.stack([part.errors(x) for x in each]).amax(0) for part, each in zip(exact, outputs, strict=True)]
    limits = [_OPERATORS * TOLERANCES[dtype]] * len(exact)
    if dtype != torch.float32 and any(x.max() > limits[0] for x in errors):  # these weights may amplify rounding
        rounded = zip(exact, _follow(reference(dtype), ranks[0]), strict=True)
        limits = [max(limits[0], _ROUNDING * float(x.errors(y.output).nan_to_num(0, 0).max())) for x, y in rounded]

    names = ["embeddings", *(f"layer {index}" for index in range(len(exact) - 2)), "head"]
    return [
        {
            "name": name,
            "prompt_error": for_json(float(error[:-STEPS].max())),
            "decoding_error": for_json(float(error[-STEPS:].max())),
            "tolerance": limit,
            "same_experts": part.agreement,
            "ok": bool(error.max() <= limit) and (part.agreement is None or part.agreement >= _LEAST_AGREEMENT),
        }
        for name, part, error, limit in zip(names, exact, errors, limits, strict=True)
    ]


@torch.no_grad()
def _follow(model: Any, seen: Observed) -> list[_Part]:
    """Runs each part of a streamed model on what that part was given in the layout."""
    decoder, parts, agreement = model.get_decoder(), [], {}

    def embed(module: Any, inputs: Any, output: Tensor) -> Tensor:
        parts.append(_Part(own := output[0].float(), own.norm(dim=1)))
        return seen.hidden[0][None].to(output.dtype)

    def route(index: int, router: Router, inputs: tuple[Tensor], output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Scores are at most 1, so this bias decides the choice. It does not enter the weights.
        chosen = seen.choices[index].long().clamp(0, len(router.weight) - 1)
        bias = torch.zeros_like(output[0]).scatter_(1, chosen, 2.0)
        same = bias.gather(1, output[2].long()) > 0
        agreement[index] = min(float(x.float().mean()) for x in same.split([PROMPT, STEPS]))
        choice = router.choice[0], 1, 1
        logits, experts, weights = TORCH_ONLY.route(inputs[0], router.weight, bias, *choice, *router.weighting)
        return logits, weights, experts

    def after_layer(index: int, output: Tensor) -> Tensor:
        output = output.float()
        update = output if decoder.layers[index].opens_block else output - seen.hidden[index].float()
        size = torch.maximum(update.norm(dim=1), _LEAST_OF_SUM * output.norm(dim=1))
        parts.append(_Part(output, size, agreement.get(index)))
        return seen.hidden[index + 1]

    decoder.embed_tokens.register_forward_hook(embed)
    for index, layer in enumerate(decoder.layers):
        for router in (module for module in layer.modules() if isinstance(module, Router)):
            router.register_forward_hook(partial(route, index))
    after_each_layer(model, after_layer)
    logits = model(input_ids=seen.ids[None], use_cache=False, logits_to_keep=STEPS + 1).logits[0].float()
    return [*parts, _Part(logits, logits.norm(dim=1))]
