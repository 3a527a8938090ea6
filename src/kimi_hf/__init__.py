"""Kimi K3 for transformers. Importing this package registers it with the Auto classes.

The names in `__all__` are the public interface. The modules that define them are private.
"""

# ruff: noqa: E402
from .ops.ascend_host import import_torch as _import_torch

_import_torch()  # first, so that a broken torch_npu gives advice and not a bare traceback

from .upstream import versions as _versions  # noqa: F401

# isort: split
from .auto import register as _register
from .cache.prefixes import PrefixCache
from .checkpoint.pretrained import empty_model
from .demo import pictures as toy
from .models.dspark.configuration_dspark import DSparkDraftConfig, K3DSparkConfig
from .models.dspark.modeling_dspark import DSparkDraftModel, K3DSparkModel, load_draft
from .models.kimi_k3.configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig, KimiK3VisionConfig, KimiK31Config
from .models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from .models.kimi_k3.modeling_kimi_k3 import (
    KimiK3ForCausalLM,
    KimiK3ForConditionalGeneration,
    KimiK3ForSequenceClassification,
    KimiK3Model,
    KimiK3TextForSequenceClassification,
    KimiK3TextModel,
    KimiK31ForConditionalGeneration,
    KimiK31ForSequenceClassification,
)
from .models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from .models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from .training.adapters import export_adapter, load_adapter, prepare_lora
from .training.collator import ConversationCollator
from .training.data import read_conversations
from .training.expansion import expand_experts, pack_experts
from .training.expert_load import ExpertLoad
from .training.run import finetune
from .training.setup import FinetuningSetup
from .training.trainer import TrainerMixin

__all__ = [
    "ConversationCollator",
    "DSparkDraftConfig",
    "DSparkDraftModel",
    "ExpertLoad",
    "FinetuningSetup",
    "K3DSparkConfig",
    "K3DSparkModel",
    "KimiK3Config",
    "KimiK3ForCausalLM",
    "KimiK3ForConditionalGeneration",
    "KimiK3ForSequenceClassification",
    "KimiK3ImageProcessor",
    "KimiK3Model",
    "KimiK3Processor",
    "KimiK3TextConfig",
    "KimiK3TextForSequenceClassification",
    "KimiK3TextModel",
    "KimiK3Tokenizer",
    "KimiK3VisionConfig",
    "KimiK31Config",
    "KimiK31ForConditionalGeneration",
    "KimiK31ForSequenceClassification",
    "PrefixCache",
    "TrainerMixin",
    "empty_model",
    "expand_experts",
    "export_adapter",
    "finetune",
    "load_adapter",
    "load_draft",
    "pack_experts",
    "prepare_lora",
    "read_conversations",
    "toy",
]

_register()
