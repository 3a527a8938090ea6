"""Registers the classes with transformers' Auto classes, where they win over a checkpoint's `auto_map`."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from .models.auto_relatives_processing import register_relatives_processing
from .models.dots3_note.modeling_dots3_note import register_dots3_note
from .models.dspark.configuration_dspark import K3DSparkConfig
from .models.dspark.modeling_dspark import K3DSparkModel
from .models.kimi_k3.auto_processing_kimi_k3 import register_processing
from .models.kimi_k3.configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from .models.kimi_k3.modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3TextModel
from .models.kimi_k25.modeling_kimi_k25 import register_kimi_k25


def register() -> None:
    """Safe to repeat."""
    for config in (KimiK3Config, KimiK3TextConfig, K3DSparkConfig):
        AutoConfig.register(config.model_type, config, exist_ok=True)
    for auto_class in (AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText):
        auto_class.register(KimiK3Config, KimiK3ForConditionalGeneration, exist_ok=True)
    AutoModel.register(KimiK3TextConfig, KimiK3TextModel, exist_ok=True)
    AutoModelForCausalLM.register(KimiK3TextConfig, KimiK3ForCausalLM, exist_ok=True)
    AutoModel.register(K3DSparkConfig, K3DSparkModel, exist_ok=True)
    register_kimi_k25()
    register_dots3_note()
    register_processing((KimiK3Config, KimiK3TextConfig))
    register_relatives_processing()
