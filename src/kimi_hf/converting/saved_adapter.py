"""A LoRA adapter in PEFT's files, matched to a checkpoint's weights. Neither PEFT nor a loaded model is needed."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ..checkpoint.files import read_headers
from ..checkpoint.json_files import read_json_object
from ..checkpoint.verify import raise_problems
from ..formats.base import FLOAT_TYPES
from ..formats.modelslim import bare_name
from ..formats.stored_tensors import StoredTensor
from .source_weights import SourceWeight

# With any of these, the adapter is not a fixed update to the weights of the checkpoint that it was trained on.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias", "monteclora_config"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its like alter the weights before training
_OVERRIDES = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclass(frozen=True, slots=True)
class Change:
    """What an adapter does to one weight."""

    tensors: dict[str, StoredTensor]  # "whole", which replaces it, and the factors, by their names after `lora_`
    scale: float = 0.0
    expert: int | None = None  # its entry, where the tensors are stacks
    rows: Tensor | None = None  # of a fused weight, those that it concerns. Such a weight is merged in one block.

    def merged(self, block: Tensor, span: slice) -> Tensor:
        """Applies the change to `block`, which has the weight's rows `span` in float32."""
        if self.rows is not None:
            return block.index_copy(0, self.rows, replace(self, rows=None).merged(block[self.rows], slice(None)))
        held = {kind: x.read() if self.expert is None else x.read()[self.expert] for kind, x in self.tensors.items()}
        if "whole" in held:
            block = held["whole"][span].float()
        if "A" in held:
            block = block.addmm(held["B"][span].float(), held["A"].float(), alpha=self.scale)
        if "embedding_A" in held:
            block = block.addmm(held["embedding_A"].T[span].float(), held["embedding_B"].T.float(), alpha=self.scale)
        if "magnitude_vector" in held:  # DoRA
            block = block * (held["magnitude_vector"][span].float() / block.norm(dim=1)).unsqueeze(1)
        return block


