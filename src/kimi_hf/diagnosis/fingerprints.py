"""Results that other engines have had from a checkpoint, and where ours depart from them."""

import math
import time
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoint.json_files import read_json_object
from ..checkpoint.writing import formats_in
from ..formats.mxfp4 import Mxfp4
from .streamed_model import after_each_layer

PUBLISHED = Path(__file__).with_name("k3_fingerprint.json")
# A checkpoint with these settings is taken for K3. Any other of its settings may be wrong, which should show.
_K3 = {"model_type": "kimi_k3_text", "num_hidden_layers": 93, "hidden_size": 7168, "num_experts": 896}
_UNLIKE_K3 = ("dsa_config", "n_routed_experts_per_layer", "quarot", "merged_adapters")

# Relative. Peaks differ from float32's rounding on, which locates a fault. It takes more to show that there is one.
_PEAK_ROUNDING, _PEAK_TOLERANCE = 1e-4, 1e-2
_LOGIT_TOLERANCE = 0.02  # the two programs that published K3's agree within 8e-6


@dataclass(frozen=True)
class Fingerprint:
    credit: str
    input_ids: list[int]
    peaks: list[float]  # after each layer, the running sum's largest magnitude for `input_ids`
    top_ids: list[int]  # the likeliest tokens after `input_ids`, and their logits
    top_logits: list[float]
    prompt: list[int]
    continuation: list[int]  # greedy
    # K3's source gives MLA's two latent norms the config's epsilon, where Moonshot's code has 1e-6.
    latent_norm_eps: float | None = None
    confirmed_peaks: int | None = None  # only so many of the first can fail a check; by default all

    @classmethod
    def read(cls, file: Path, model: PreTrainedModel) -> Self:
        """Reads a fingerprint, and raises ValueError for a file that is damaged or cannot be this model's."""
        found, config = read_json_object(file), model.config.get_text_config()
        if not isinstance(found.get("credit"), str):
            raise ValueError(f"{file} is not a fingerprint: it needs `credit`, a text that says whose results it has")
        for field in (field for field in fields(cls)[1:] if field.default is MISSING):
            values, are_ids = found.get(field.name), field.type == list[int]
            if not isinstance(values, list) or not values or not all(_is_number(x, are_ids) for x in values):
                raise ValueError(f"{file} needs `{field.name}`, a list of {'token ids' if are_ids else 'numbers'}")
            if are_ids and max(values) >= config.vocab_size:
                raise ValueError(f"{file} has the id {max(values)}, outside the vocabulary of {config.vocab_size}")
        if len(found["peaks"]) != config.num_hidden_layers or min(found["peaks"]) <= 0:
            raise ValueError(f"{file} needs a positive peak for each of the model's {config.num_hidden_layers} layers")
        if len(found["top_ids"]) != len(found["top_logits"]):
            raise ValueError(f"{file} needs one of `top_logits` for each of `top_ids`")
        if (eps := found.get("latent_norm_eps")) is not None and not (_is_number(eps, False) and eps > 0):
            raise ValueError(f"{file} has a `latent_norm_eps` that is not a positive number")
        if (count := found.get("confirmed_peaks")) is not None and not _is_number(count, True):
            raise ValueError(f"{file} has a `confirmed_peaks` that is not a count of layers")
        return cls(**{field.name: found[field.name] for field in fields(cls) if field.name in found})

    def follow_source(self, model: PreTrainedModel) -> None:
        """Makes a model compute as the program did that gave these results."""
        for name, module in model.named_modules():
            if self.latent_norm_eps and name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                module.variance_epsilon = self.latent_norm_eps

    def compare_peak(self, index: int, hidden: Tensor) -> dict[str, Any]:
        """Compares a layer's peak. `hidden` is the running sum after it, and starts with the rows of `input_ids`."""
        peak, published = float(hidden[: len(self.input_ids)].abs().max()), self.peaks[index]
        error = abs(peak - published) / published
        confirmed = self.confirmed_peaks is None or index < self.confirmed_peaks
        verdicts = {"same": error <= _PEAK_ROUNDING, "ok": error <= _PEAK_TOLERANCE, "confirmed": confirmed}
        return {"layer": index, "peak": for_json(peak), "published": published} | verdicts


def first_other_peak(peaks: list[dict[str, Any]]) -> str | None:
    """Names the first layer whose entry from `compare_peak` differs by more than rounding."""
    return next((f"layer {entry['layer']}" for entry in peaks if not entry["same"]), None)


def _is_number(value: object, is_id: bool) -> bool:
    return type(value) is int and value >= 0 if is_id else type(value) in (int, float) and abs(value) < 1e38  # type: ignore[arg-type]


def for_json(value: float) -> float | None:
    """Gives None for NaN and infinity, which JSON lacks."""
    return value if math.isfinite(value) else None


def fingerprint_for(model: PreTrainedModel, file: Path | None) -> Fingerprint | None:
    """Gives the file's fingerprint, or else the published one for K3 with its experts as released or expanded."""
    config = model.config.get_text_config()
    is_k3 = all(getattr(config, key, None) == value for key, value in _K3.items())
    changed = any(getattr(config, key, None) for key in _UNLIKE_K3) or formats_in(model) - {Mxfp4()}
    file = file or (PUBLISHED if is_k3 and not changed else None)
    return None if file is None else Fingerprint.read(file, model)


@torch.no_grad()
def compare_first_peaks(model: Any, fingerprint: Fingerprint) -> list[dict[str, Any]]:
    """Runs a streamed model that has only the checkpoint's first layers."""
    layers: list[dict[str, Any]] = []
    fingerprint.follow_source(model)
    after_each_layer(model, lambda index, hidden: layers.append(fingerprint.compare_peak(index, hidden)))
    model.get_decoder()(torch.tensor([fingerprint.input_ids]), use_cache=False)
    return layers


@torch.no_grad()
def compare_whole(model: Any, fingerprint: Fingerprint, on_layer: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Runs a streamed model once. The continuation is given to it, so each weight is read once for all tokens."""
    documents = fingerprint.input_ids, [*fingerprint.prompt, *fingerprint.continuation[:-1]]
    ids = torch.tensor([[token for document in documents for token in document]])
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    fingerprint.follow_source(model)
    after_each_layer(model, lambda index, hidden: on_layer(fingerprint.compare_peak(index, hidden)))
    start = time.perf_counter()
    logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]
    seconds = time.perf_counter() - start

    last, published = logits[len(documents[0]) - 1], torch.tensor(fingerprint.top_logits)
    error = float((last[fingerprint.top_ids] - published).abs().max())
    # A token that is not listed must not have risen among them.
    error = max(error, float((last.topk(len(published)).values - published.sort(descending=True).values).abs().max()))
    steps = logits[-len(fingerprint.continuation) :]
    behind = steps.amax(1) - steps[torch.arange(len(steps)), fingerprint.continuation]
    departs = next((at for at, gap in enumerate(behind.tolist()) if not gap <= _LOGIT_TOLERANCE), None)
    return {
        "logits": {"error": for_json(error), "ok": error <= _LOGIT_TOLERANCE},
        "continuation": {"ids": steps.argmax(1).tolist(), "departs_at": departs, "ok": departs is None},
        "tokens_a_second": ids.shape[1] / seconds,
        "cold_share": 1.0,  # no expert is kept
    }
