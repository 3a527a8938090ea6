"""From the release's tensor names to the native modules', and back.

transformers' own renamings are not anchored: on saving they call the decoder's layers `blocks`, and put the patch
embedding inside the encoder. Such checkpoints are read here, and saved under the release's names.
"""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

_BLOCK = r"vision_tower\.encoder\.blocks\.(\d+)\."
_IN_A_BLOCK = {"norm1": "norm2", "norm0": "norm1", "mlp.fc1": "mlp.fc2", "mlp.fc0": "mlp.fc1", "wo": "attn.proj"}
_PREFIXES = {
    "language_model.model": "language_model",
    "vision_tower.encoder.blocks": "vision_tower.layers",
    "vision_tower.encoder.final_layernorm": "vision_tower.final_layernorm",
    "mm_projector.proj.0": "mm_projector.in_proj",
    "mm_projector.proj.2": "mm_projector.out_proj",
}
_MISSAVED = {
    "language_model.model.blocks": "language_model.model.layers",
    "vision_tower.encoder.patch_embed": "vision_tower.patch_embed",
}


class _OnReading(WeightRenaming):
    def reverse_transform(self) -> WeightRenaming:
        return WeightRenaming(self.target_patterns, self.target_patterns)


def register_conversions() -> None:
    """Safe to repeat."""
    without_head = [
        *(_OnReading(f"^{old}.", f"{new}.") for old, new in _MISSAVED.items()),
        *(
            WeightRenaming(f"{_BLOCK}{old}", rf"vision_tower.encoder.blocks.\1.{new}")
            for old, new in _IN_A_BLOCK.items()
        ),
        *(WeightRenaming(f"^{old}.", f"{new}.") for old, new in _PREFIXES.items()),
        WeightRenaming("pos_emb.weight", "pos_emb.position_embeddings"),
        *(rule for rule in get_checkpoint_conversion_mapping("kimi_k25") if isinstance(rule, WeightConverter)),
    ]
    with_head = [
        WeightRenaming(r"^language_model\.lm_head\.", "lm_head."),
        WeightRenaming(r"^(language_model|vision_tower|mm_projector)\.", r"model.\1."),
    ]
    register_checkpoint_conversion_mapping("KimiK25Model", without_head, overwrite=True)
    register_checkpoint_conversion_mapping("KimiK25ForConditionalGeneration", with_head, overwrite=True)