class SavedAdapter:
    def __init__(self, folder: Path) -> None:
        self.files = [folder / ADAPTER_CONFIG_NAME, folder / ADAPTER_SAFE_WEIGHTS_NAME]
        for file in self.files:
            if not file.is_file():
                raise FileNotFoundError(f"{folder} is not an adapter saved as safetensors: it has no {file.name}")
        self._settings = read_json_object(self.files[0])
        self._check_settings()
        self._by_weight: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, stored in read_headers(self.files[1]).items():
            factor = _FACTOR.fullmatch(path := _path_of(key))
            name, kind = (f"{factor[1]}.weight", factor[2]) if factor else (path, "whole")
            if (other := self._by_weight[bare_name(name)].setdefault(kind, stored)) is not stored:
                raise ValueError(f"{self.files[1]} has both {other.key} and {key}, which are one tensor")
        if not self._by_weight:
            raise ValueError(f"{self.files[1]} holds no tensors")

    def resized(self, weights: list[SourceWeight], tables: Collection[str]) -> tuple[list[SourceWeight], int | None]:
        """Gives the weights, with the adapter's embeddings and head if it has another vocabulary, and that one's size.

        `tables` are the model's names for the embeddings and the head.
        """
        old = {x.own_name: x for x in weights if x.own_name in tables}
        held = {
            name: self._by_weight.get(bare_name(name), {}) | self._by_weight.get(bare_name(x.name), {})
            for name, x in old.items()
        }
        new = {
            name: x["whole"] for name, x in held.items() if "whole" in x and x["whole"].shape[1:] == old[name].shape[1:]
        }
        if all(stored.shape == old[name].shape for name, stored in new.items()):
            return weights, None
        if len(sizes := {(new.get(name) or old[name]).shape[0] for name in old}) > 1:
            raise ValueError(
                f"The adapter's embeddings and head must have one vocabulary, but have {sorted(sizes)} rows"
            )
        grown = {name: replace(old[name], shape=x.shape, tensors={"weight": x}, format=None) for name, x in new.items()}
        return [grown.get(x.own_name, x) for x in weights], sizes.pop()

    def match(self, weights: Iterable[SourceWeight], tied: Iterable[str]) -> dict[str, list[Change]]:
        """Gives the changes by weight, or raises unless each of the adapter's tensors has a weight that it fits."""
        for name in tied:
            if bare_name(name) in self._by_weight:
                raise ValueError(f"The adapter changes {name}, which the model ties to another weight")
        changes, used = defaultdict(list), set()
        for weight in weights:
            # An adapter may have the release's names, the model's, or those of the parts of a fused weight.
            places: dict[str, Any] = {bare_name(weight.own_name): (weight.expert, None)}
            places |= {bare_name(weight.name): (None, None)}
            places |= {bare_name(name): (None, rows) for name, rows in weight.parts.items()}
            found = {name: place for name, place in places.items() if name in self._by_weight}
            if len(found) > 1 and any(rows is None for _, rows in found.values()):
                raise ValueError(f"The adapter changes {weight.name} twice, as {' and as '.join(found)}")
            for name, (expert, rows) in found.items():
                shape = weight.shape if rows is None else (len(rows), *weight.shape[1:])
                scale = self._checked_scale(self._by_weight[name], shape, expert[1:] if expert else ())
                changes[weight.name].append(Change(self._by_weight[name], scale, expert and expert[0], rows))
                used.add(name)
        left = [x.key for name, tensors in self._by_weight.items() if name not in used for x in tensors.values()]
        raise_problems("The adapter does not match the model", [f"{key} finds no weight" for key in left])
        return dict(changes)

    def _checked_scale(self, tensors: dict[str, StoredTensor], shape: tuple[int, ...], stack: tuple[int, ...]) -> float:
        shapes, scale = {"whole": shape} if "whole" in tensors else {}, 0.0
        if factor := next((stored for kind, stored in tensors.items() if kind != "whole"), None):
            if len(shape) != 2:
                raise ValueError(f"{factor.key} adapts a weight of {list(shape)}; only matrices can be merged")
            module = _path_of(factor.key).rpartition(".lora_")[0]
            rank, alpha = (self.setting(key, module) for key in _OVERRIDES)
            if "embedding_A" in tensors and not self._settings.get("use_dora"):
                shapes |= {"embedding_A": (rank, shape[0]), "embedding_B": (shape[1], rank)}
            else:
                shapes |= {"A": (rank, shape[1]), "B": (shape[0], rank)}
                shapes |= {"magnitude_vector": shape[:1]} if self._settings.get("use_dora") else {}
            scale = alpha / rank ** (0.5 if self._settings.get("use_rslora") else 1)
        for kind, stored in tensors.items():
            if kind not in shapes:
                raise ValueError(f"{stored.key} cannot be merged with the settings in {ADAPTER_CONFIG_NAME}")
            if stored.shape != (*stack, *shapes[kind]) or stored.dtype not in FLOAT_TYPES:
                found = f"{str(stored.dtype).removeprefix('torch.')} {list(stored.shape)}"
                raise ValueError(f"{stored.key} is {found}; the model calls for floats of {[*stack, *shapes[kind]]}")
        for kind in shapes.keys() - tensors.keys():
            raise ValueError(f"The adapter has {next(iter(tensors.values())).key}, but no `lora_{kind}` beside it")
        return scale

    def setting(self, key: str, module: str) -> Any:
        """Gives a module's setting. As in PEFT, the first pattern that matches the end of its name overrides it."""
        overrides = (self._settings.get(_OVERRIDES[key]) or {}).items()
        return next((x for end, x in overrides if re.fullmatch(rf"(.*\.)?({end})", module)), self._settings[key])

    def _check_settings(self) -> None:
        settings = self._settings

        def refuse(key: str, reason: str) -> ValueError:
            return ValueError(f"`{key}` in {self.files[0]} is {settings.get(key)!r}; {reason}")

        if settings.get("peft_type") != "LORA":
            raise refuse("peft_type", "only LoRA can be merged")
        for key in _UNMERGEABLE:
            if settings.get(key):
                raise refuse(key, "such an adapter cannot be merged")
        if settings.get("init_lora_weights", True) not in _KEEP_THE_BASE:
            raise refuse("init_lora_weights", "that alters the base model, so have PEFT save it as plain LoRA")
        for key, patterns in _OVERRIDES.items():
            if not _is_positive(settings.get(key)):
                raise refuse(key, "it must be a positive number")
            overrides = settings.get(patterns) or {}
            if not isinstance(overrides, dict) or not all(_is_override(*entry) for entry in overrides.items()):
                raise refuse(patterns, "it must map regular expressions to positive numbers")


def _path_of(key: str) -> str:
    """Strips PEFT's wrappers from a tensor's name."""
    return key.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < torch.inf


def _is_override(pattern: str, value: Any) -> bool:
    try:
        re.compile(f"({pattern})")
    except re.error:
        return False
    return _is_positive(value)
