"""Between the release's tensors and the model's: routed experts are stacked, and `A_log` loses its padding."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, PrefixChange, WeightConverter

# Each stacked parameter, and the tensors of one expert that fill its rows, in order.
_STACKS = {
    "gate_up_proj": ("w1.weight", "w3.weight"),
    "down_proj": ("w2.weight",),
    "gate_up_packed": ("w1.weight_packed", "w3.weight_packed"),
    "gate_up_scale": ("w1.weight_scale", "w3.weight_scale"),
    "down_packed": ("w2.weight_packed",),
    "down_scale": ("w2.weight_scale",),
}


def release_shapes(name: str, shape: torch.Size) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors on disk, with their shapes, that make up one of the model's."""
    module, _, leaf = name.rpartition(".")
    if not module.endswith(".experts") or leaf not in _STACKS:
        yield name, tuple(shape)
        return
    experts, rows, columns = shape
    for expert in range(experts):
        for part in _STACKS[leaf]:
            yield f"{module}.{expert}.{part}", (rows // len(_STACKS[leaf]), columns)


def _only(tensors: dict[str, Any]) -> Tensor:
    (value,) = tensors.values()
    return value[0] if isinstance(value, list) else value


class _StackExperts(ConversionOps):
    """One copy, where stacking and then concatenating would make two. K3's largest stack is 10 GB."""

    def convert(self, tensors: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any) -> Any:
        experts = list(zip(*(tensors[pattern] for pattern in source_patterns), strict=True))
        rows = torch.cat([part for expert in experts for part in expert])
        return {target_patterns[0]: rows.unflatten(0, (len(experts), -1))}

    @property
    def reverse_op(self) -> ConversionOps:
        return _SplitExperts()


class _SplitExperts(ConversionOps):
    """Views, so that saving needs no second copy of the experts."""

    def convert(self, tensors: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any) -> Any:
        return {
            pattern.replace("*", str(index)): part
            for index, expert in enumerate(_only(tensors))
            for pattern, part in zip(target_patterns, expert.chunk(len(target_patterns)), strict=True)
        }

    @property
    def reverse_op(self) -> ConversionOps:
        return _StackExperts()


class _TrimToHeads(ConversionOps):
    def convert(
        self, tensors: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> Any:
        model, stored = kwargs["model"], _only(tensors)
        model._stored_a_log_shape = stored.shape
        heads = model.config.get_text_config().linear_attn_config["num_heads"]
        return {target_patterns[0]: stored.flatten()[:heads].clone()}

    @property
    def reverse_op(self) -> ConversionOps:
        return _PadAsStored()


class _PadAsStored(ConversionOps):
    def convert(
        self, tensors: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> Any:
        model, a_log = kwargs["model"], _only(tensors)
        as_released = [max(len(a_log), model.config.get_text_config().linear_attn_config["head_dim"])]
        shape = torch.Size(model._stored_a_log_shape or as_released)
        return {target_patterns[0]: F.pad(a_log, (0, shape.numel() - len(a_log))).view(shape)}

    @property
    def reverse_op(self) -> ConversionOps:
        return _TrimToHeads()


def register_conversions() -> None:
    converters = [
        # Stacking on the host spares a nearly full device the room for a second copy.
        WeightConverter(
            [rf"\.experts.*.{part}" for part in parts], rf"\.experts.{stack}", [_StackExperts()], force_cpu=True
        )
        for stack, parts in _STACKS.items()
    ]
    converters.append(WeightConverter("self_attn.A_log", "self_attn.A_log", [_TrimToHeads()]))
    # The text-only classes also read the language model out of a whole checkpoint.
    for name, own in (("KimiK3TextModel", converters), ("KimiK3ForCausalLM", [])):
        mapping = [PrefixChange(prefix_to_remove="language_model"), *own]
        register_checkpoint_conversion_mapping(name, mapping, overwrite=True)
