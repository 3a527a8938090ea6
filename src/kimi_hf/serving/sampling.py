"""How the server and the commands choose each token. `model.generate` by itself keeps transformers' defaults."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from ..generation.token_choice import COLDEST, Sampler
from .fields import BadRequest, number

MAX_NEW_TOKENS = 131_072  # K3 may reason for tens of thousands

_RANGES: dict[str, tuple[float, float, type]] = {
    "temperature": (0, 2, float),
    "top_p": (0, 1, float),
    "top_k": (-1, 2**31 - 1, int),
    "min_p": (0, 1, float),
    "repetition_penalty": (0.01, 100, float),
    "presence_penalty": (-2, 2, float),
    "frequency_penalty": (-2, 2, float),
}
SAMPLING_FIELDS = tuple(_RANGES)


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of Moonshot's API."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 0.95
    top_k: int = 0  # 0 and -1 are no limit
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for the tokens of the prompt too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def of_checkpoint(cls, settings: Mapping[str, Any]) -> Self:
        """Gives the defaults, as changed by the `settings` in a checkpoint's generation_config.json."""
        try:
            return cls().changed_by({**settings, "temperature": 0} if settings.get("do_sample") is False else settings)
        except BadRequest as problem:
            raise ValueError(f"In the model's generation_config.json, {problem}") from None

    def changed_by(self, fields: Mapping[str, Any]) -> Self:
        given = {name: value for name in _RANGES if (value := number(fields, name, *_RANGES[name])) is not None}
        return replace(self, **{name: _RANGES[name][2](value) for name, value in given.items()})

    @property
    def sampler(self) -> Sampler:
        return Sampler(self.temperature, max(0, self.top_k), self.top_p, self.min_p)

    def for_generate(self) -> dict[str, Any]:
        """Gives the options for `generate`. They leave the penalties to `penalised`."""
        options = {"do_sample": self.temperature >= COLDEST, "num_beams": 1, "repetition_penalty": 1.0}
        narrowing = {"top_p": self.top_p, "top_k": max(0, self.top_k), "min_p": self.min_p or None}
        return options | ({"temperature": self.temperature, **narrowing} if options["do_sample"] else {})

    def penalised(self, scores: Tensor, ids: Tensor, written: Counter[int]) -> Tensor:
        """`scores` are [1, vocabulary], `ids` the prompt's [1, tokens], and `written` counts the reply's."""
        if self.repetition_penalty != 1:
            known = ids[:, ids[0] < scores.shape[1]]  # K2.5's video token lies outside its vocabulary
            known = torch.cat([known, known.new_tensor([[*written]])], 1)
            scores = RepetitionPenaltyLogitsProcessor(self.repetition_penalty)(known.to(scores.device), scores)
        if (self.presence_penalty or self.frequency_penalty) and written:
            used, counts = torch.tensor(list(written.items()), device=scores.device).T
            scores = scores.index_add(1, used, -(self.presence_penalty + self.frequency_penalty * counts)[None])
        return scores
